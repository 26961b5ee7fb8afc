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

use encoding_rs::{DecoderResult, UTF_8};

use crate::error::{Error, Result};
#[cfg(feature = "hub")]
pub use crate::http::download;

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

/// The text of a file, with `\n` for every line end.
///
/// The file is UTF-8, or UTF-16 with a byte order mark, as PowerShell and Excel write it. Any other
/// encoding could only be guessed, so it is an error that names the line.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(Error::io("read", path))?;
    decode(path, &bytes)
}

/// [`read_text`] for `bytes` that came from `path`.
pub(crate) fn decode(path: &Path, bytes: &[u8]) -> Result<String> {
    // A byte order mark overrides the decoder's encoding. It stops at the first malformed byte.
    let mut decoder = UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.expect("the bytes fit in memory"));
    let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, true);
    // Saving a file again can put a second mark before the first.
    text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    text = text.replace('\r', "\n");

    // UTF-16 without a mark passes for UTF-8, but is full of zeros.
    let end_of_text = match text.find('\0') {
        Some(zero) => zero,
        None if result == DecoderResult::InputEmpty => return Ok(text),
        None => text.len(),
    };
    let line = 1 + text[..end_of_text].matches('\n').count();
    Err(Error::Data(format!("{path:?}, line {line}: the file is not UTF-8 text; save it as UTF-8")))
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
