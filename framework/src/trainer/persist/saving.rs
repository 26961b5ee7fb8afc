//! A run's folder and its checkpoints: opening, writing and removing them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::finding::checkpoint_folders;
use super::resume::{Continuity, Description};
use super::snapshot::{self, MODULE, Snapshot};
use super::staging;
use crate::callbacks::best_checkpoint;
use crate::checkpoint::shards::{self, Shards};
use crate::checkpoint::writer::{Changes, NewFile, NewShard, Save};
use crate::checkpoint::{self, Archive, FROZEN, FrozenReference, Header, WEIGHTS};
use crate::distributed::Instances;
use crate::files::Partial;
use crate::progress::Progress;
use crate::run::{FileChanges, LogPositions, RunFolder, Stop};
use crate::tensors::{defer_all, kept_constants, put_group, read_all, take_pieces};
use crate::trainer::config::TrainerBuilder;
use crate::trainer::session::{Learner, Session};
use crate::{Error, Result, console, ensure_config};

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
    /// How long the other processes may take to write their shards.
    timeout: Duration,
}

/// What the first rank tells the others of a checkpoint that it is going to write.
#[derive(Serialize, Deserialize)]
struct PlannedFile {
    /// Only with shards, since the others need no path otherwise, and it need not be text.
    shards: Option<(PathBuf, Shards)>,
    is_weights_only: bool,
    is_awaited: bool,
    holds_constants: bool,
}

