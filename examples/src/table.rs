//! The rows of a table, whether it is CSV, JSON Lines or Parquet.

use std::fmt::Display;

use candle_lightning::data::{CsvDataset, FileSet, Record, Records, Row};
use candle_lightning::prelude::*;
use serde_json::Value;

/// What may stand between the labels in one cell.
const SEPARATORS: [char; 3] = [',', ';', '|'];

pub(crate) enum Entry {
    Row(Row),
    Record(Record),
}

/// The rows of `files` that must have these `columns`.
pub(crate) fn read(files: &FileSet, columns: &[&str]) -> Result<Vec<Entry>> {
    // Knowing the columns, this finds the header of a table under any title, and in a file of any name.
    if let [path] = &files.paths()?[..]
        && (Records::is_csv(path)? || !Records::recognises(path)?)
    {
        return CsvDataset::open(path, columns)?.rows().map(|row| row.map(Entry::Row)).collect();
    }
    Records::open_all(files)?.iter().map(|record| record.map(Entry::Record)).collect()
}

/// The classes that the files of these `rows` list for a `column`, in their own order; none unless all files do.
pub(crate) fn listed_classes(rows: &[Entry], column: &str) -> Vec<String> {
    let mut classes = Vec::new();
    let mut latest: &[String] = &[];
    for row in rows {
        let Entry::Record(record) = row else { return Vec::new() };
        let Some(listed) = record.classes(column) else { return Vec::new() };
        if !std::ptr::eq(listed, latest) && listed != latest {
            let new: Vec<_> =
                listed.iter().filter(|name| !classes.contains(*name)).cloned().collect();
            classes.extend(new);
        }
        latest = listed;
    }
    classes
}

fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

impl Entry {
    pub fn line(&self) -> u64 {
        match self {
            Self::Row(row) => row.line(),
            Self::Record(record) => record.line(),
        }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        match self {
            Self::Row(row) => row.error(problem),
            Self::Record(record) => record.error(problem),
        }
    }

    pub fn text(&self, column: &str) -> Result<String> {
        match self {
            Self::Row(row) => row.text(column).map(String::from),
            // A missing field would read as a null `Value`, and only as a `String` is it an error.
            Self::Record(record) if record.get(column).is_none_or(Value::is_object) => {
                record.field(column)
            }
            Self::Record(record) => as_text(&record.field(column)?).ok_or_else(|| {
                let remedy = "for several labels, set model.task=multi_label";
                record.error(format!("its {column:?} is not one text or number; {remedy}"))
            }),
        }
    }

    /// [`Self::text`] for a cell that must not be empty. `what` is its meaning.
    pub fn filled(&self, column: &str, what: &str) -> Result<String> {
        let text = Some(self.text(column)?).filter(|text| !text.is_empty());
        text.ok_or_else(|| self.error(format!("the {what} is empty")))
    }

    pub fn number(&self, column: &str) -> Result<f32> {
        let numbers = match self {
            Self::Row(row) => row.features(&[column])?,
            Self::Record(record) => record.features(&[column])?,
        };
        match numbers[..] {
            [number] => Ok(number),
            _ => Err(self.error(format!("its {column:?} is not one number"))),
        }
    }

    /// A list, or a cell such as `a, b`, `a|b` or `['a', 'b']`, as pandas writes one.
    pub fn list(&self, column: &str) -> Result<Vec<String>> {
        if let Self::Record(record) = self
            && let Some(Value::Array(items)) = record.get(column)
        {
            let texts: Option<_> = items.iter().map(as_text).collect();
            return texts.ok_or_else(|| record.error("a label is neither a text nor a number"));
        }
        let cell = self.text(column)?;
        let bracketed = cell.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let items = bracketed.unwrap_or(&cell).split(SEPARATORS);
        let items = items.map(|item| item.trim().trim_matches(['\'', '"']));
        let items: Vec<_> = items.filter(|item| !item.is_empty()).map(String::from).collect();
        // NumPy writes its arrays without commas.
        if bracketed.is_some() && items.iter().any(|item| item.contains("' '") || is_numbers(item))
        {
            return Err(self.error(format!("the labels {cell:.60?} need commas between them")));
        }
        Ok(items)
    }
}

fn is_numbers(text: &str) -> bool {
    text.contains(' ') && text.split_whitespace().all(|word| word.parse::<f64>().is_ok())
}
