//! Text as people save it, and text that stays text.

use std::fs;
use std::path::Path;

use encoding_rs::{DecoderResult, UTF_8};

use crate::error::{Error, Result};

/// The first bytes of the formats that people give in place of a text or a table.
const SIGNATURES: [(&[u8], &str); 7] = [
    (b"PAR1\x15", "a Parquet file"),
    (b"ARROW1\0", "an Arrow file"),
    (b"PK\x03\x04", "a zip archive, such as an Excel workbook or a Word document"),
    (b"\xd0\xcf\x11\xe0", "an old Excel workbook or Word document"),
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"%PDF-", "a PDF document"),
];

/// What a file that starts with `head` is, if it is known not to be text.
pub(crate) fn name_format(head: &[u8]) -> Option<&'static str> {
    SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature)).map(|(_, name)| *name)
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
    if let Some(format) = name_format(bytes) {
        return Err(Error::Data(format!("{path:?} is {format}, and not plain text")));
    }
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

/// Keeps a spreadsheet from running `text` as a formula.
pub(crate) fn as_cell(text: &str) -> String {
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    let quote =
        if !is_number && text.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    format!("{quote}{text}")
}