impl Saver {
    pub fn new(
        description: Description,
        config: Value,
        frozen: Option<FrozenReference>,
        timeout: Duration,
    ) -> Self {
        Self { description, config, sequence: 0, newest: None, frozen, timeout }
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
        resumed: Option<&(Archive, Continuity)>,
    ) -> Result<()> {
        let root = &config.trainer.root_dir;
        let loggers = &config.trainer.loggers;
        if let Some((Archive { path, header, .. }, continuity)) = resumed {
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
                    for checkpoints in &history.folders {
                        shards::remove_leftovers(checkpoints, &header.run, self.sequence);
                    }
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
        (checkpoint, continuity): (Archive, Continuity),
    ) -> Result<()> {
        let Archive { path, header, mut tensors } = checkpoint;
        let instances = session.run.instances();
        if session.run.store().sharder().is_none() {
            // Every process needs nearly all of it, and this way none but the first needs its disk.
            if instances.count() > 1 {
                tensors = defer_all(instances.tensors_from_first(read_all(&tensors)?)?);
            }
        } else {
            if !instances.is_first() {
                tensors = Archive::reopen(&path)?.tensors;
            }
            // A hook of another process may still be asking for the shards that are about to change.
            instances.barrier()?;
        }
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
        let plans = session.run.instances().from_first(|| self.plan(session, &requested.saves))?;
        let must_withdraw = !plans.is_empty() && !learner.has_published_weights();
        let mut snapshot = None;
        if !plans.is_empty() {
            learner.publish_weights()?;
            snapshot = Some(snapshot::take(session, learner)?);
        }
        let may_go_on =
            writing == Writing::InBackground && !plans.iter().any(|plan| plan.is_awaited);
        let changes = self.changes(session, requested, plans, snapshot)?;
        write(session, changes, may_go_on)?;
        if must_withdraw {
            learner.withdraw_weights()?;
        }
        Ok(())
    }

    fn plan(&self, session: &Session, saves: &[Save]) -> Result<Vec<PlannedFile>> {
        let run = &session.run;
        let mut plans = Vec::new();
        for (sequence, save) in (self.sequence + 1..).zip(saves) {
            let mut shards = None;
            if run.store().sharder().is_some() {
                let path =
                    std::path::absolute(&save.path).map_err(Error::io("find", &save.path))?;
                let id = run.id().cloned().unwrap_or_default();
                let planned = Shards::new(&id, sequence, run.instances().count());
                planned.make_folder(&path)?;
                shards = Some((path, planned));
            }
            let Save { is_weights_only, is_awaited, .. } = *save;
            let holds_constants = self.frozen.is_none();
            plans.push(PlannedFile { shards, is_weights_only, is_awaited, holds_constants });
        }
        Ok(plans)
    }

    /// This process's shards and, on the first rank, all that has been requested.
    fn changes(
        &mut self,
        session: &Session,
        FileChanges { saves, removals }: FileChanges,
        plans: Vec<PlannedFile>,
        snapshot: Option<Snapshot>,
    ) -> Result<Changes> {
        let run = &session.run;
        let mut saves = saves.into_iter().filter(|_| run.instances().is_first());
        let mut changes = Changes {
            run: run.id().cloned().unwrap_or_default(),
            shards: Vec::new(),
            timeout: self.timeout,
            files: Vec::new(),
            removals,
        };
        for (plan, snapshot) in plans.into_iter().zip(snapshot.iter().cycle()) {
            let mut tensors = snapshot.tensors.clone();
            tensors.retain(|name, _| !plan.is_weights_only || name.starts_with(WEIGHTS));
            if plan.holds_constants {
                put_group(&mut tensors, FROZEN, kept_constants(run.store()));
            }
            if let Some((checkpoint, shards)) = &plan.shards {
                let path = shards.path_of(checkpoint, run.instances().rank());
                require_shared(run.instances(), path.parent().filter(|own| !own.exists()))?;
                changes.shards.push(NewShard { path, pieces: take_pieces(&mut tensors) });
            }
            if let Some(save) = saves.next() {
                let shards = plan.shards.map(|(_, shards)| shards);
                let header = Header { shards, ..self.header(session, snapshot, &save)? };
                changes.files.push(NewFile { save, header, tensors });
            }
        }
        Ok(changes)
    }

    fn header(&mut self, session: &Session, snapshot: &Snapshot, save: &Save) -> Result<Header> {
        let has_state = snapshot.tensors.keys().any(|name| name.starts_with(MODULE));
        let may_fill_resource = self.description.has_resources && session.callbacks.may_fill_data();
        let data = self.description.data.record(has_state || may_fill_resource)?;
        if !save.is_weights_only {
            self.newest = Some(save.path.clone());
        }
        let run = &session.run;
        let best = best_checkpoint(session.callbacks.all());
        self.sequence += 1;
        Ok(Header {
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
            shards: None,
        })
    }
}

/// Makes the `changes` in the background if training `may_go_on` meanwhile, and else before it returns.
fn write(session: &mut Session, mut changes: Changes, may_go_on: bool) -> Result<()> {
    let Session { run, profiler, .. } = session;
    if changes.files.is_empty() && changes.shards.is_empty() && changes.removals.is_empty() {
        return if may_go_on { Ok(()) } else { run.writer.wait() };
    }
    let rivals = if changes.shards.is_empty() { 1 } else { run.instances().local_count() };
    profiler.time("checkpoint", || {
        if may_go_on && staging::copy_tensors(&mut changes, &mut run.writer, rivals)? {
            run.writer.start(changes)
        } else {
            run.writer.apply(changes)
        }
    })
}

/// Refuses a sharded run whose processes could not write to the folders of its checkpoints together.
pub fn require_shared_disk(config: &TrainerBuilder, session: &Session) -> Result<()> {
    let instances = session.run.instances();
    let own_folder = session.run.log_dir().map(|dir| dir.join("checkpoints"));
    let folders = config.checkpoints().filter_map(|saver| saver.dirpath.clone()).chain(own_folder);
    let mut probes = Vec::new();
    for folder in folders.filter(|_| session.callbacks.saves()) {
        let probe = std::path::absolute(&folder).and_then(|folder| Partial::file_in(&folder));
        probes.push(probe.map_err(Error::io("write to", &folder))?);
    }
    let paths = instances
        .from_first(|| Ok(Vec::from_iter(probes.iter().map(|one| one.path().to_owned()))))?;
    require_shared(instances, paths.iter().map(PathBuf::as_path).find(|path| !path.exists()))
}

/// Each process gives a path that the first has made, if it cannot see that.
fn require_shared(instances: &Instances, unseen: Option<&Path>) -> Result<()> {
    let unseen = unseen.and_then(Path::parent);
    for (rank, unseen) in instances.gather(unseen.map(Path::to_owned))?.into_iter().enumerate() {
        ensure_config!(
            unseen.is_none(),
            "each process of a sharded run writes a part of its checkpoints, but rank {rank} does not share {:?} with rank 0; \
             save to a disk that all have, as with trainer.root_dir and checkpoint.dirpath, or turn checkpoints off",
            unseen.unwrap_or_default()
        );
    }
    Ok(())
}

/// What a run has saved, as seen from the checkpoint that it resumes.
struct History {
    /// Where its checkpoints may be.
    folders: Vec<PathBuf>,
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
        let paths = checkpoint::search::paths(&folders)?;
        let mut history = Self { folders, last_sequence: resumed.sequence, later: Vec::new() };
        for path in paths {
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
        self.later.iter().rev().find(|path| Archive::open(path).is_ok()).map(PathBuf::as_path)
    }
}
