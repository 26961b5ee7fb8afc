//! The batches of an embedder.

use std::hash::{Hash, Hasher};

use candle_lightning::data::Batch;
use candle_lightning::prelude::*;

/// Rows of tokenized texts: an anchor, then a text that belongs to it, and then any that do not. They stay on the host.
#[derive(Clone, Debug)]
pub struct Texts {
    /// Column by column.
    texts: Vec<Vec<u32>>,
    rows: usize,
}

impl Texts {
    /// All `rows` have the same number of texts.
    pub fn new(mut rows: Vec<Vec<Vec<u32>>>) -> Result<Self> {
        let columns = rows.first().map_or(0, Vec::len);
        if columns == 0 || rows.iter().any(|row| row.len() != columns) {
            return Err(Error::Data(
                "all rows of a batch need the same number of texts, from 1".into(),
            ));
        }
        let mut texts = Vec::new();
        for column in 0..columns {
            texts.extend(rows.iter_mut().map(|row| std::mem::take(&mut row[column])));
        }
        Ok(Self { texts, rows: rows.len() })
    }

    /// The first text of each row, then the second of each, and so on.
    pub fn by_column(&self) -> &[Vec<u32>] {
        &self.texts
    }
}

impl Batch for Texts {
    fn size(&self) -> usize {
        self.rows
    }

    fn hash_plain_values(&self, mut hasher: &mut dyn Hasher) -> usize {
        self.texts.hash(&mut hasher);
        self.texts.iter().map(Vec::len).sum()
    }

    fn move_to(&mut self, _: &Device) -> Result<()> {
        Ok(())
    }
}
