//! A file's samples, tokenized once and kept on disk.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex, PoisonError};

use candle_lightning::data::Seen;
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use serde_json::Value;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{Sample, TokenBatch};

/// The bit of a stored id that says that it counts.
const COUNTS: u32 = 1 << 31;
const ID_BYTES: usize = size_of::<u32>();

/// Rows of samples for a decoder. The tokens are in a temporary file, so they may exceed memory.
#[derive(Clone, Debug)]
pub struct Corpus {
    file: Arc<Mutex<File>>,
    /// Those of each row follow each other.
    places: Arc<[Place]>,
    /// Where each row starts among them, and where the last ends.
    starts: Arc<[usize]>,
    /// For each row, what its batches carry along; or none at all.
    records: Arc<[Value]>,
}

/// Where a sample is in the file.
#[derive(Clone, Copy, Debug)]
struct Place {
    offset: u64,
    tokens: u32,
    /// The predictions that count.
    counted: u32,
    hash: u64,
}

/// A corpus that is being made, with a row for each sample.
pub(super) struct CorpusWriter {
    file: BufWriter<File>,
    places: Vec<Place>,
}

fn spill_error(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::Data(format!(
        "cannot keep the tokens in {folder:?}: {error}; set TMPDIR to another folder"
    ))
}

fn decode(bytes: &[u8]) -> Sample {
    let stored = bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id));
    let (ids, counts) = stored.map(|id| (id & !COUNTS, id & COUNTS != 0)).unzip();
    Sample { ids, counts }
}

impl CorpusWriter {
    pub fn new() -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile().map_err(spill_error)?);
        Ok(Self { file, places: Vec::new() })
    }

    pub fn push(&mut self, sample: &Sample) -> Result<()> {
        let Sample { ids, counts } = sample;
        let is_sound = ids.len() == counts.len() && ids.iter().all(|&id| id < COUNTS);
        let Some(tokens) = u32::try_from(ids.len()).ok().filter(|&len| len >= 2 && is_sound) else {
            let needs = "two ids or more, below 2^31, and one of `counts` for each";
            return Err(Error::Data(format!("sample {} needs {needs}", self.places.len())));
        };
        let stored = |(&id, &counts): (&u32, &bool)| if counts { id | COUNTS } else { id };
        let bytes = Vec::from_iter(ids.iter().zip(counts).map(stored).flat_map(u32::to_le_bytes));
        self.file.write_all(&bytes).map_err(spill_error)?;
        let offset = self.places.last().map_or(0, |last| last.offset + last.bytes() as u64);
        let counted = sample.counted() as u32;
        self.places.push(Place { offset, tokens, counted, hash: xxh3_64(&bytes) });
        Ok(())
    }

    pub fn finish(self) -> Result<Corpus> {
        let file = self.file.into_inner().map_err(|error| spill_error(error.into_error()))?;
        let starts = (0..=self.places.len()).collect();
        Ok(Corpus {
            file: Arc::new(Mutex::new(file)),
            places: self.places.into(),
            starts,
            records: Arc::default(),
        })
    }
}

impl Place {
    fn bytes(&self) -> usize {
        self.tokens as usize * ID_BYTES
    }
}

impl Corpus {
    /// With a row for each of the `samples`.
    pub fn new(samples: impl IntoIterator<Item = Result<Sample>>) -> Result<Self> {
        let mut writer = CorpusWriter::new()?;
        samples.into_iter().try_for_each(|sample| writer.push(&sample?))?;
        writer.finish()
    }

