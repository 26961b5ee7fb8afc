//! Files of records with named fields: JSON Lines, and what is turned into that as it is opened.

mod array;
mod format;
mod index;
mod json;
mod lines;
mod packed;
mod padding;
#[cfg(feature = "parquet")]
mod parquet;
mod record;
mod source;
mod store;
mod table;

use std::path::Path;
use std::sync::Arc;

use format::Format;
use index::Index;
pub use record::Record;
use store::Store;

use super::file_set::FileSet;
use crate::Result;
use crate::data::Dataset;
use crate::data::dataset::check_index;
use crate::nn::Rng;

/// The records of a file or of a [set of files](FileSet), read from disk as they are loaded.
///
/// A file has a JSON object on each line or an array of them, is CSV or TSV with a header, or with the
/// `parquet` feature is Parquet; any may be gzipped. Its content says which, and only CSV and TSV need
/// their names. All but plain JSON Lines is unpacked into a temporary file. UTF-16 text is decoded in memory.
///
/// ```no_run
/// use candle_lightning::data::{Dataset, Records};
///
/// let houses = Records::open("houses/train-*.jsonl.gz")?
///     .map(|house| Ok((house.field::<Vec<f32>>("features")?, house.field::<f32>("price")?)));
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[derive(Debug)]
pub struct Records {
    store: Arc<Store>,
    fingerprint: u64,
}

impl Records {
    /// Whether a file, or any of a folder or a pattern, is meant for [`Self::open`] and is not plain text.
    pub fn recognises(path: impl AsRef<Path>) -> Result<bool> {
        for path in FileSet::from(path).paths()? {
            if Format::of_file(&path)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether [`Self::open`] takes the file at `path` for CSV or TSV that is not gzipped, and so for one that a
    /// [`CsvDataset`](crate::data::CsvDataset) reads too.
    pub fn is_csv(path: impl AsRef<Path>) -> Result<bool> {
        Ok(matches!(Format::of_file(path.as_ref())?, Some(Format::Table { .. })))
    }

    /// [`Self::open_all`] for a file, a folder or a pattern.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_all(&path.into())
    }

    /// The records of all these `files`, one after the other. It checks each, and keeps 32 bytes for it.
    pub fn open_all(files: &FileSet) -> Result<Self> {
        let paths = files.paths()?;
        let sizes = paths.iter().filter_map(|path| Some(path.metadata().ok()?.len()));
        let mut index = Index::new(files.name(), sizes.sum());
        paths.iter().try_for_each(|path| format::read(path, &mut index))?;
        let (store, fingerprint) = index.finish()?;
        Ok(Self { store: Arc::new(store), fingerprint })
    }

    /// The names of the fields that any record has, in the order in which they first occur.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.store.columns.iter().map(String::as_str)
    }

    /// Every record, in order.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record>> {
        (0..self.len()).map(|index| self.record(index))
    }

    /// The record at `index`.
    pub fn record(&self, index: usize) -> Result<Record> {
        check_index(index, self.len())?;
        Record::load(&self.store, index)
    }
}

impl Dataset for Records {
    type Item = Record;

    fn len(&self) -> usize {
        self.store.places.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Record> {
        self.record(index)
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        Ok(Some(self.store.places.iter().map(|place| place.hash).collect()))
    }
}
