//! Writing several files that belong together, so that a crash leaves the old ones or the new.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use walkdir::WalkDir;

use super::partial::{Partial, folder_of, remove_abandoned_files};
use super::write::{keep_permissions, real_path, sync_folder, write_atomically};
use crate::error::{Error, Result};

/// Has `fill` write into a temporary folder, and puts those files into the one at `path`, whose
/// other files stay.
///
/// The two folders trade places in one step if they can. Otherwise the finished files are moved one
/// by one, which leaves only an instant in which some are new and some old.
pub(crate) fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failure = Error::io("write", path);
    let target = real_path(path).ok_or_else(|| failure(io::ErrorKind::NotADirectory.into()))?;
    remove_abandoned_files(folder_of(&target));
    fs::create_dir_all(&target).map_err(&failure)?;
    let beside =
        may_be_replaced(&target).then(|| Partial::folder_in(folder_of(&target)).ok()).flatten();
    let is_beside = beside.is_some();
    let staged = beside.map_or_else(|| Partial::folder_in(&target), Ok).map_err(&failure)?;
    fill(staged.path()).map_err(|error| match error {
        Error::Io { source, .. } => failure(source),
        other => other,
    })?;
    if is_beside && trade_places(staged.path(), &target).map_err(&failure)? {
        sync_folder(folder_of(&target));
        return Ok(());
    }
    move_files(staged.path(), &target)
}

/// A mount point cannot be replaced, and a shell would be left standing in the old working directory.
fn may_be_replaced(folder: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    let is_in_use = std::env::current_dir().is_ok_and(|current| current.starts_with(folder));
    !is_in_use && device(folder) == device(folder_of(folder))
}

/// Returns false if `old` has links to write through or folders that others may be writing to, or if
/// the file system cannot do it.
fn trade_places(new: &Path, old: &Path) -> io::Result<bool> {
    let mut to_keep = Vec::new();
    for entry in WalkDir::new(old).min_depth(1) {
        let entry = entry?;
        let twin = new.join(entry.path().strip_prefix(old).map_err(io::Error::other)?);
        if entry.file_type().is_file() {
            if twin.exists() {
                keep_permissions(entry.path(), &twin);
            } else {
                to_keep.push((entry.into_path(), twin));
            }
        } else if !(entry.file_type().is_dir() && twin.is_dir()) {
            return Ok(false);
        }
    }
    keep_permissions(old, new);
    let are_kept = to_keep.iter().all(|(original, twin)| fs::hard_link(original, twin).is_ok());
    sync_folder(new);
    Ok(are_kept && exchange(new, old))
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
fn exchange(first: &Path, second: &Path) -> bool {
    use rustix::fs::{CWD, RenameFlags, renameat_with};

    renameat_with(CWD, first, CWD, second, RenameFlags::EXCHANGE).is_ok()
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
fn exchange(_: &Path, _: &Path) -> bool {
    false
}

fn move_files(from: &Path, to: &Path) -> Result<()> {
    let entries: Vec<_> = WalkDir::new(from).min_depth(1).into_iter().collect();
    for entry in entries {
        let entry = entry.map_err(|error| Error::io("write", to)(error.into()))?;
        let target = to.join(entry.path().strip_prefix(from).map_err(Error::other)?);
        let failure = Error::io("write", &target);
        if entry.file_type().is_dir() {
            fs::create_dir_all(&target).map_err(failure)?;
        } else if target.symlink_metadata().is_ok_and(|found| !found.is_file()) {
            write_atomically(&target, |file| {
                io::copy(&mut File::open(entry.path())?, file).map(drop)
            })?;
        } else {
            keep_permissions(&target, entry.path());
            fs::rename(entry.path(), &target).map_err(failure)?;
        }
    }
    sync_folder(to);
    Ok(())
}
