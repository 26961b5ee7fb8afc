//! One file of records, and what its format says beyond their JSON.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use indexmap::IndexSet;
use serde_json::Value;

use crate::Error;
use crate::data::readers::bytes::Bytes;
use crate::data::readers::csv::{Notation, column_key};

/// The one field of the object that stands for bytes which are no text.
pub(super) const BASE64: &str = "base64";

#[derive(Debug, Default)]
pub(super) struct Source {
    pub path: PathBuf,
    /// What its records are counted in: lines, rows or items.
    pub unit: &'static str,
    /// The index of its first record among those of all files.
    pub first: usize,
    /// Its JSON Lines, unless they have been written to the temporary file.
    pub lines: Option<Arc<Bytes>>,
    /// Those of its schema or its header. Every record has them.
    pub columns: IndexSet<String>,
    pub codes: Vec<Code>,
    /// How a CSV file writes numbers.
    pub notation: Option<Notation>,
    /// Whether the null fields in its cells are [padding](super::padding).
    pub is_padded: OnceLock<bool>,
}

/// A place in the records where a whole number stands for something else.
#[derive(Debug)]
pub(super) struct Code {
    /// A column and the fields within it, through any lists.
    pub path: Vec<String>,
    pub meaning: Meaning,
}

#[derive(Debug)]
#[cfg_attr(not(feature = "parquet"), allow(dead_code))]
pub(super) enum Meaning {
    /// The names of a `ClassLabel`.
    Classes(Vec<String>),
    Nanoseconds(fn(i64) -> String),
}

impl Meaning {
    /// Replaces the numbers at `path` within `value`.
    pub fn decode(&self, path: &[String], value: &mut Value) {
        match (path, &mut *value) {
            (_, Value::Array(items)) => items.iter_mut().for_each(|item| self.decode(path, item)),
            ([key, rest @ ..], Value::Object(fields)) => {
                fields.get_mut(key).into_iter().for_each(|field| self.decode(rest, field));
            }
            ([], Value::Number(number)) => {
                if let Some(decoded) = number.as_i64().and_then(|number| self.of(number)) {
                    *value = decoded;
                }
            }
            _ => {}
        }
    }

    fn of(&self, number: i64) -> Option<Value> {
        match self {
            Self::Classes(_) if number < 0 => Some(Value::Null),
            Self::Classes(names) => names.get(number as usize).map(|name| name.as_str().into()),
            Self::Nanoseconds(as_text) => Some(as_text(number).into()),
        }
    }
}

impl Source {
    pub fn place(&self, line: u64) -> String {
        format!("{:?}, {} {line}", self.path, self.unit)
    }

    pub fn error(&self, line: u64, problem: impl Display) -> Error {
        Error::Data(format!("{}: {problem}", self.place(line)))
    }

    /// The names in this file for one asked for as `"text|caption"`. A CSV header may have them in any case.
    pub fn spellings<'a>(&'a self, names: &'a str) -> impl Iterator<Item = &'a str> {
        names.split('|').map(|name| {
            if self.notation.is_none() || self.columns.contains(name) {
                return name;
            }
            let key = column_key(name);
            self.columns
                .iter()
                .find(|column| column_key(column) == key)
                .map_or(name, String::as_str)
        })
    }
}
