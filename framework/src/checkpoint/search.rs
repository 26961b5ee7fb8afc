//! Finding the newest checkpoint of a run.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::{Checkpoint, Header, file};
use crate::{Result, console};

struct Candidate {
    version: u64,
    sequence: u64,
    path: PathBuf,
}

pub(crate) fn paths(folders: &[PathBuf]) -> BTreeSet<PathBuf> {
    let entries =
        folders.iter().flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
    entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|e| e == "ckpt"))
        .collect()
}

/// The newest whole checkpoint in `folders` against which `objection` has nothing. Newest means of
/// the latest run and then the latest save: file times change when files are copied.
pub(crate) fn newest(
    folders: &[PathBuf],
    objection: impl Fn(&Header) -> Option<String>,
) -> Result<Option<Checkpoint>> {
    let pass_over =
        |error| console::warn(format_args!("{error}; looking for an earlier checkpoint"));
    // The headers are not kept, since thousands of them would take much memory.
    let mut found = Vec::new();
    for path in paths(folders) {
        match file::read_header(&path) {
            Ok(Some(header)) => found.push(Candidate {
                version: header.run.version,
                sequence: header.sequence,
                path,
            }),
            Ok(None) => {}
            Err(error) => pass_over(error),
        }
    }
    found.sort_by_key(|candidate| std::cmp::Reverse((candidate.version, candidate.sequence)));
    let mut first_objection = None;
    for Candidate { path, .. } in found {
        // Another run may have removed it meanwhile.
        let Ok(Some(header)) = file::read_header(&path) else { continue };
        if let Some(why) = objection(&header) {
            first_objection.get_or_insert((path, why));
            continue;
        }
        match Checkpoint::read(&path) {
            Ok(checkpoint) => return Ok(Some(checkpoint)),
            Err(error) => pass_over(error),
        }
    }
    if let Some((path, why)) = first_objection {
        console::warn(format_args!("passing over {path:?}: {why}"));
    }
    Ok(None)
}
