//! Files of records with named fields: JSON Lines, and what is turned into that as it is opened.

mod array;
#[cfg(feature = "parquet")]
mod parquet;
mod record;

use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;
use indexmap::IndexMap;
use record::Origin;
pub use record::Record;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::bytes::Bytes;
use crate::data::Dataset;
use crate::data::dataset::check_index;
use crate::nn::Rng;
use crate::{Error, Result, files};

const MAX_LINE_BYTES: u64 = 64 << 20;
const HEAD_BYTES: usize = 8 << 10;
/// Records shrink about tenfold with gzip, while a megabyte of it can fill a gigabyte.
const MAX_EXPANSION: u64 = 100;
const ALWAYS_UNPACKED_BYTES: u64 = 64 << 20;
const GZIP: &[u8] = b"\x1f\x8b";
const PARQUET: &[u8] = b"PAR1";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The records of a file, read from disk as they are loaded.
///
/// The file has a JSON object on each line or an array of them, or with the `parquet` feature is
/// Parquet; any may be gzipped. Its content says which, and not its name. Gzip and Parquet are
/// unpacked into a temporary file. An array and UTF-16 text are held in memory.
///
/// ```no_run
/// use candle_lightning::data::{Dataset, Records};
///
/// let houses = Records::open("houses.jsonl.gz")?
///     .map(|house| Ok((house.field::<Vec<f32>>("features")?, house.field::<f32>("price")?)));
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[derive(Debug)]
pub struct Records {
    origin: Arc<Origin>,
    lines: Arc<Bytes>,
    places: Vec<Place>,
    fingerprint: u64,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    offset: u64,
    len: usize,
    line: u64,
    hash: u64,
}

fn head_of(bytes: &Bytes) -> Result<Vec<u8>> {
    bytes.read_at_most(0, HEAD_BYTES)
}

/// The most that so many `packed` bytes are unpacked to.
fn most_unpacked(packed: u64) -> u64 {
    packed.saturating_mul(MAX_EXPANSION).max(ALWAYS_UNPACKED_BYTES)
}

fn gunzip(packed: &Arc<Bytes>) -> Result<Bytes> {
    let Bytes { path, len, .. } = &**packed;
    let most = most_unpacked(*len);
    let unpacked = Bytes::unpack(path, MultiGzDecoder::new(packed.reader(0)), most + 1)?;
    if unpacked.len > most {
        return Err(Error::Data(format!(
            "{path:?} has {len} bytes and unpacks to more than {most}; if it really holds records, unpack it first"
        )));
    }
    Ok(unpacked)
}

/// The first character of JSON that starts with `head`, if it is one of objects.
fn json_opening(head: &[u8]) -> Option<char> {
    let (text, ..) = UTF_8.decode(head);
    let mut marks = text.chars().filter(|mark| !mark.is_whitespace() && *mark != '\u{feff}');
    match (marks.next()?, marks.next()?) {
        (first @ '{', '"' | '}') | (first @ '[', '{') => Some(first),
        _ => None,
    }
}

fn without_marks(mut line: &[u8]) -> &[u8] {
    while let Some(rest) = line.strip_prefix(BYTE_ORDER_MARK) {
        line = rest;
    }
    line
}

impl Records {
    /// Whether the file at `path` is meant for [`Self::open`], and is not plain text or a CSV file.
    pub fn recognises(path: impl AsRef<Path>) -> Result<bool> {
        let path = path.as_ref();
        let head = head_of(&Bytes::open(path)?)?;
        let extension = path.extension().unwrap_or_default();
        let is_named =
            ["json", "jsonl", "ndjson"].iter().any(|name| extension.eq_ignore_ascii_case(name));
        let is_packed = head.starts_with(GZIP) || head.starts_with(PARQUET);
        Ok(is_named || is_packed || json_opening(&head).is_some())
    }

