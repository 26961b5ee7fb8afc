//! Reading text as people save it, and writing files so that a crash never leaves half of one.
//!
//! ```
//! use candle_lightning::files;
//!
//! # let dir = tempfile::tempdir().unwrap();
//! let path = dir.path().join("notes.txt");
//! files::write_text(&path, "one\r\ntwo")?;
//! assert_eq!(files::read_text(&path)?, "one\ntwo");
//! # Ok::<(), candle_lightning::Error>(())
//! ```

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

#[cfg(feature = "hub")]
pub use crate::http::download;
use crate::{Error, Result};

const PARTIAL_PREFIX: &str = ".partial-";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn partial_file(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    fs::create_dir_all(folder_of(path))?;
    // Opened by hand, since `tempfile` would make it private to this user.
    tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .make_in(folder_of(path), |path| File::create_new(path))
}

/// Has `write` fill a temporary file, syncs it and renames it to `path`. On failure, whatever was
/// at `path` is untouched.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> Result<()> {
    let attempt = || {
        let partial = partial_file(path)?;
        let mut writer = BufWriter::with_capacity(1 << 16, partial.as_file());
        write(&mut writer)?;
        writer.flush()?;
        drop(writer);
        partial.as_file().sync_all()?;
        partial.persist(path)?;
        // Not every system can sync a folder, and the file is whole either way.
        let _ = File::open(folder_of(path)).and_then(|folder| folder.sync_all());
        Ok(())
    };
    attempt().map_err(Error::io("write", path))
}

/// [`write_atomically`] for a text.
pub fn write_text(path: &Path, text: &str) -> Result<()> {
    write_atomically(path, |file| file.write_all(text.as_bytes()))
}

/// A UTF-8 file, without any byte order mark and with `\n` for every line end.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(Error::io("read", path))?;
    // UTF-16 without a mark is valid UTF-8, but full of zeros.
    match std::str::from_utf8(&bytes)
        .map_err(|error| error.valid_up_to())
        .and_then(|text| text.find('\0').map_or(Ok(text), Err))
    {
        Ok(text) => {
            Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
        }
        Err(at) => {
            let line = 1 + bytes[..at].iter().filter(|&&byte| byte == b'\n').count();
            Err(Error::Data(format!(
                "{path:?}, line {line}: the file is not UTF-8 text; save it as UTF-8"
            )))
        }
    }
}

/// Fails now, and not after hours of training, if `path` cannot be written.
pub fn check_writable(path: &Path) -> Result<()> {
    partial_file(path).map(drop).map_err(Error::io("write", path))
}

/// Removes what killed writers left in `folder`, which no one else may be writing to.
pub(crate) fn remove_partial_files(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX) {
            // A leftover only wastes space.
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Keeps a spreadsheet from running `text` as a formula.
pub(crate) fn as_cell(text: &str) -> String {
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    let quote =
        if !is_number && text.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    format!("{quote}{text}")
}
