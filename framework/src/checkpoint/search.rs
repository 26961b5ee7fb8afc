//! Finding the newest checkpoint of a run.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::{Checkpoint, Header, file};
use crate::{Result, console};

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
    let mut found: Vec<_> = paths(folders)
        .into_iter()
        .filter_map(|path| Some((file::read_header(&path).map_err(pass_over).ok()??, path)))
        .collect();
    found.sort_by_key(|(header, _)| std::cmp::Reverse((header.run.version, header.sequence)));
    let mut first_objection = None;
    for (header, path) in found {
        match objection(&header) {
            Some(why) => drop(first_objection.get_or_insert((path, why))),
            None => match Checkpoint::read(&path) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(error) => pass_over(error),
            },
        }
    }
    if let Some((path, why)) = first_objection {
        console::warn(format_args!("passing over {path:?}: {why}"));
    }
    Ok(None)
}
