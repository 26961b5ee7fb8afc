use std::sync::Arc;

use super::dialect::{Dialect, column_key};
use super::records::Position;
use crate::Result;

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

    /// The cell in `column` as a finite number.
    ///
    /// A decimal comma is understood. What could as well be a thousands separator is refused:
    /// `1.234` in a file with semicolons or decimal commas, and `1,234` in one without semicolons.
    pub fn number(&self, column: &str) -> Result<f64> {
        let text = self.text(column)?;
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
