//! The folder in which the processes of a sharded run each write their part of a checkpoint.
//!
//! Every save has a folder of its own, and the checkpoint's file is written last. So that file never refers to shards that
//! are missing or of another save.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde::{Deserialize, Serialize};

use super::file::{self, Verify};
use super::{Header, RunId, Tensors};
use crate::tensors::{DeferredTensors, join_pieces};
use crate::{Error, Result, console};

const EXTENSION: &str = "shards";
/// An empty file in a folder whose checkpoint is about to go. A folder that has merely lost its checkpoint may be the user's to keep.
const SURPLUS: &str = "surplus";
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What a checkpoint says of its shards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shards {
    /// The name of the folder beside it: `RUN-SEQUENCE-RANDOM.shards`.
    folder: String,
    /// How many files that has.
    count: usize,
}

impl Shards {
    /// For a `run`'s save with this `sequence` number. A killed run may have left a part of an earlier attempt at it.
    pub fn new(run: &RunId, sequence: u64, count: usize) -> Self {
        let attempt = rand::random::<u32>();
        Self { folder: format!("{}-{sequence}-{attempt:08x}.{EXTENSION}", run.id), count }
    }

    fn folder_of(&self, checkpoint: &Path) -> PathBuf {
        let real = crate::files::real_path(checkpoint).unwrap_or_else(|| checkpoint.into());
        // A header may come from anywhere, and must not lead out of its own folder.
        real.with_file_name(
            Path::new(&self.folder).with_extension(EXTENSION).file_name().unwrap_or_default(),
        )
    }

    pub fn make_folder(&self, checkpoint: &Path) -> Result<()> {
        let folder = self.folder_of(checkpoint);
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))
    }

    /// The file of this `rank`, for the `checkpoint` at that path.
    pub fn path_of(&self, checkpoint: &Path, rank: usize) -> PathBuf {
        self.folder_of(checkpoint).join(format!("rank-{rank}.safetensors"))
    }

    /// The tensors that the shards make up.
    pub(super) fn open(&self, checkpoint: &Path, verify: Verify) -> Result<DeferredTensors> {
        let mut pieces = DeferredTensors::new();
        for path in (0..self.count).map(|rank| self.path_of(checkpoint, rank)) {
            if !path.try_exists().map_err(Error::io("open", &path))? {
                let why = format!(
                    "its shard {path:?} is missing; keep the folder {} beside it",
                    self.folder
                );
                return Err(Error::checkpoint(checkpoint, why));
            }
            pieces.extend(file::read(&path, verify)?.1);
        }
        join_pieces(pieces).map_err(|why| Error::checkpoint(checkpoint, why))
    }

    /// Waits until every process has written its file.
    pub(super) fn await_all(&self, checkpoint: &Path, timeout: Duration) -> Result<()> {
        let (folder, began) = (self.folder_of(checkpoint), Instant::now());
        loop {
            // A network file system remembers for a while that a file was not there, but lists a folder anew.
            let present = list(&folder).map_err(Error::io("list", &folder))?;
            let is_missing = |&rank: &usize| !present.contains(&self.path_of(checkpoint, rank));
            let Some(rank) = (0..self.count).find(is_missing) else { return Ok(()) };
            if began.elapsed() > timeout {
                return Err(Error::Training(format!(
                    "rank {rank} has not written {:?} within the trainer.instance_timeout of {timeout:?}",
                    self.path_of(checkpoint, rank)
                )));
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Has `job` remove or replace a `checkpoint`, and then removes any shards of that, unless a copy of it in its folder needs them.
pub(super) fn removing(checkpoint: &Path, job: impl FnOnce() -> Result<()>) -> Result<()> {
    let shards = file::read_header(checkpoint).ok().flatten().and_then(|header| header.shards);
    let folder = shards.map(|shards| shards.folder_of(checkpoint));
    let folder = folder.filter(|folder| folder.exists());
    // The mark only helps the next run if this one is killed, so it may fail.
    folder.iter().for_each(|folder| drop(fs::File::create(folder.join(SURPLUS))));
    let result = job();
    folder.as_deref().into_iter().for_each(remove_unless_needed);
    result
}

pub(super) fn write(path: &Path, pieces: Tensors) -> Result<()> {
    file::write_with_checksum(path, Default::default(), pieces)
}

/// Removes from `folder` the shards that a killed `run` has left: of saves after its last whole one, and of checkpoints that it was removing.
pub(crate) fn remove_leftovers(folder: &Path, run: &RunId, last_sequence: u64) {
    let sequence_of = |path: &Path| {
        let name = path.file_name()?.to_str()?.strip_suffix(EXTENSION)?.strip_prefix(&run.id)?;
        name.split('-').nth(1)?.parse::<u64>().ok()
    };
    for path in list(folder).unwrap_or_default() {
        let is_left = |sequence| sequence > last_sequence || path.join(SURPLUS).exists();
        if sequence_of(&path).is_some_and(is_left) {
            remove_unless_needed(&path);
        }
    }
}

fn remove_unless_needed(shards: &Path) {
    let removal = is_needed(shards).and_then(|is_needed| {
        let mark = shards.join(SURPLUS);
        let remove = || {
            if is_needed {
                return if mark.exists() { fs::remove_file(&mark) } else { Ok(()) };
            }
            list(shards)?.iter().filter(|&path| *path != mark).try_for_each(fs::remove_file)?;
            fs::remove_dir_all(shards)
        };
        remove().map_err(Error::io("remove", shards))
    });
    if let Err(error) = removal {
        console::warn(format_args!("{shards:?} stays: {error}"));
    }
}

/// Whether any file beside these `shards` is a checkpoint that refers to them.
fn is_needed(shards: &Path) -> Result<bool> {
    let folder = shards.with_file_name(".");
    for path in list(&folder).map_err(Error::io("list", &folder))? {
        match file::read_header(&path) {
            Ok(Some(Header { shards: Some(own), .. })) if shards.ends_with(&own.folder) => {
                return Ok(true);
            }
            // A link may lead nowhere, and another run's file may have gone meanwhile.
            Err(error @ Error::Io { .. }) if path.is_file() => return Err(error),
            _ => {}
        }
    }
    Ok(false)
}

fn list(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}
