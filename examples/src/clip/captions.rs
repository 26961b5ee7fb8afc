//! A user's table of pictures and captions.

use std::path::{Path, PathBuf};

use candle_lightning::data::{CsvDataset, Image, Row};
use candle_lightning::prelude::*;

use super::tokens::Tokens;

const IMAGE: &str = "image|path|image_path|file|filename|file_name|filepath|image_name";
const CAPTION: &str = "caption|text|title|description|comment";

pub(super) struct Captions {
    rows: Vec<Row>,
    dir: PathBuf,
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
    ids: Vec<u32>,
}

impl Captions {
    /// The paths in it are relative to `dir`, or else to the table.
    pub fn open(table: &Path, dir: Option<&Path>) -> Result<Self> {
        let dataset = CsvDataset::open(table, &[IMAGE, CAPTION])?;
        Ok(Self {
            rows: dataset.rows().collect::<Result<_>>()?,
            dir: dir.or(table.parent()).unwrap_or(Path::new("")).to_owned(),
            hash: dataset.fingerprint(),
        })
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.rows.iter().map(|row| row.text("caption").map(String::from)).collect()
    }

    /// Checks now what can be checked without decoding the pictures.
    pub fn dataset(&self, tokens: &Tokens) -> Result<Captioned> {
        let mut samples = Vec::new();
        for row in &self.rows {
            let image = self.dir.join(row.text("image")?);
            if !image.is_file() {
                return Err(row.error(format!("there is no image {image:?}")));
            }
            let ids = tokens.encode(row.text("caption")?).map_err(|problem| row.error(problem))?;
            samples.push(Sample { row: row.clone(), image, ids });
        }
        Ok(Captioned { samples, hash: self.hash })
    }
}

impl Dataset for Captioned {
    type Item = (Image, Vec<u32>);

    fn len(&self) -> usize {
        self.samples.len()
    }

    fn get(&self, index: usize, _: &mut nn::Rng) -> Result<Self::Item> {
        let Sample { row, image, ids } = &self.samples[index];
        Ok((Image::open(image).map_err(|error| row.error(error))?, ids.clone()))
    }

    /// It is not the fingerprint, which checkpoints of the first release have as 0.
    fn content_hashes(&self) -> Vec<u64> {
        vec![self.hash]
    }
}
