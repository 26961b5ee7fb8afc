//! A file's samples, tokenized once and kept on disk.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use candle_lightning::data::Seen;
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{Formatter, Reading, Sample, TokenBatch};

/// The bit of a stored id that says that it counts.
const COUNTS: u32 = 1 << 31;
const ID_BYTES: usize = size_of::<u32>();

/// Rows of samples for a decoder. The tokens are in a temporary file, so they may exceed memory.
#[derive(Clone, Debug)]
pub struct Corpus {
    file: Arc<Mutex<File>>,
    rows: Arc<[Vec<Place>]>,
}

/// Where a sample is in the file.
#[derive(Clone, Copy, Debug)]
struct Place {
    offset: u64,
    tokens: usize,
    hash: u64,
}

fn spill_error(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::Data(format!(
        "cannot keep the tokens in {folder:?}: {error}; set TMPDIR to another folder"
    ))
}

impl Corpus {
    /// The samples of a file, as a [`Reading`] for training gives them by default.
    pub fn read(path: impl AsRef<Path>, formatter: &Formatter, max_length: usize) -> Result<Self> {
        Ok(Reading::new(max_length).read(path.as_ref(), formatter)?.0)
    }

    /// With a row for each of the `samples`.
    pub fn new(samples: impl IntoIterator<Item = Result<Sample>>) -> Result<Self> {
        let mut file = BufWriter::new(tempfile::tempfile().map_err(spill_error)?);
        let mut rows = Vec::new();
        let mut offset = 0;
        for sample in samples {
            let Sample { ids, counts } = sample?;
            if ids.len() < 2 || ids.len() != counts.len() || ids.iter().any(|&id| id >= COUNTS) {
                let needs = "two ids or more, below 2^31, and one of `counts` for each";
                return Err(Error::Data(format!("sample {} needs {needs}", rows.len())));
            }
            let stored = |(&id, counts): (&u32, bool)| if counts { id | COUNTS } else { id };
            let bytes: Vec<_> =
                ids.iter().zip(counts).map(stored).flat_map(u32::to_le_bytes).collect();
            file.write_all(&bytes).map_err(spill_error)?;
            rows.push(vec![Place { offset, tokens: ids.len(), hash: xxh3_64(&bytes) }]);
            offset += bytes.len() as u64;
        }
        let file = file.into_inner().map_err(|error| spill_error(error.into_error()))?;
        Ok(Self { file: Arc::new(Mutex::new(file)), rows: rows.into() })
    }

    /// The rows at these `indices`, such as those of a [`split`](Dataset::split).
    ///
    /// # Panics
    /// If there is no such row.
    pub fn select(&self, indices: &[usize]) -> Self {
        let rows = indices.iter().map(|&index| self.rows[index].clone());
        Self { file: self.file.clone(), rows: rows.collect() }
    }

    /// The same samples in fewer rows of at most `max_length` tokens. No sample is cut: each goes, in
    /// order, to the fullest row that has room for it.
    pub fn packed(&self, max_length: usize) -> Self {
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        struct Gap {
            room: usize,
            row: usize,
        }
        let mut rows: Vec<Vec<Place>> = Vec::new();
        let mut gaps = BTreeSet::new();
        for &place in self.rows.iter().flatten() {
            let tightest = gaps.range(Gap { room: place.tokens, row: 0 }..).next().copied();
            let gap = tightest.unwrap_or(Gap { room: max_length, row: rows.len() });
            rows.resize(rows.len().max(gap.row + 1), Vec::new());
            rows[gap.row].push(place);
            gaps.remove(&gap);
            gaps.insert(Gap { room: gap.room.saturating_sub(place.tokens), ..gap });
        }
        Self { file: self.file.clone(), rows: rows.into() }
    }

    /// The number of tokens in each row.
    pub fn lengths(&self) -> Vec<usize> {
        self.rows.iter().map(|row| row.iter().map(|place| place.tokens).sum()).collect()
    }

    /// The samples of a row.
    pub fn row(&self, index: usize) -> Result<Vec<Sample>> {
        let beyond = || Error::Data(format!("there is no row {index} among {}", self.rows.len()));
        let places = self.rows.get(index).ok_or_else(beyond)?;
        places.iter().map(|place| self.sample(place).map_err(spill_error)).collect()
    }

    fn sample(&self, place: &Place) -> io::Result<Sample> {
        let mut bytes = vec![0; place.tokens * ID_BYTES];
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(place.offset))?;
        file.read_exact(&mut bytes)?;
        let stored = bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id));
        let (ids, counts) = stored.map(|id| (id & !COUNTS, id & COUNTS != 0)).unzip();
        Ok(Sample { ids, counts })
    }

    /// Batches of `batch_size` rows.
    pub fn loader(&self, batch_size: usize) -> DataLoader<TokenBatch> {
        DataLoader::with_collate(self.clone(), batch_size, TokenBatch::new)
    }
}

impl Dataset for Corpus {
    type Item = Vec<Sample>;

    fn len(&self) -> usize {
        self.rows.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Vec<Sample>> {
        self.row(index)
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let hash =
            |row: &Vec<Place>| Seen::hash_of(&Vec::from_iter(row.iter().map(|place| place.hash)));
        Ok(Some(self.rows.iter().map(hash).collect()))
    }

    fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3::new();
        for row in self.rows.iter() {
            hash.update(&(row.len() as u64).to_le_bytes());
            row.iter().for_each(|place| hash.update(&place.hash.to_le_bytes()));
        }
        hash.digest()
    }
}
