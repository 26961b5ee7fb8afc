use std::sync::Arc;

use super::dialect::Dialect;
use super::marks::{Marks, Notation};
use super::records::Position;
use crate::Result;
use crate::data::readers::precision;

/// One row of a [`CsvDataset`](super::CsvDataset). Its errors name the file, line and column.
#[derive(Clone, Debug)]
pub struct Row {
    pub(super) dialect: Arc<Dialect>,
    pub(in crate::data::readers) start: Position,
    pub(in crate::data::readers) cells: Vec<String>,
    pub(super) marks: Marks,
}

impl Row {
    /// The line of the file on which the row starts, from 1.
    pub fn line(&self) -> u64 {
        self.start.line
    }

    /// An error that names this row's file and line.
    pub fn error(&self, problem: impl std::fmt::Display) -> crate::Error {
        self.dialect.error(self.line(), problem)
    }

    /// The cell in `column`, without the white space around it.
    pub fn text(&self, column: &str) -> Result<&str> {
        Ok(self.cells[self.position(column)?].trim())
    }

    fn position(&self, column: &str) -> Result<usize> {
        let position = self.dialect.position(column);
        position.ok_or_else(|| self.error(format!("there is no column {column:?}")))
    }

    /// [`Self::number`], or `None` for a cell that is empty or says `NA`, `N/A`, `NaN`, `null`, `?` or the like.
    pub fn optional_number(&self, column: &str) -> Result<Option<f64>> {
        self.parse(column, Notation::optional_number)
    }

    /// The numbers in these `columns`, as a sample's features. A column that f32 would spoil, such as
    /// Unix times, is refused.
    pub fn features(&self, columns: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        let feature = |column| self.to_f32(column, self.number(column)?);
        columns.iter().map(AsRef::as_ref).map(feature).collect()
    }

    /// [`Self::features`] with `fill` for the cells that are [missing](Self::optional_number).
    pub fn features_or(&self, columns: &[impl AsRef<str>], fill: f32) -> Result<Vec<f32>> {
        let feature = |column| {
            self.optional_number(column)?.map_or(Ok(fill), |number| self.to_f32(column, number))
        };
        columns.iter().map(AsRef::as_ref).map(feature).collect()
    }

    fn to_f32(&self, column: &str, number: f64) -> Result<f32> {
        precision::to_f32(number, || self.dialect.spoiled(self.position(column).ok()?))
            .map_err(|spoiled| self.error(precision::in_column(column, spoiled)))
    }

    /// The cell in `column` as a finite number. `True` and `False`, in any case, are 1 and 0.
    ///
    /// A decimal comma is understood. What could as well be a thousands separator is refused:
    /// `1.234` in a file with semicolons or decimal commas, and `1,234` in one without semicolons.
    pub fn number(&self, column: &str) -> Result<f64> {
        self.parse(column, Notation::number)
    }

    fn parse<T>(
        &self,
        column: &str,
        read: fn(Notation, &str) -> Result<T, &'static str>,
    ) -> Result<T> {
        let text = self.text(column)?;
        read(Notation { delimiter: self.dialect.delimiter, marks: self.marks }, text)
            .map_err(|why| self.error(format!("{text:.60?} in column {column:?} {why}")))
    }
}