    fn with_rows<'a>(&self, rows: impl IntoIterator<Item = &'a [Place]>) -> Self {
        let (mut places, mut starts) = (Vec::new(), vec![0]);
        for row in rows {
            places.extend_from_slice(row);
            starts.push(places.len());
        }
        Self {
            file: self.file.clone(),
            places: places.into(),
            starts: starts.into(),
            records: Arc::default(),
        }
    }

    fn places_of(&self, row: usize) -> &[Place] {
        &self.places[self.starts[row]..self.starts[row + 1]]
    }

    fn rows(&self) -> impl Iterator<Item = &[Place]> {
        (0..self.len()).map(|row| self.places_of(row))
    }

    /// The rows at these `indices`, such as those of a [`split`](Dataset::split).
    ///
    /// # Panics
    /// If there is no such row.
    pub fn select(&self, indices: &[usize]) -> Self {
        let records = indices.iter().filter_map(|&index| self.record(index).cloned()).collect();
        Self { records, ..self.with_rows(indices.iter().map(|&index| self.places_of(index))) }
    }

    /// The same samples, with each `count` of them in a row.
    pub(super) fn in_rows_of(&self, count: usize) -> Self {
        self.with_rows(self.places.chunks(count))
    }

    /// With a row for each prompt, whose batches [have](TokenBatch::records) the JSON object that comes with it. That is
    /// kept in memory.
    pub fn of_prompts(prompts: impl IntoIterator<Item = (Vec<u32>, Value)>) -> Result<Self> {
        let (samples, records): (Vec<_>, Vec<_>) =
            prompts.into_iter().map(|(ids, record)| (Ok(Sample::of_prompt(ids)), record)).unzip();
        Ok(Self { records: records.into(), ..Self::new(samples)? })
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
        for &place in self.places.iter() {
            let tokens = place.tokens as usize;
            let tightest = gaps.range(Gap { room: tokens, row: 0 }..).next().copied();
            let gap = tightest.unwrap_or(Gap { room: max_length, row: rows.len() });
            rows.resize(rows.len().max(gap.row + 1), Vec::new());
            rows[gap.row].push(place);
            gaps.remove(&gap);
            gaps.insert(Gap { room: gap.room.saturating_sub(tokens), ..gap });
        }
        self.with_rows(rows.iter().map(Vec::as_slice))
    }

    /// The number of tokens in each row.
    pub fn lengths(&self) -> Vec<usize> {
        self.rows().map(|row| row.iter().map(|place| place.tokens as usize).sum()).collect()
    }

    /// The number of predictions that count, in all rows.
    pub fn counted(&self) -> usize {
        self.places.iter().map(|place| place.counted as usize).sum()
    }

    /// The samples of a row.
    pub fn row(&self, index: usize) -> Result<Vec<Sample>> {
        if index >= self.len() {
            return Err(Error::Data(format!("there is no row {index} among {}", self.len())));
        }
        let sample = |place| self.bytes_at(place).map(|bytes| decode(&bytes)).map_err(spill_error);
        self.places_of(index).iter().map(sample).collect()
    }

    /// What comes with a row, if that is a [prompt](Self::of_prompts).
    pub fn record(&self, index: usize) -> Option<&Value> {
        self.records.get(index)
    }

    fn bytes_at(&self, place: &Place) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; place.bytes()];
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(place.offset))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Writes each sample's length, and its tokens.
    pub(super) fn write_to(&self, writer: &mut impl Write) -> io::Result<()> {
        self.places.iter().try_for_each(|place| {
            writer.write_all(&place.tokens.to_le_bytes())?;
            writer.write_all(&self.bytes_at(place)?)
        })
    }

    /// That many `samples` of what [`Self::write_to`] wrote.
    pub(super) fn read_from(reader: &mut impl Read, samples: usize) -> Result<Self> {
        let mut next = || {
            let (mut tokens, mut bytes) = ([0; ID_BYTES], Vec::new());
            reader.read_exact(&mut tokens)?;
            let len = u64::from(u32::from_le_bytes(tokens)) * ID_BYTES as u64;
            reader.by_ref().take(len).read_to_end(&mut bytes).map(|_| decode(&bytes))
        };
        Self::new((0..samples).map(|_| next().map_err(Error::other)))
    }

    /// Batches of `batch_size` rows.
    pub fn loader(&self, batch_size: usize) -> DataLoader<TokenBatch> {
        let collate = |rows: Vec<(_, Option<Value>)>| {
            let (rows, records): (_, Vec<_>) = rows.into_iter().unzip();
            Ok(TokenBatch {
                records: records.into_iter().flatten().collect(),
                ..TokenBatch::new(rows)?
            })
        };
        DataLoader::with_collate(WithRecords(self.clone()), batch_size, collate)
    }
}

struct WithRecords(Corpus);

impl Dataset for WithRecords {
    type Item = (Vec<Sample>, Option<Value>);

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Item> {
        Ok((self.0.row(index)?, self.0.record(index).cloned()))
    }

    fn fingerprint(&self) -> u64 {
        self.0.fingerprint()
    }
}

impl Dataset for Corpus {
    type Item = Vec<Sample>;

    fn len(&self) -> usize {
        self.starts.len() - 1
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Vec<Sample>> {
        self.row(index)
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let hash =
            |row: &[Place]| Seen::hash_of(&Vec::from_iter(row.iter().map(|place| place.hash)));
        Ok(Some(self.rows().map(hash).collect()))
    }

    fn fingerprint(&self) -> u64 {
        let mut hash = Xxh3::new();
        for row in self.rows() {
            hash.update(&(row.len() as u64).to_le_bytes());
            row.iter().for_each(|place| hash.update(&place.hash.to_le_bytes()));
        }
        self.records.iter().for_each(|record| hash.update(record.to_string().as_bytes()));
        hash.digest()
    }
}
