//! A run's folder and its checkpoints: opening, writing and removing them.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::finding::checkpoint_folders;
use super::resume::{Continuity, Description};
use super::snapshot::{self, MODULE, Snapshot};
use super::staging;
use crate::callbacks::best_checkpoint;
use crate::checkpoint::writer::{Changes, NewFile, Save};
use crate::checkpoint::{self, Checkpoint, FROZEN, FrozenReference, Header, WEIGHTS};
use crate::model::constants_of;
use crate::progress::Progress;
use crate::run::{FileChanges, LogPositions, RunFolder, Stop};
use crate::tensors::put_group;
use crate::trainer::config::TrainerBuilder;
use crate::trainer::session::{Learner, Session};
use crate::{Error, Result, console};

/// When requested checkpoints reach the disk.
#[derive(Clone, Copy, PartialEq)]
pub enum Writing {
    /// While training goes on, if a copy of their tensors fits in memory.
    InBackground,
    /// Before the call returns, as do all earlier ones.
    Now,
}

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

    /// The newest checkpoint that can be resumed. It may still be on its way to the disk.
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

    /// Does what the first rank's hooks have asked for. All ranks take part, since they hold shards and buffers.
    pub fn save_requested(
        &mut self,
        session: &mut Session,
        learner: &mut Learner,
        writing: Writing,
    ) -> Result<()> {
        let requested = session.run.requests.take_file_changes();
        let has_saves = session.run.instances().from_first(|| Ok(!requested.saves.is_empty()))?;
        let must_withdraw = has_saves && !learner.has_published_weights();
        let mut snapshot = None;
        if has_saves {
            learner.publish_weights()?;
            snapshot = Some(snapshot::take(session, learner)?);
        }
        if session.run.instances().is_first() {
            self.change_files(session, requested, snapshot, writing)?;
        }
        if must_withdraw {
            learner.withdraw_weights()?;
        }
        Ok(())
    }

    fn change_files(
        &mut self,
        session: &mut Session,
        FileChanges { saves, removals }: FileChanges,
        snapshot: Option<Snapshot>,
        writing: Writing,
    ) -> Result<()> {
        let mut files = Vec::new();
        if let Some(snapshot) = snapshot {
            for save in saves {
                files.push(self.new_file(session, &snapshot, save)?);
            }
        }
        let Session { run, profiler, .. } = session;
        let mut changes = Changes { run: run.id().cloned().unwrap_or_default(), files, removals };
        let may_go_on = writing == Writing::InBackground
            && !changes.files.iter().any(|file| file.save.is_awaited);
        profiler.time("checkpoint", || {
            if may_go_on && staging::copy_tensors(&mut changes.files, &mut run.writer)? {
                run.writer.start(changes)
            } else {
                run.writer.apply(changes)
            }
        })
    }

    fn new_file(&mut self, session: &Session, snapshot: &Snapshot, save: Save) -> Result<NewFile> {
        let mut tensors = snapshot.tensors.clone();
        let has_state = tensors.keys().any(|name| name.starts_with(MODULE));
        let may_fill_resource = self.description.has_resources && session.callbacks.may_fill_data();
        let data = self.description.data.record(has_state || may_fill_resource)?;
        if save.is_weights_only {
            tensors.retain(|name, _| name.starts_with(WEIGHTS));
        } else {
            self.newest = Some(save.path.clone());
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
            training: (!save.is_weights_only).then(|| snapshot.training.clone()),
            frozen: self.frozen.clone(),
        };
        Ok(NewFile { save, header, tensors })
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
