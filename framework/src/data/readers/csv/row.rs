use std::sync::Arc;

use super::dialect::{Dialect, column_key};
use super::records::Position;
use crate::Result;

/// What spreadsheets, pandas, R, databases and the UCI repository write for a missing value, in any case.
const MISSING: [&str; 10] = ["", "NA", "N/A", "#N/A", "<NA>", "NaN", "null", "None", "?", "\\N"];

/// One row of a [`CsvDataset`](super::CsvDataset). Its errors name the file, line and column.
#[derive(Clone, Debug)]
pub struct Row {
    pub(super) dialect: Arc<Dialect>,
    pub(super) start: Position,
    pub(super) cells: Vec<String>,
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
        let key = column_key(column.split('|').next().unwrap_or(column));
        match self.dialect.columns.iter().position(|name| *name == key) {
            Some(position) => Ok(self.cells[position].trim()),
            None => Err(self.error(format!("there is no column {column:?}"))),
        }
    }

    /// [`Self::number`], or `None` for a cell that is empty or says `NA`, `N/A`, `NaN`, `null`, `?` or the like.
    pub fn optional_number(&self, column: &str) -> Result<Option<f64>> {
        let text = self.text(column)?;
        let is_missing = MISSING.iter().any(|spelling| text.eq_ignore_ascii_case(spelling));
        if is_missing { Ok(None) } else { self.number(column).map(Some) }
    }

    /// The numbers in these `columns`, as a sample's features.
    pub fn features(&self, columns: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        columns.iter().map(|column| Ok(self.number(column.as_ref())? as f32)).collect()
    }

    /// [`Self::features`] with `fill` for the cells that are [missing](Self::optional_number).
    pub fn features_or(&self, columns: &[impl AsRef<str>], fill: f32) -> Result<Vec<f32>> {
        let filled = |number: Option<f64>| number.map_or(fill, |number| number as f32);
        columns.iter().map(|column| self.optional_number(column.as_ref()).map(filled)).collect()
    }

    /// The cell in `column` as a finite number. `True` and `False`, in any case, are 1 and 0.
    ///
    /// A decimal comma is understood. What could as well be a thousands separator is refused:
    /// `1.234` in a file with semicolons or decimal commas, and `1,234` in one without semicolons.
    pub fn number(&self, column: &str) -> Result<f64> {
        let text = self.text(column)?;
        if let Ok(flag) = text.to_ascii_lowercase().parse::<bool>() {
            return Ok(f64::from(flag));
        }
        let refuse = |why: &str| self.error(format!("{text:.60?} in column {column:?} {why}"));
        let could_be_grouped = |mark: char| {
            text.trim_start_matches(['-', '+']).split_once(mark).is_some_and(|(before, after)| {
                let is_digits =
                    before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_digit());
                is_digits
                    && (1..=3).contains(&before.len())
                    && !before.starts_with('0')
                    && after.len() == 3
            })
        };
        let by_point = self.dialect.groups_with_points() && could_be_grouped('.');
        let by_comma = self.dialect.delimiter != b';' && could_be_grouped(',');
        if by_point || by_comma {
            return Err(refuse(
                "could have decimals or a thousands separator; save plain numbers, with commas between cells",
            ));
        }
        let number = text.replace(',', ".").replace('\u{2212}', "-").parse::<f64>().ok();
        number
            .filter(|number| number.is_finite())
            .ok_or_else(|| refuse("is not a plain number, such as -1234.5"))
    }
}
