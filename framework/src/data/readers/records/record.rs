use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Origin {
    pub path: PathBuf,
    /// What its records are counted in: lines, rows or items.
    pub unit: &'static str,
}

impl Origin {
    pub fn error(&self, line: u64, problem: impl Display) -> Error {
        Error::Data(format!("{:?}, {} {line}: {problem}", self.path, self.unit))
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

    /// Its line in the file from 1, or its number in a Parquet file or an array.
    pub fn line(&self) -> u64 {
        self.line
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

    /// [`Self::get`] for a field that must be there, as any type that serde can read.
    pub fn field<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<T> {
        let absent = || self.error(format!("it has no {name:?}, only {:?}", self.names()));
        let value = self.get(name).ok_or_else(absent)?;
        T::deserialize(value).map_err(|error| {
            self.error(format!("its {name:?} does not fit: {:.200}", error.to_string()))
        })
    }
}
