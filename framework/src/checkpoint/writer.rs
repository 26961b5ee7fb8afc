//! Writing and removing a run's checkpoints in the order in which it asks, while training goes on.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use candle_core::Tensor;

use super::{Header, RunId, Tensors, file, shards};
use crate::error::catch;
use crate::files::Partial;
use crate::{Error, Result, console};

/// Each holds a copy of the run's state. There are two because an epoch's end may save right after its validation has.
const MAX_PENDING_CHANGES: usize = 2;

/// A checkpoint to write.
pub(crate) struct Save {
    pub path: PathBuf,
    pub is_weights_only: bool,
    /// Whether to print its path.
    pub is_announced: bool,
    /// Whether the file must be there when the next hook runs.
    pub is_awaited: bool,
    /// Keeps other runs from taking the path until the file is there.
    pub _reservation: Option<Partial>,
}

/// A [`Save`] with its content.
pub(crate) struct NewFile {
    pub save: Save,
    pub header: Header,
    pub tensors: Tensors,
}

/// This process's part of a sharded checkpoint.
pub(crate) struct NewShard {
    pub path: PathBuf,
    pub pieces: Tensors,
}

/// What one state of a run changes on the disk.
pub(crate) struct Changes {
    pub run: RunId,
    pub shards: Vec<NewShard>,
    /// How long the other processes may take for theirs.
    pub timeout: Duration,
    pub files: Vec<NewFile>,
    /// What those files replace. It goes only once they are safely written, and only if it is this run's.
    pub removals: Vec<PathBuf>,
}

impl Changes {
    fn apply(self) -> Result<()> {
        for NewShard { path, pieces } in self.shards {
            shards::write(&path, pieces)?;
        }
        for NewFile { save, header, tensors } in self.files {
            if let Some(shards) = &header.shards {
                shards.await_all(&save.path, self.timeout)?;
            }
            shards::removing(&save.path, || file::write(&save.path, &header, tensors))?;
            if save.is_announced {
                console::info(format_args!("Saved {:?}", save.path));
            }
        }
        let is_own = |path: &&PathBuf| {
            file::read_header(path)
                .ok()
                .flatten()
                .is_some_and(|header| header.run.id == self.run.id)
        };
        for path in self.removals.iter().filter(is_own) {
            let remove = || std::fs::remove_file(path).map_err(Error::io("remove", path));
            shards::removing(path, remove).unwrap_or_else(console::warn);
        }
        Ok(())
    }

    /// All that are to be written, some more than once.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = (&String, &mut Tensor)> {
        let of_shards = self.shards.iter_mut().flat_map(|shard| &mut shard.pieces);
        of_shards.chain(self.files.iter_mut().flat_map(|file| &mut file.tensors))
    }
}

/// After a failure it makes none of the later changes, so a checkpoint is never removed for one that was not written.
/// Dropping it waits for the pending ones.
#[derive(Default)]
pub(crate) struct Writer {
    thread: Option<Thread>,
    /// From the oldest on.
    pending: VecDeque<Pending>,
}

struct Thread {
    changes: Sender<Changes>,
    results: Receiver<Result<()>>,
}

/// The paths of [`Changes`] whose result has not been taken.
struct Pending {
    written: Vec<PathBuf>,
    removed: Vec<PathBuf>,
}

impl Writer {
    /// Makes the `changes` on this thread, after all pending ones.
    pub fn apply(&mut self, changes: Changes) -> Result<()> {
        self.wait()?;
        changes.apply()
    }

    /// Waits until it can take further changes, which bounds the memory of their copies.
    pub fn make_room(&mut self) -> Result<()> {
        self.wait_until_at_most(MAX_PENDING_CHANGES - 1)
    }

    /// Has the `changes` made in the background. Nothing may change their tensors any more.
    pub fn start(&mut self, changes: Changes) -> Result<()> {
        let thread = match &mut self.thread {
            Some(thread) => thread,
            none => none.insert(Thread::spawn()?),
        };
        self.pending.push_back(Pending {
            written: changes.files.iter().map(|file| file.save.path.clone()).collect(),
            removed: changes.removals.clone(),
        });
        // The thread ends only at a failure, which is then among its results.
        let _ = thread.changes.send(changes);
        Ok(())
    }

    /// Returns the error of a write that has failed by now.
    pub fn check(&mut self) -> Result<()> {
        while let Some(result) = self.thread.as_ref().and_then(|own| own.results.try_recv().ok()) {
            self.take(result)?;
        }
        Ok(())
    }

    /// Waits for all pending changes.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_until_at_most(0)
    }

    /// Whether the pending changes will leave a checkpoint at `path`, if they touch it at all.
    pub fn will_leave(&self, path: &Path) -> Option<bool> {
        let is_among = |paths: &[PathBuf]| paths.iter().any(|other| other == path);
        let mut newest_first = self.pending.iter().rev();
        let last = newest_first.find(|paths| is_among(&paths.written) || is_among(&paths.removed));
        last.map(|paths| !is_among(&paths.removed))
    }

    fn wait_until_at_most(&mut self, pending: usize) -> Result<()> {
        while let Some(thread) = self.thread.as_ref().filter(|_| self.pending.len() > pending) {
            let result = thread.results.recv().map_err(Error::other).flatten();
            self.take(result)?;
        }
        Ok(())
    }

    fn take(&mut self, result: Result<()>) -> Result<()> {
        self.pending.pop_front();
        if result.is_err() {
            self.pending.clear();
            self.thread = None;
        }
        result
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            console::warn(error);
        }
    }
}

impl Thread {
    fn spawn() -> Result<Self> {
        let (changes, queue) = mpsc::channel::<Changes>();
        let (report, results) = mpsc::channel();
        let work = move || {
            while let Ok(changes) = queue.recv() {
                if let Err(error) = catch(|| changes.apply()) {
                    // The reservations of later files are given up before the run hears of it and ends.
                    drop(queue);
                    return drop(report.send(Err(error)));
                }
                let _ = report.send(Ok(()));
            }
        };
        thread::Builder::new().name("checkpoints".into()).spawn(work).map_err(Error::other)?;
        Ok(Self { changes, results })
    }
}
