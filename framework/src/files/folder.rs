//! Writing several files that belong together, so that a crash never leaves a mixture that loads.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::partial::{Partial, create_folder, folder_of, remove_abandoned_files};
use super::write::{keep_permissions, real_path, sync_folder, write_atomically, write_text};
use crate::error::{Error, Result};

/// Holds a whole set of new files while they are moved into the folder around it.
const INCOMING: &str = ".incoming";

/// Files in a folder that belong together. The folder's other files stay as they are.
pub(crate) struct Bundle<'a> {
    pub folder: &'a Path,
    /// The file without which no reader can use the others, such as the weights.
    pub keystone: &'a str,
}

impl Bundle<'_> {
    /// Where the rest of the new files are, if a writer was stopped while it moved them in.
    pub fn unfinished(&self) -> Option<PathBuf> {
        Some(self.folder.join(INCOMING)).filter(|incoming| incoming.join(self.keystone).is_file())
    }

    /// Has `fill` write the files into a temporary folder, which then trades places with this one in one
    /// step if it can. Otherwise they are moved one by one.
    pub fn write(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let failure = Error::io("write", self.folder);
        let target =
            real_path(self.folder).ok_or_else(|| failure(io::ErrorKind::NotADirectory.into()))?;
        remove_abandoned_files(folder_of(&target));
        create_folder(&target).map_err(&failure)?;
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
        self.finish()?;
        fs::rename(staged.path(), target.join(INCOMING)).map_err(&failure)?;
        sync_folder(&target);
        self.finish()
    }

    /// Moves in any new files that are waiting. The keystone is spoilt first and replaced last, so no
    /// program loads the folder meanwhile, and a later call can go on from any point.
    pub fn finish(&self) -> Result<()> {
        let incoming = self.folder.join(INCOMING);
        if !incoming.is_dir() {
            return Ok(());
        }
        let new_keystone = incoming.join(self.keystone);
        let keystone = self.folder.join(self.keystone);
        if new_keystone.is_file() {
            write_text(&keystone, &format!("Being replaced by the files in {INCOMING}.\n"))?;
            let entries: Vec<_> = WalkDir::new(&incoming).into_iter().collect();
            for entry in entries {
                let entry = entry.map_err(|error| Error::io("read", &incoming)(error.into()))?;
                if entry.file_type().is_file() && entry.path() != new_keystone {
                    let name = entry.path().strip_prefix(&incoming).map_err(Error::other)?;
                    move_file(entry.path(), &self.folder.join(name))?;
                }
            }
            sync_folder(self.folder);
            move_file(&new_keystone, &keystone)?;
            sync_folder(self.folder);
        } else if WalkDir::new(&incoming).into_iter().flatten().any(|entry| entry.path().is_file())
        {
            return Err(Error::Config(format!(
                "{incoming:?} holds the files of another export, which was stopped; move them into {:?}, or remove them",
                self.folder
            )));
        }
        fs::remove_dir_all(&incoming).map_err(Error::io("remove", &incoming))
    }
}

/// A mount point cannot be replaced, and a shell would be left standing in the old working directory.
#[cfg(unix)]
fn may_be_replaced(folder: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    let is_in_use = std::env::current_dir().is_ok_and(|current| current.starts_with(folder));
    !is_in_use && device(folder) == device(folder_of(folder))
}

#[cfg(not(unix))]
fn may_be_replaced(_: &Path) -> bool {
    false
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
    // The sync takes a while, and whatever is at `old` after it would be removed.
    if are_kept && old.is_dir() && exchange(new, old) {
        return Ok(true);
    }
    // Renaming a link onto the file that it shares would leave it where it is.
    to_keep
        .iter()
        .map(|(_, twin)| twin)
        .filter(|twin| twin.exists())
        .try_for_each(fs::remove_file)?;
    Ok(false)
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

/// A link at `to` is written through.
fn move_file(from: &Path, to: &Path) -> Result<()> {
    let failure = Error::io("write", to);
    if to.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        write_atomically(to, |file| io::copy(&mut File::open(from)?, file).map(drop))?;
        return fs::remove_file(from).map_err(failure);
    }
    keep_permissions(to, from);
    create_folder(folder_of(to)).and_then(|()| fs::rename(from, to)).map_err(failure)
}
