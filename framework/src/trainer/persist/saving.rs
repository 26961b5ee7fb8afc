//! A run's folder and its checkpoints: opening, writing and removing them.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::finding::checkpoint_folders;
use super::resume::{Continuity, Description};
use super::snapshot::{self, MODULE, Snapshot};
use crate::callbacks::best_checkpoint;
use crate::checkpoint::{self, Checkpoint, FROZEN, FrozenReference, Header, WEIGHTS};
use crate::model::constants_of;
use crate::progress::Progress;
use crate::run::{LogPositions, RunFolder, Save, Stop};
use crate::tensors::put_group;
use crate::trainer::config::TrainerBuilder;
use crate::trainer::session::{Learner, Session};
use crate::{Error, Result, console};

pub struct Saver {
    description: Description,
    /// The configuration that repeats the run.
    config: Value,
    /// Counts the saves of the run, across resumes.
    sequence: u64,
    newest: Option<PathBuf>,
    /// Without it, checkpoints hold any constants of the model.
    frozen: Option<FrozenReference>,
}

impl Saver {
    pub fn new(description: Description, config: Value, frozen: Option<FrozenReference>) -> Self {
        Self { description, config, sequence: 0, newest: None, frozen }
    }

    /// Looks again at the data of a run that has resources, once its first hooks have shown that they leave it alone.
    pub fn look_at_data(&mut self, session: &Session) {
        if self.description.has_resources
            && session.callbacks.saves()
            && !session.callbacks.may_fill_data()
        {
            self.description.data.probe_rest();
        }
    }

    /// The newest checkpoint that can be resumed.
    pub fn newest(&self) -> Option<&Path> {
        self.newest.as_deref()
    }

    /// A run that is `resumed` from its newest state goes on in its folder, with its logs cut back to
    /// the checkpoint. From an earlier state it branches off, so that what came later stays whole.
    pub fn open_folder(
        &mut self,
        config: &TrainerBuilder,
        session: &mut Session,
        resumed: Option<&(Checkpoint, Continuity)>,
    ) -> Result<()> {
        let root = &config.trainer.root_dir;
        let loggers = &config.trainer.loggers;
        if let Some((Checkpoint { path, header, .. }, continuity)) = resumed {
            if let Some(changes) = &continuity.changes {
                console::info(format_args!("Branching into a new run, since {changes}"));
            } else if let Some(folder) = RunFolder::reopen(root, path, &header.run)?
                && let Some(training) = &header.training
            {
                let history = History::read(config, &folder, path, header)?;
                if let Some(later) = history.later_checkpoint() {
                    console::info(format_args!(
                        "Branching into a new run, since this one went on to {later:?}"
                    ));
                } else {
                    self.sequence = history.last_sequence;
                    return session.open_logs(loggers, folder, &self.config, &training.loggers);
                }
            }
        }
        session.open_logs(loggers, RunFolder::create(root)?, &self.config, &LogPositions::new())
    }

    /// Restores all but the progress, which the run was made with.
    pub fn restore(
        &mut self,
        session: &mut Session,
        learner: &mut Learner,
        (checkpoint, continuity): (Checkpoint, Continuity),
    ) -> Result<()> {
        let Checkpoint { path, header, tensors } = checkpoint;

        snapshot::restore(session, learner, header, tensors, &continuity)
            .map_err(|error| Error::checkpoint(&path, error))?;
        console::info(format_args!("Resuming from {path:?} at step {}", session.run.global_step()));
        self.newest = Some(path);
        Ok(())
    }

    /// Does what the first rank's hooks have asked for. All ranks take part, since they hold shards and
    /// buffers. Old files go only after the new ones are safely written, and only if they are this run's.
    pub fn save_requested(&mut self, session: &mut Session, learner: &mut Learner) -> Result<()> {
        let changes = session.run.requests.take_file_changes();
        let instances = session.run.instances().clone();
        let saves = instances.from_first(|| Ok(changes.saves.len()))?;
        let must_withdraw = saves > 0 && !learner.has_published_weights();
        for index in 0..saves {
            learner.publish_weights()?;
            let snapshot = snapshot::take(session, learner)?;
            if instances.is_first() {
                self.write(session, snapshot, &changes.saves[index])?;
            }
        }
        if must_withdraw {
            learner.withdraw_weights()?;
        }
        for path in changes.removals {
            if session.run.owns_checkpoint(&path)
                && let Err(error) = std::fs::remove_file(&path)
            {
                console::warn(Error::io("remove", &path)(error));
            }
        }
        Ok(())
    }

    fn write(&mut self, session: &mut Session, snapshot: Snapshot, save: &Save) -> Result<()> {
        let Snapshot { training, mut tensors } = snapshot;
        let has_state = tensors.keys().any(|name| name.starts_with(MODULE));
        let may_fill_resource = self.description.has_resources && session.callbacks.may_fill_data();
        let data = self.description.data.record(has_state || may_fill_resource)?;
        if save.is_weights_only {
            tensors.retain(|name, _| name.starts_with(WEIGHTS));
        }
        let run = &session.run;
        if self.frozen.is_none() {
            put_group(&mut tensors, FROZEN, constants_of(run.store()));
        }
        let best = best_checkpoint(session.callbacks.all());
        self.sequence += 1;
        let header = Header {
            run: run.id().cloned().unwrap_or_default(),
            sequence: self.sequence,
            identity: self.description.identity.clone(),
            recipe: self.description.recipe.clone(),
            data,
            config: self.config.clone(),
            progress: Progress {
                elapsed_seconds: run.elapsed().as_secs_f64(),
                has_stopped_early: run.requests.stop() == Stop::AfterMinimums,
                ..run.progress.clone()
            },
            metrics: run.metrics().clone(),
            best: best.and_then(|best| best.path.to_str().map(String::from)),
            training: (!save.is_weights_only).then_some(training),
            frozen: self.frozen.clone(),
        };
        let path = &save.path;
        session.profiler.time("checkpoint", || checkpoint::file::write(path, &header, &tensors))?;
        if save.is_announced {
            console::info(format_args!("Saved {path:?}"));
        }
        if !save.is_weights_only {
            self.newest = Some(path.clone());
        }
        Ok(())
    }
}

/// What a run has saved, as seen from the checkpoint that it resumes.
struct History {
    last_sequence: u64,
    /// The checkpoints of later updates that can be resumed, if they are not damaged.
    later: Vec<PathBuf>,
}

impl History {
    fn read(
        config: &TrainerBuilder,
        folder: &RunFolder,
        resumed_path: &Path,
        resumed: &Header,
    ) -> Result<Self> {
        let mut folders = checkpoint_folders(config);
        folders.push(folder.dir().join("checkpoints"));
        folders.push(resumed_path.with_file_name("."));
        let mut history = Self { last_sequence: resumed.sequence, later: Vec::new() };
        for path in checkpoint::search::paths(&folders)? {
            let Ok(Some(header)) = checkpoint::file::read_header(&path) else { continue };
            if header.run.id == resumed.run.id {
                history.last_sequence = history.last_sequence.max(header.sequence);
                if header.training.is_some()
                    && header.progress.global_step > resumed.progress.global_step
                {
                    history.later.push(path);
                }
            }
        }
        Ok(history)
    }

    fn later_checkpoint(&self) -> Option<&Path> {
        self.later.iter().rev().find(|path| Checkpoint::read(path).is_ok()).map(PathBuf::as_path)
    }
}
