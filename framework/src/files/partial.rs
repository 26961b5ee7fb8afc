//! Files and folders that are still being written.
//!
//! Each is locked while its writer lives. So one that can be locked was left by a killed process, and
//! anyone may remove it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use same_file::Handle;
use xxhash_rust::xxh3::xxh3_64;

use super::lock::Lock;

const PREFIX: &str = ".partial-";
const MOST_ATTEMPTS: usize = 100;

/// Whatever is still at its path is removed when it is dropped.
#[derive(Debug)]
pub(crate) struct Partial {
    path: PathBuf,
    lock: Lock,
}

impl Partial {
    pub fn file_in(folder: &Path) -> io::Result<Self> {
        Self::create(&unique_path(folder), |path| File::create_new(path))
    }

    pub(super) fn folder_in(folder: &Path) -> io::Result<Self> {
        let make = |path: &Path| fs::create_dir(path).and_then(|()| open_folder(path));
        Self::create(&unique_path(folder), make)
    }

    /// Keeps other runs from taking `path` for as long as the result lives. It is `None` if the path
    /// is in use or reserved already.
    pub fn reserve(path: &Path) -> io::Result<Option<Self>> {
        let is_in_use = || path.symlink_metadata().is_ok();
        if is_in_use() {
            return Ok(None);
        }
        let hash = xxh3_64(path.file_name().unwrap_or_default().as_encoded_bytes());
        let marker = path.with_file_name(format!("{PREFIX}{hash:016x}"));
        match Self::create(&marker, |marker| File::create_new(marker)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            Err(error) => Err(error),
            // Whoever had it before may have written the file meanwhile.
            Ok(reservation) => Ok((!is_in_use()).then_some(reservation)),
        }
    }

    /// It fails with `AlreadyExists` only if `path` itself does.
    fn create(path: &Path, make: impl Fn(&Path) -> io::Result<File>) -> io::Result<Self> {
        create_folder(folder_of(path))?;
        // Until it is locked, another process may tidy it away.
        let attempt = || {
            let file = make(path)?;
            // Some network file systems have no locks. There no one tidies, so it needs none.
            if file.lock().is_ok() && !is_at(&file, path)? {
                return Err(io::Error::from(io::ErrorKind::NotFound));
            }
            Ok(Self { path: path.to_owned(), lock: Lock(file) })
        };
        for _ in 1..MOST_ATTEMPTS {
            match attempt() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                done => return done,
            }
        }
        attempt()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn file(&self) -> &File {
        &self.lock.0
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// `create_dir_all` takes a file in the folder's place for something that already exists.
pub(super) fn create_folder(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => {
            io::Error::new(io::ErrorKind::NotADirectory, format!("{path:?} is not a folder"))
        }
        _ => error,
    })
}

#[cfg(not(windows))]
fn open_folder(path: &Path) -> io::Result<File> {
    File::open(path)
}

#[cfg(windows)]
fn open_folder(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;

    /// Without it, only files can be opened.
    const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
    File::options().read(true).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)
}

fn unique_path(folder: &Path) -> PathBuf {
    folder.join(format!("{PREFIX}{:016x}", rand::random::<u64>()))
}

fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    match Handle::from_path(path) {
        Ok(there) => Ok(there == Handle::from_file(file.try_clone()?)?),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

/// A leftover only wastes space, so a failure is passed over.
fn remove(path: &Path) {
    let _ = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    };
}

fn partial_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_partial = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir())
    };
    entries.filter(is_partial).map(|entry| entry.path())
}

/// Removes what killed writers have left in `folder`.
pub(crate) fn remove_abandoned_files(folder: &Path) {
    for path in partial_files(folder) {
        if let Ok(file) = File::open(&path)
            && file.try_lock().is_ok()
            && is_at(&file, &path).unwrap_or(false)
        {
            remove(&path);
        }
    }
}

/// The same for a folder that no one else writes to, which works without locks too.
pub(crate) fn remove_all_partial_files(folder: &Path) {
    for path in partial_files(folder) {
        remove(&path);
    }
}
