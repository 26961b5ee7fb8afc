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
}

impl Captions {
    /// The paths in it are relative to `dir`, or else to the table.
    pub fn open(table: &Path, dir: Option<&Path>) -> Result<Self> {
        let rows = CsvDataset::open(table, &[IMAGE, CAPTION])?.rows().collect::<Result<_>>()?;
        Ok(Self { rows, dir: dir.or(table.parent()).unwrap_or(Path::new("")).to_owned() })
    }

    pub fn texts(&self) -> Result<Vec<String>> {
        self.rows.iter().map(|row| row.text("caption").map(String::from)).collect()
    }

    /// Checks now what can be checked without decoding the pictures.
    pub fn dataset(
        &self,
        tokens: &Tokens,
    ) -> Result<impl Dataset<Item = (Image, Vec<u32>)> + use<>> {
        let check = |row: &Row| {
            let path = self.dir.join(row.text("image")?);
            if !path.is_file() {
                return Err(row.error(format!("there is no image {path:?}")));
            }
            Ok((
                row.clone(),
                path,
                tokens.encode(row.text("caption")?).map_err(|problem| row.error(problem))?,
            ))
        };
        let samples: InMemory<_> = self.rows.iter().map(check).collect::<Result<_>>()?;
        Ok(samples.map(|(row, path, ids)| {
            Ok((Image::open(path).map_err(|error| row.error(error))?, ids))
        }))
    }
}
