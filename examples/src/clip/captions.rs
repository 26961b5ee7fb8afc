//! A user's table of pictures and captions.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use candle_lightning::data::{CsvDataset, FileSet, Image, ImageFolder, Row, Seen};
use candle_lightning::prelude::*;

use super::tokens::Tokens;

const IMAGE: &str = "image|path|image_path|file|filename|file_name|filepath|image_name";
const CAPTION: &str = "caption|text|title|description|comment";

pub(super) struct Captions {
    /// Each with the path of its picture.
    rows: Vec<(Row, PathBuf)>,
    hash: u64,
}

/// The rows of a table, with their captions encoded.
pub(super) struct Captioned {
    samples: Vec<Sample>,
    hash: u64,
}

struct Sample {
    row: Row,
    image: PathBuf,
    image_hash: u64,
    ids: Vec<u32>,
}

impl Captions {
    /// The paths in a table are relative to `dir`, or else to the table.
    pub fn open(tables: &FileSet, dir: Option<&Path>) -> Result<Self> {
        let mut rows = Vec::new();
        let mut hashes = Vec::new();
        for table in tables.paths()? {
            let dataset = CsvDataset::open(&table, &[IMAGE, CAPTION])?;
            let dir = dir.or(table.parent()).unwrap_or(Path::new(""));
            for row in dataset.rows() {
                let row = row?;
                let image = dir.join(row.text("image")?);
                rows.push((row, image));
            }
            hashes.push(dataset.fingerprint());
        }
        Ok(Self { rows, hash: if let [only] = hashes[..] { only } else { Seen::hash_of(&hashes) } })
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.rows.iter().map(|(row, _)| row.text("caption").map(String::from)).collect()
    }

    /// Checks now what can be checked without decoding the pictures.
    pub fn dataset(&self, tokens: &Tokens) -> Result<Captioned> {
        let mut samples = Vec::new();
        let mut hashes = HashMap::new();
        for (row, image) in self.rows.iter().cloned() {
            if !image.is_file() {
                return Err(row.error(format!("there is no image {image:?}")));
            }
            let ids = tokens.encode(row.text("caption")?).map_err(|problem| row.error(problem))?;
            if !hashes.contains_key(&image) {
                let hash = ImageFolder::hash_of_file(&image).map_err(|error| row.error(error))?;
                hashes.insert(image.clone(), hash);
            }
            samples.push(Sample { row, image_hash: hashes[&image], image, ids });
        }
        Ok(Captioned { samples, hash: self.hash })
    }
}

impl Captioned {
    /// A hash of each row's picture.
    pub fn pictures(&self) -> Vec<u64> {
        self.samples.iter().map(|sample| sample.image_hash).collect()
    }

    /// These `rows`, with each picture's first before any second. A picture that is twice in one batch would be
    /// its own rival.
    pub fn spread_out(&self, mut rows: Vec<usize>) -> Vec<usize> {
        let mut counts = HashMap::<u64, usize>::new();
        let mut earlier_rows = vec![0; self.samples.len()];
        for &row in &rows {
            let count = counts.entry(self.samples[row].image_hash).or_default();
            earlier_rows[row] = *count;
            *count += 1;
        }
        rows.sort_by_key(|&row| earlier_rows[row]);
        rows
    }
}

impl Dataset for Captioned {
    type Item = (Image, Vec<u32>);

    fn len(&self) -> usize {
        self.samples.len()
    }

    fn get(&self, index: usize, _: &mut nn::Rng) -> Result<Self::Item> {
        let Sample { row, image, ids, .. } = &self.samples[index];
        Ok((Image::open(image).map_err(|error| row.error(error))?, ids.clone()))
    }

    /// It is not the fingerprint, which stored checkpoints have as 0.
    fn content_hashes(&self) -> Vec<u64> {
        vec![self.hash]
    }
}
