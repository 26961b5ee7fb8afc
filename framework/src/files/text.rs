//! Text as people save it, and text that stays text.

use std::fs;
use std::path::Path;

use encoding_rs::{DecoderResult, UTF_8};

use crate::error::{Error, Result};

const UNPACK: &str = "unpack it first";
const EXPORT: &str = "save its text as UTF-8, or its table as \"CSV UTF-8\"";

/// What a file that starts with `head` is and what to do with it, if it is one of those that people give in
/// place of a text or a table.
fn name_format(head: &[u8]) -> Option<(&'static str, &'static str)> {
    let has =
        |offset: usize, mark: &[u8]| head.get(offset..).is_some_and(|rest| rest.starts_with(mark));
    Some(match head {
        _ if has(0, b"PAR1\x15") => ("a Parquet file", "convert it, or read it with `Records`"),
        _ if has(0, b"ARROW1\0") => (
            "an Arrow file",
            "convert it with pandas.read_feather(FILE).to_parquet(\"data.parquet\")",
        ),
        _ if has(0, b"\xff\xff\xff\xff") => (
            "an Arrow stream",
            "convert it with datasets.Dataset.from_file(FILE).to_parquet(\"data.parquet\")",
        ),
        _ if has(0, b"PK\x03\x04") => (
            "a zip archive, such as an Excel workbook or a Word document",
            "unpack an archive with `unzip`, and save a workbook as \"CSV UTF-8\"",
        ),
        _ if has(0, b"\xd0\xcf\x11\xe0") => ("an old Excel workbook or Word document", EXPORT),
        _ if has(0, b"version https://git-lfs") => {
            ("a pointer of Git LFS", "fetch what it stands for with `git lfs pull`")
        }
        _ if has(0, b"%PDF-") => ("a PDF document", EXPORT),
        _ if has(0, b"SQLite format 3\0") => ("an SQLite database", EXPORT),
        _ if has(0, b"\x1f\x8b") => ("compressed with gzip", "unpack it with `gzip -d`"),
        _ if has(0, b"\x28\xb5\x2f\xfd") => ("compressed with zstd", "unpack it with `zstd -d`"),
        _ if has(0, b"\xfd7zXZ\0") => ("compressed with xz", "unpack it with `xz -d`"),
        _ if has(0, b"BZh") && has(4, b"1AY&SY") => {
            ("compressed with bzip2", "unpack it with `bzip2 -d`")
        }
        _ if has(0, b"\x04\x22\x4d\x18") => ("compressed with lz4", "unpack it with `lz4 -d`"),
        _ if has(0, b"7z\xbc\xaf\x27\x1c") => ("a 7z archive", UNPACK),
        _ if has(257, b"ustar\0") || has(257, b"ustar  \0") => ("a tar archive", UNPACK),
        _ => return None,
    })
}

/// Refuses a file that starts with `head` if its format is known not to be text. `expected` is what it should be.
pub(crate) fn refuse_binary(path: &Path, head: &[u8], expected: &str) -> Result<()> {
    name_format(head).map_or(Ok(()), |(format, remedy)| {
        Err(Error::Data(format!("{path:?} is {format}, and not {expected}; {remedy}")))
    })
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
    refuse_binary(path, bytes, "plain text")?;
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
