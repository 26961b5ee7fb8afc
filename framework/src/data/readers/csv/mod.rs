//! Tables as people save them.

mod dialect;
mod row;

use std::path::Path;
use std::sync::Arc;

use dialect::Dialect;
pub use row::Row;
use xxhash_rust::xxh3::Xxh3;

use super::bytes::Bytes;
use crate::data::dataset::check_index;
use crate::data::{Dataset, Stream};
use crate::nn::Rng;
use crate::{Error, Result};

/// The rows of a UTF-8 CSV or TSV file, read from disk as they are loaded.
///
/// The header is the first row that has all the columns asked for, in any case and order. That
/// also finds the delimiter (comma, semicolon, tab or bar) and passes over title rows. Byte order
/// marks, Windows line ends and blank rows make no difference. A column asked for as `"text|caption"`
/// may have either name in the file, and goes by the first.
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
    bytes: Bytes,
    /// Where each row starts, and on which line.
    rows: Vec<(u64, u64)>,
    fingerprint: u64,
}

impl CsvDataset {
    /// Checks every row of the file, and keeps 16 bytes for each.
    pub fn open(path: impl AsRef<Path>, columns: &[&str]) -> Result<Self> {
        let (bytes, dialect) =
            (Bytes::open(path.as_ref())?, Dialect::detect(path.as_ref(), columns)?);
        let (mut rows, mut hash) = (Vec::new(), Xxh3::new());
        for row in dialect.rows()? {
            let (start, row) = row?;
            rows.push((start, row.line()));
            row.cells.iter().for_each(|cell| hash.update(cell.as_bytes()));
        }
        if rows.is_empty() {
            return Err(Error::Data(format!("{:?} has a header but no rows", bytes.path)));
        }
        Ok(Self { dialect, bytes, rows, fingerprint: hash.digest() })
    }

    /// [`Dataset::map`], with the file and the line added to any error.
    pub fn map<T, F: Fn(Row) -> Result<T> + Send + Sync + 'static>(
        self,
        f: F,
    ) -> impl Dataset<Item = T> {
        Dataset::map(self, move |row: Row| {
            let (dialect, line) = (row.dialect.clone(), row.line);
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
        let (start, line) = self.rows[index];
        let end = self.rows.get(index + 1).map_or(self.bytes.len, |next| next.0);
        self.dialect.parse(&self.bytes.read(start, (end - start) as usize)?, line)
    }

    /// Reads the file from top to bottom in each epoch instead, and keeps nothing.
    pub fn stream(path: impl AsRef<Path>, columns: &[&str]) -> Result<Stream<Row>> {
        let dialect = Dialect::detect(path.as_ref(), columns)?;
        Ok(Stream::new(move || Ok(dialect.rows()?.map(|row| row.map(|(_, row)| row)))))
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
}
