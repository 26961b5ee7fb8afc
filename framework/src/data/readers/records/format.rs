//! Telling a file's format, and giving the file to its reader.

use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8};

use super::index::Index;
use super::{array, lines, packed, table};
use crate::data::readers::bytes::Bytes;
use crate::data::readers::listing::format_of;
use crate::{Result, files};

const HEAD_BYTES: usize = 8 << 10;
const PARQUET: &[u8] = b"PAR1";
/// Of a set with more files, the others are opened for each read. Some systems allow a process only 256.
const MAX_OPEN_FILES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Gzip,
    Parquet,
    Array,
    Lines,
    Table { usual_delimiter: u8 },
}

impl Format {
    /// `None` for plain text, and for what is not read.
    pub fn of_file(path: &Path) -> Result<Option<Self>> {
        Ok(Self::of(path, &Bytes::open(path)?.read_at_most(0, HEAD_BYTES)?))
    }

    /// By the content if that tells, and otherwise by the name.
    fn of(path: &Path, head: &[u8]) -> Option<Self> {
        let (text, ..) = UTF_8.decode(head);
        let mut marks = text.chars().filter(|mark| !mark.is_whitespace() && *mark != '\u{feff}');
        match (marks.next(), marks.next(), &*format_of(path)) {
            _ if head.starts_with(b"\x1f\x8b") => Some(Self::Gzip),
            _ if head.starts_with(PARQUET) => Some(Self::Parquet),
            (Some('['), Some('{'), _) | (Some('['), _, "json") => Some(Self::Array),
            (Some('{'), Some('"' | '}'), _) => Some(Self::Lines),
            (.., "json" | "jsonl" | "ndjson") => Some(Self::Lines),
            (.., "parquet") => Some(Self::Parquet),
            (.., "csv") => Some(Self::Table { usual_delimiter: b',' }),
            (.., "tsv") => Some(Self::Table { usual_delimiter: b'\t' }),
            _ => None,
        }
    }
}

/// Adds the records of the file at `path`.
pub(super) fn read(path: &Path, index: &mut Index) -> Result<()> {
    let file = Arc::new(Bytes::open(path)?);
    let mut bytes = file.clone();
    let mut head = bytes.read_at_most(0, HEAD_BYTES)?;
    if Format::of(path, &head) == Some(Format::Gzip) {
        index.meter.start_pass(file.len / 2);
        bytes = Arc::new(packed::gunzip(&file, &mut index.meter)?);
        head = bytes.read_at_most(0, HEAD_BYTES)?;
        index.meter.start_pass(file.len / 2);
    } else {
        index.meter.start_pass(file.len);
    }
    if !head.starts_with(PARQUET) {
        files::refuse_binary(path, &head, "JSON Lines, Parquet or CSV")?;
    }
    let format = Format::of(path, &head);
    if format == Some(Format::Parquet) {
        #[cfg(feature = "parquet")]
        return super::parquet::read(&bytes, index);
        #[cfg(not(feature = "parquet"))]
        return Err(crate::Error::Config(format!(
            "{path:?} is a Parquet file; build candle-lightning with its `parquet` feature"
        )));
    }
    if Encoding::for_bom(&head).is_some_and(|(encoding, _)| encoding != UTF_8) {
        let text = files::decode(path, &bytes.read(0, bytes.len as usize)?)?;
        bytes = Arc::new(Bytes::in_memory(path, text.into_bytes()));
        head = bytes.read_at_most(0, HEAD_BYTES)?;
    } else if head.contains(&0) {
        // It is binary, or UTF-16 without a mark, and its head is enough to say on which line.
        files::decode(path, &head)?;
    }
    match format {
        Some(Format::Array) => return array::read(&bytes, index),
        Some(Format::Table { usual_delimiter }) => {
            return table::read(&bytes, usual_delimiter, index);
        }
        _ => {}
    }
    if let Some(rows) = lines::rows_of_columns(&bytes, &head)? {
        index.begin(path, "row");
        return (1..)
            .zip(rows)
            .try_for_each(|(row, fields)| index.push_fields(row, fields).map(drop));
    }
    let in_place = if index.store.sources.len() < MAX_OPEN_FILES {
        Some(bytes.clone())
    } else if Arc::ptr_eq(&bytes, &file) {
        Some(Arc::new(file.closed()?))
    } else {
        None
    };
    lines::read(&bytes, in_place, index)
}
