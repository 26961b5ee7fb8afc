//! Tables as people save them.

mod dialect;
mod marks;
mod records;
mod row;
mod text;

use std::path::Path;
use std::sync::Arc;

use dialect::Entry;
pub(super) use dialect::{Dialect, column_key};
use marks::Marks;
pub(super) use marks::Notation;
use records::Position;
pub use row::Row;
pub(super) use text::Text;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::data::dataset::{check_index, hash_numbers};
use crate::data::{Dataset, Stream};
use crate::nn::Rng;
use crate::{Error, Result, console};

/// The rows of a CSV or TSV file, read from disk as they are loaded.
///
/// The header is the first row that has all the columns asked for, in any case and order. That
/// also finds the delimiter (comma, semicolon, tab or bar) and passes over title rows. Byte order
/// marks, Windows line ends, blank rows and repeats of the header make no difference. A column asked for as `"text|caption"`
/// may have either name in the file, and goes by the first.
///
/// The file is UTF-8, or UTF-16 with a byte order mark. UTF-16 is decoded into memory.
///
/// ```no_run
/// use candle_lightning::data::CsvDataset;
///
/// let houses = CsvDataset::open("houses.csv", &["area", "price"])?
///     .map(|row| Ok(([row.number("area")? as f32], row.number("price")? as f32)));
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[derive(Debug)]
pub struct CsvDataset {
    dialect: Arc<Dialect>,
    rows: Vec<Position>,
    row_hashes: Vec<u64>,
    marks: Marks,
    fingerprint: u64,
}

impl CsvDataset {
    /// Checks every row of the file, and keeps 24 bytes for each.
    pub fn open(path: impl AsRef<Path>, columns: &[&str]) -> Result<Self> {
        let text = Text::open(path.as_ref())?;
        let dialect = Dialect::detect(&text, columns)?;
        let mut rows = Vec::new();
        let mut row_hashes = Vec::new();
        let mut hash = Xxh3::new();
        let Notation { marks, .. } = dialect.for_each_row(|row| {
            rows.push(row.start);
            let mut row_hash = 0;
            for cell in &row.cells {
                hash.update(cell.as_bytes());
                row_hash = xxh3_64_with_seed(cell.trim().as_bytes(), row_hash);
            }
            row_hashes.push(row_hash);
            Ok(())
        })?;
        if rows.is_empty() {
            return Err(Error::Data(format!("{:?} has a header but no rows", text.path())));
        }
        Ok(Self { dialect, rows, row_hashes, marks, fingerprint: hash.digest() })
    }

    /// [`Dataset::map`], with the file and the line added to any error.
    pub fn map<T, F: Fn(Row) -> Result<T> + Send + Sync + 'static>(
        self,
        f: F,
    ) -> impl Dataset<Item = T> {
        Dataset::map(self, move |row: Row| {
            let dialect = row.dialect.clone();
            let line = row.line();
            f(row).map_err(|error| match error {
                // A row's own errors have both.
                Error::Data(_) => error,
                other => dialect.error(line, other),
            })
        })
    }

    /// Every row, in order.
    pub fn rows(&self) -> impl Iterator<Item = Result<Row>> {
        (0..self.len()).map(|index| self.row(index))
    }

    fn row(&self, index: usize) -> Result<Row> {
        check_index(index, self.len())?;
        let start = self.rows[index];
        let end = self.rows.get(index + 1).map(|next| next.offset);
        self.dialect.parse(&self.dialect.text.between(start.offset, end)?, start, self.marks)
    }

    /// Reads the file from top to bottom in each epoch instead, and keeps nothing.
    pub fn stream(path: impl AsRef<Path>, columns: &[&str]) -> Result<Stream<Row>> {
        let dialect = Dialect::detect(&Text::open(path.as_ref())?, columns)?;
        Ok(Stream::new(move || {
            let path = dialect.text.path().to_owned();
            let entries = dialect.entries(&Text::open(&path)?);
            Ok(entries.filter_map(move |entry| match entry {
                Ok(Entry::Row(row)) => Some(Ok(row)),
                Ok(Entry::RepeatedHeader { .. }) => {
                    console::warn_once(format!(
                        "passing over the rows in {path:?} that repeat its header"
                    ));
                    None
                }
                Err(error) => Some(Err(error)),
            }))
        }))
    }
}

impl Dataset for CsvDataset {
    type Item = Row;

    fn len(&self) -> usize {
        self.rows.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Row> {
        self.row(index)
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// Unlike the fingerprint, it knows where each cell ends.
    fn whole_hash(&self) -> Option<u64> {
        Some(hash_numbers(self.row_hashes.iter().copied()))
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        Ok(Some(self.row_hashes.clone()))
    }
}
