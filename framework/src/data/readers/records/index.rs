//! Gathering the records of one file after another.

use std::io::{BufWriter, Write};
use std::path::Path;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::json::Fields;
use super::source::Source;
use super::store::{Place, Store};
use crate::console::Progress;
use crate::data::readers::bytes::Bytes;
use crate::data::readers::scratch::Scratch;
use crate::{Error, Result};

pub(super) const MAX_RECORD_BYTES: usize = 64 << 20;

pub(super) struct Index {
    pub store: Store,
    pub meter: Meter,
    converted: Option<BufWriter<Scratch>>,
    converted_len: u64,
    hash: Xxh3,
}

/// Progress through all files, in their bytes. Each pass over a file counts in units of its own.
pub(super) struct Meter {
    progress: Progress,
    /// What the current pass counts for.
    bytes: u64,
    counted: u64,
}

impl Meter {
    pub fn start_pass(&mut self, bytes: u64) {
        self.reach(1, 1);
        (self.bytes, self.counted) = (bytes, 0);
    }

    pub fn reach(&mut self, done: u64, total: u64) {
        let bytes = (self.bytes as f64 * done as f64 / total.max(done).max(1) as f64) as u64;
        self.progress.advance(bytes.saturating_sub(self.counted));
        self.counted = self.counted.max(bytes);
    }
}

impl Index {
    /// For files of so many `bytes` in all.
    pub fn new(name: &Path, bytes: u64) -> Self {
        let progress = Progress::new(format_args!("Reading {name:?}"), bytes);
        Self {
            store: Store { name: name.into(), ..Store::default() },
            meter: Meter { progress, bytes: 0, counted: 0 },
            converted: None,
            converted_len: 0,
            hash: Xxh3::new(),
        }
    }

    /// Starts on the next file.
    pub fn begin(&mut self, path: &Path, unit: &'static str) -> &mut Source {
        let first = self.store.places.len();
        self.store.sources.push(Source { path: path.into(), unit, first, ..Source::default() });
        self.source()
    }

    /// The file that is being read.
    pub fn source(&mut self) -> &mut Source {
        self.store.sources.last_mut().expect("a file has been begun")
    }

    /// Says which columns all records of this file have.
    pub fn declare(&mut self, columns: Vec<String>) {
        self.store.columns.extend(columns.iter().cloned());
        self.source().columns = columns.into_iter().collect();
    }

    /// Adds a record whose `json` lies at `offset` in its source's lines.
    pub fn push_in_place(&mut self, line: u64, offset: u64, json: &[u8]) {
        self.hash.update(json);
        self.store.places.push(Place { offset, len: json.len(), line, hash: xxh3_64(json) });
    }

    /// Adds a record whose `json` has yet to be stored.
    pub fn push_json(&mut self, line: u64, json: &[u8]) -> Result<()> {
        let mut write = || match &mut self.converted {
            Some(file) => file.write_all(json),
            none => none.insert(BufWriter::new(Scratch::new()?)).write_all(json),
        };
        write().map_err(Error::io("unpack", &self.store.name))?;
        self.push_in_place(line, self.converted_len, json);
        self.converted_len += json.len() as u64;
        Ok(())
    }

    /// Returns the length of their JSON.
    pub fn push_fields(&mut self, line: u64, fields: Fields) -> Result<usize> {
        let json = serde_json::to_vec(&fields).map_err(Error::other)?;
        self.store.columns.extend(fields.into_iter().map(|(name, _)| name));
        self.push_json(line, &json).map(|()| json.len())
    }

    /// All records, and a hash of them.
    pub fn finish(self) -> Result<(Store, u64)> {
        let Self { mut store, converted, hash, .. } = self;
        let name = &store.name;
        if store.places.is_empty() {
            return Err(Error::Data(format!("{name:?} has no records")));
        }
        if let Some(writer) = converted {
            let scratch = writer.into_inner().map_err(|error| error.into_error());
            let file = scratch.map_err(Error::io("unpack", name))?.into_file();
            store.converted = Some(Bytes::in_file(name, file)?);
        }
        Ok((store, hash.digest()))
    }
}
