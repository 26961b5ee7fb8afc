//! Finding the newest checkpoint of a run.

use std::collections::{BTreeSet, HashSet};
use std::io::ErrorKind;
use std::path::PathBuf;

use super::{Archive, Header, file};
use crate::{Error, Result, console};

/// What a search makes of a checkpoint.
pub(crate) enum Suitability {
    Best,
    /// It is taken if none is better.
    Fallback,
    /// The search fails for this reason, unless another can be taken.
    Refused(String),
    /// For this reason it is passed over.
    NotThisFile(String),
    /// So are the earlier checkpoints of its run.
    NotThisRun(String),
}

struct Candidate {
    version: u64,
    sequence: u64,
    path: PathBuf,
}

/// The checkpoints in those of the `folders` that exist.
pub(crate) fn paths(folders: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
    let mut paths = BTreeSet::new();
    for folder in folders {
        let entries = match std::fs::read_dir(folder) {
            Err(error) if is_absent(&error) => continue,
            entries => entries.map_err(Error::io("list", folder))?,
        };
        for entry in entries {
            paths.insert(entry.map_err(Error::io("list", folder))?.path());
        }
    }
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "ckpt"));
    Ok(paths)
}

fn is_absent(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Passes over a file that is damaged, or that its run has just removed. One that cannot be read now may well be whole.
fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Ok(found) => Ok(Some(found)),
        Err(Error::Io { source, .. }) if is_absent(&source) => Ok(None),
        Err(error @ Error::Io { .. }) => Err(error),
        Err(error) => {
            console::warn(format_args!("{error}; looking for an earlier checkpoint"));
            Ok(None)
        }
    }
}

/// The newest whole checkpoint in `folders` of the best `suitability`. Newest means of the latest run and then the
/// latest save: file times change when files are copied.
pub(crate) fn newest(
    folders: &[PathBuf],
    suitability: &dyn Fn(&Header) -> Result<Suitability>,
) -> Result<Option<Archive>> {
    // The headers are not kept, since thousands of them would take much memory.
    let mut found = Vec::new();
    for path in paths(folders)? {
        if let Some(header) = unless_damaged(file::read_header(&path))?.flatten() {
            found.push(Candidate { version: header.run.version, sequence: header.sequence, path });
        }
    }
    found.sort_by_key(|candidate| std::cmp::Reverse((candidate.version, candidate.sequence)));

    let mut fallbacks = Vec::new();
    let mut refusal = None;
    let mut first_objection = None;
    let mut other_runs = HashSet::new();
    for Candidate { path, .. } in found {
        let Some(header) = unless_damaged(file::read_header(&path))?.flatten() else { continue };
        if other_runs.contains(&header.run.id) {
            continue;
        }
        match suitability(&header)? {
            Suitability::Best => match unless_damaged(Archive::open(&path))? {
                None => continue,
                whole => return Ok(whole),
            },
            Suitability::Fallback => fallbacks.push(path),
            Suitability::Refused(why) => {
                refusal.get_or_insert(Error::Config(format!("cannot resume from {path:?}: {why}")));
                other_runs.insert(header.run.id);
            }
            Suitability::NotThisFile(why) => {
                first_objection.get_or_insert((path, why));
            }
            Suitability::NotThisRun(why) => {
                first_objection.get_or_insert((path, why));
                other_runs.insert(header.run.id);
            }
        }
    }
    for path in fallbacks {
        if let Some(whole) = unless_damaged(Archive::open(&path))? {
            return Ok(Some(whole));
        }
    }
    if let Some(refusal) = refusal {
        return Err(refusal);
    }
    if let Some((path, why)) = first_objection {
        console::warn(format_args!("passing over {path:?}: {why}"));
    }
    Ok(None)
}
