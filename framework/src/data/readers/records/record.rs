use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::data::readers::precision::{self, SAMPLE_LEN, Spoiled};
use crate::json::abridged;
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Origin {
    pub path: PathBuf,
    /// What its records are counted in: lines, rows or items.
    pub unit: &'static str,
    /// The fields that any record has.
    pub columns: IndexMap<String, Column>,
}

#[derive(Debug, Default)]
pub(super) struct Column {
    /// Of the first list in it. A missing list becomes that many features.
    list_len: Option<usize>,
    /// The first of its large numbers.
    large: Vec<f64>,
    spoiled: OnceLock<Option<Spoiled>>,
}

impl Column {
    fn note(&mut self, value: &Value) {
        self.list_len = self.list_len.or(value.as_array().map(Vec::len));
        let cells = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let large =
            cells.iter().filter_map(as_number).filter(|&number| precision::is_large(number));
        self.large.extend(large.take(SAMPLE_LEN - self.large.len()));
    }

    fn spoiled(&self) -> Option<Spoiled> {
        *self.spoiled.get_or_init(|| Spoiled::among(self.large.iter().copied()))
    }
}

fn as_number(cell: &Value) -> Option<f64> {
    match cell {
        Value::Bool(flag) => Some(f64::from(*flag)),
        Value::String(text) => text.parse().ok().filter(|number: &f64| number.is_finite()),
        other => other.as_f64(),
    }
}

impl Origin {
    pub fn error(&self, line: u64, problem: impl Display) -> Error {
        Error::Data(format!("{}: {problem}", self.place(line)))
    }

    fn place(&self, line: u64) -> String {
        format!("{:?}, {} {line}", self.path, self.unit)
    }
}

/// One of the [`Records`](super::Records) of a file. Its errors name the file and the line.
#[derive(Clone, Debug)]
pub struct Record {
    origin: Arc<Origin>,
    line: u64,
    fields: Map<String, Value>,
}

impl Record {
    pub(super) fn parse(origin: &Arc<Origin>, line: u64, json: &[u8]) -> Result<Self> {
        let json = str::from_utf8(json)
            .map_err(|_| origin.error(line, "the file is not UTF-8 text; save it as UTF-8"))?;
        let fields = serde_json::from_str(json).map_err(|error| {
            let why = error.to_string().replace(" at line 1 column", " at column");
            origin.error(line, format!("it is not one whole JSON object: {why:.200}"))
        })?;
        Ok(Self { origin: origin.clone(), line, fields })
    }

    pub(super) fn note_columns(self, columns: &mut IndexMap<String, Column>) {
        for (name, value) in self.fields {
            columns.entry(name).or_default().note(&value);
        }
    }

    /// Its line in the file from 1, or its number in a Parquet file or an array.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// Its file and its line, as messages give them.
    pub fn place(&self) -> String {
        self.origin.place(self.line)
    }

    /// Whether it has a field called `name`, even if that is null.
    pub fn has_field(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    /// An error that names this record's file and line.
    pub fn error(&self, problem: impl Display) -> Error {
        self.origin.error(self.line, problem)
    }

    /// The field called `name`, unless it is absent or null. One asked for as `"text|caption"` may have
    /// either name.
    pub fn get(&self, name: &str) -> Option<&Value> {
        name.split('|').filter_map(|name| self.fields.get(name)).find(|value| !value.is_null())
    }

    /// The names of the fields that are not null.
    pub fn names(&self) -> Vec<&str> {
        self.fields.keys().map(String::as_str).filter(|name| self.get(name).is_some()).collect()
    }

    /// [`Self::get`] as any type that serde can read. Unless that is an `Option`, the field must be there.
    /// A name that no record has is always an error.
    pub fn field<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<T> {
        let Some(value) = self.get(name) else {
            // Only an `Option` can be read from null.
            return match T::deserialize(&Value::Null) {
                Ok(none) => self.column(name).map(|_| none),
                Err(_) => Err(self.error(format!("it has no {name:?}, only {:?}", self.names()))),
            };
        };
        T::deserialize(value).map_err(|error| {
            self.error(format!("its {name:?} does not fit: {:.200}", error.to_string()))
        })
    }

    /// The field called `name` as a number. A boolean is 0 or 1, and a decimal may be written as text.
    pub fn number(&self, name: &str) -> Result<f64> {
        self.optional_number(name)?.ok_or_else(|| self.missing(name))
    }

    /// [`Self::number`], or `None` if this record lacks it. Parquet's NaN counts as lacking. A name that no
    /// record has is an error.
    pub fn optional_number(&self, name: &str) -> Result<Option<f64>> {
        self.column(name)?;
        self.read_number(name, self.get(name).unwrap_or(&Value::Null))
    }

    /// The numbers in these `columns`, as a sample's features. A list gives all of its items. A column
    /// that f32 would spoil, such as Unix times, is refused.
    pub fn features(&self, columns: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        self.read_features(columns, None)
    }

    /// [`Self::features`] with `fill` for the numbers that are [missing](Self::optional_number).
    pub fn features_or(&self, columns: &[impl AsRef<str>], fill: f32) -> Result<Vec<f32>> {
        self.read_features(columns, Some(fill))
    }

    fn read_features(&self, columns: &[impl AsRef<str>], fill: Option<f32>) -> Result<Vec<f32>> {
        let mut features = Vec::new();
        for name in columns.iter().map(AsRef::as_ref) {
            let column = self.column(name)?;
            let to_f32 = |number| {
                precision::to_f32(number, || column.spoiled())
                    .map_err(|spoiled| self.error(precision::in_column(name, spoiled)))
            };
            let cells = match self.get(name) {
                Some(Value::Array(items)) => items.iter().collect(),
                Some(cell) => vec![cell],
                None => vec![&Value::Null; column.list_len.unwrap_or(1)],
            };
            for cell in cells {
                let number = self.read_number(name, cell)?.map(to_f32).transpose()?;
                features.push(number.or(fill).ok_or_else(|| self.missing(name))?);
            }
        }
        Ok(features)
    }

    /// Without this check a mistyped name would only look like missing values.
    fn column(&self, name: &str) -> Result<&Column> {
        let Origin { path, columns, .. } = &*self.origin;
        name.split('|').find_map(|name| columns.get(name)).ok_or_else(|| {
            let names = abridged(&columns.keys().collect::<Vec<_>>(), ", ");
            Error::Data(format!("no record of {path:?} has {name:?}; the fields are {names}"))
        })
    }

    fn read_number(&self, name: &str, cell: &Value) -> Result<Option<f64>> {
        if cell.is_null() {
            return Ok(None);
        }
        let refusal =
            || self.error(format!("{:.60} in {name:?} is not a number", cell.to_string()));
        as_number(cell).map(Some).ok_or_else(refusal)
    }

    fn missing(&self, name: &str) -> Error {
        self.error(format!("its {name:?} is missing; optional_number and features_or allow that"))
    }
}
