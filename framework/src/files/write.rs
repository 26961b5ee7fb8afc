//! Writing one file so that a crash leaves the old content or the new.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::partial::{Partial, folder_of, remove_abandoned_files};
use crate::error::{Error, Result};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// What a path to write to turns out to be.
pub(super) enum Destination {
    /// It can be replaced, or is not there yet. Links have been followed.
    Replaceable(PathBuf),
    /// A pipe, a device, or an open file such as standard output.
    Stream,
}

impl Destination {
    pub fn of(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            return Ok(Self::Stream);
        }
        // Without a trailing slash, which would hide a link.
        let mut path = path.components().as_path().to_owned();
        for _ in 0..MAX_LINKS {
            if path.starts_with("/proc/self/fd") || path.starts_with("/dev/fd") {
                return Ok(Self::Stream);
            }
            match fs::read_link(&path) {
                Ok(target) => path = folder_of(&path).join(target),
                Err(_) => return Ok(Self::Replaceable(path)),
            }
        }
        Err(io::Error::other("its links form a loop"))
    }
}

/// One spelling for all paths that lead to the same file, which need not exist yet. It is `None` for
/// a pipe or a device.
pub(crate) fn real_path(path: &Path) -> Option<PathBuf> {
    let Ok(Destination::Replaceable(path)) = Destination::of(path) else { return None };
    let path = std::path::absolute(path).ok()?;
    path.ancestors().find_map(|ancestor| {
        let mut real = fs::canonicalize(ancestor).ok()?;
        real.extend(path.strip_prefix(ancestor).ok()?);
        Some(real)
    })
}

/// Whether writing to `path` would take the place of anything that is stored there.
pub(crate) fn would_replace(path: &Path) -> bool {
    let stored = real_path(path).and_then(|path| path.metadata().ok());
    stored.is_some_and(|found| found.is_file() && found.len() > 0)
}

fn partial_file_for(path: &Path) -> io::Result<Partial> {
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    Partial::file_in(folder_of(path))
}

/// Has `write` fill a temporary file, syncs it and renames it to `path`. On failure, whatever was
/// at `path` is untouched. A link is followed, and a pipe or a device is written to directly.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> Result<()> {
    let fill = |file: &File| {
        let mut writer = BufWriter::with_capacity(1 << 16, file);
        write(&mut writer)?;
        writer.flush()
    };
    let attempt = || match Destination::of(path)? {
        Destination::Stream => fill(&File::options().append(true).open(path)?),
        Destination::Replaceable(path) => {
            let partial = partial_file_for(&path)?;
            keep_permissions(&path, partial.path());
            fill(partial.file())?;
            partial.file().sync_all()?;
            fs::rename(partial.path(), &path)?;
            sync_folder(folder_of(&path));
            Ok(())
        }
    };
    attempt().map_err(Error::io("write", path))
}

/// So that a private file stays private. Some file systems have no permissions, which is no failure.
pub(super) fn keep_permissions(old: &Path, new: &Path) {
    if let Ok(metadata) = old.metadata() {
        let _ = fs::set_permissions(new, metadata.permissions());
    }
}

/// Not every system can sync a folder, and its files are whole either way.
pub(super) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// [`write_atomically`] for a text.
pub fn write_text(path: &Path, text: &str) -> Result<()> {
    write_atomically(path, |file| file.write_all(text.as_bytes()))
}

/// Fails now, and not after hours of training, if `path` cannot be written. It also removes the
/// temporary files that killed writers have left beside it.
pub fn check_writable(path: &Path) -> Result<()> {
    let attempt = || {
        // To open a pipe and close it again would end its reader.
        if let Destination::Replaceable(path) = Destination::of(path)? {
            remove_abandoned_files(folder_of(&path));
            partial_file_for(&path)?;
        }
        Ok(())
    };
    attempt().map_err(Error::io("write", path))
}