    /// The records of all these `files`, one after the other.
    pub fn open_all(files: &super::FileSet) -> Result<Self> {
        Self::open(files.name())
    }

    /// Checks every record, and keeps 32 bytes for each.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = Arc::new(Bytes::open(path)?);
        if head_of(&bytes)?.starts_with(GZIP) {
            bytes = Arc::new(gunzip(&bytes)?);
        }
        let head = head_of(&bytes)?;
        if head.starts_with(PARQUET) {
            #[cfg(feature = "parquet")]
            return Self::index(Arc::new(parquet::to_json_lines(&bytes)?), "row");
            #[cfg(not(feature = "parquet"))]
            return Err(Error::Config(format!(
                "{path:?} is a Parquet file; build candle-lightning with its `parquet` feature"
            )));
        }
        if let Some(format) = files::name_format(&head) {
            return Err(Error::Data(format!("{path:?} is {format}, and not JSON Lines")));
        }
        let whole_text = || files::decode(path, &bytes.read(0, bytes.len as usize)?);
        if json_opening(&head) == Some('[') {
            return Self::index(Arc::new(array::to_json_lines(path, &whole_text()?)?), "item");
        }
        let is_utf16 = Encoding::for_bom(&head).is_some_and(|(encoding, _)| encoding != UTF_8);
        if is_utf16 {
            bytes = Arc::new(Bytes::in_memory(path, whole_text()?.into_bytes()));
        } else if head.contains(&0) {
            // It is binary, or UTF-16 without a mark, and its head is enough to say on which line.
            files::decode(path, &head)?;
        }
        Self::index(bytes, "line")
    }

    /// `unit` is what a line of `lines` is in the user's file.
    fn index(lines: Arc<Bytes>, unit: &'static str) -> Result<Self> {
        let origin = Arc::new(Origin { path: lines.path.clone(), unit, columns: IndexMap::new() });
        let mut columns = IndexMap::new();
        let mut reader = lines.reader(0);
        let mut places = Vec::new();
        let mut hash = Xxh3::new();
        let mut offset = 0;
        let mut line = 0;
        let mut text = Vec::new();
        while offset < lines.len {
            text.clear();
            let read = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut text);
            if read.map_err(Error::io("read", &origin.path))? as u64 == MAX_LINE_BYTES {
                return Err(origin.error(line + 1, "it is longer than 64 MiB"));
            }
            // A carriage return cannot be inside a JSON string, so by itself it ends a line too.
            for part in text.split_inclusive(|&byte| byte == b'\r') {
                let is_rest_of_line_end = part == b"\n" && text.len() > 1;
                line += u64::from(!is_rest_of_line_end);
                let json = without_marks(part).trim_ascii();
                if !json.is_empty() {
                    Record::parse(&origin, line, json)?.note_columns(&mut columns);
                    hash.update(json);
                    places.push(Place { offset, len: part.len(), line, hash: xxh3_64(json) });
                }
                offset += part.len() as u64;
            }
        }
        if places.is_empty() {
            return Err(Error::Data(format!("{:?} has no records", origin.path)));
        }
        let origin = Arc::new(Origin { path: lines.path.clone(), unit, columns });
        Ok(Self { origin, lines, places, fingerprint: hash.digest() })
    }

    /// The names of the fields that any record has, in the order in which they first occur.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.origin.columns.keys().map(String::as_str)
    }

    /// Every record, in order.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record>> {
        (0..self.len()).map(|index| self.record(index))
    }

    /// The record at `index`.
    pub fn record(&self, index: usize) -> Result<Record> {
        check_index(index, self.len())?;
        let Place { offset, len, line, .. } = self.places[index];
        Record::parse(&self.origin, line, without_marks(&self.lines.read(offset, len)?))
    }
}

impl Dataset for Records {
    type Item = Record;

    fn len(&self) -> usize {
        self.places.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Record> {
        self.record(index)
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        Ok(Some(self.places.iter().map(|place| place.hash).collect()))
    }
}
