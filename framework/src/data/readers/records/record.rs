use std::fmt::{self, Display};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::json::Fields;
use super::source::{BASE64, Code, Meaning, Source};
use super::store::{Store, as_number};
use crate::data::readers::precision;
use crate::json::abridged;
use crate::{Error, Result};

/// One of the [`Records`](super::Records). Its errors name its file and its line.
///
/// A `ClassLabel` is its name as a value or a text, and its number where a number is asked for.
#[derive(Clone)]
pub struct Record {
    store: Arc<Store>,
    index: usize,
    fields: Fields,
    /// The columns that have [`Code`]s, with their numbers.
    coded: Fields,
}

impl Record {
    pub(super) fn load(store: &Arc<Store>, index: usize) -> Result<Self> {
        let mut fields = store.fields(index)?;
        let mut coded = Fields::new();
        for Code { path, meaning } in &store.source_of(index).codes {
            if let Some(cell) = fields.get_mut(&path[0]) {
                coded.entry(&path[0]).or_insert_with(|| cell.clone());
                meaning.decode(&path[1..], cell);
            }
        }
        Ok(Self { store: store.clone(), index, fields, coded })
    }

    fn source(&self) -> &Source {
        self.store.source_of(self.index)
    }

    /// Its line in its file from 1, or its number in a Parquet file or an array.
    pub fn line(&self) -> u64 {
        self.store.places[self.index].line
    }

    /// Its file and its line, as messages give them.
    pub fn place(&self) -> String {
        self.source().place(self.line())
    }

    /// Whether it has a field called `name`, even if that is null.
    pub fn has_field(&self, name: &str) -> bool {
        self.source().spellings(name).any(|name| self.fields.contains_key(name))
    }

    /// An error that names this record's file and line.
    pub fn error(&self, problem: impl Display) -> Error {
        self.source().error(self.line(), problem)
    }

    /// The field called `name`, unless it is absent or null. One asked for as `"text|caption"` may have
    /// either name.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.find(name).map(|(_, value)| value)
    }

    /// [`Self::get`] with the name that the field has here.
    fn find(&self, name: &str) -> Option<(&String, &Value)> {
        let mut found =
            self.source().spellings(name).filter_map(|name| self.fields.get_key_value(name));
        found.find(|(_, value)| !value.is_null())
    }

    /// [`Self::get`] with numbers for classes and times.
    fn numbered(&self, name: &str) -> Option<&Value> {
        self.find(name).map(|(name, value)| self.coded.get(name).unwrap_or(value))
    }

    /// The names of the classes, in the order of their numbers, if the field called `name` is a `ClassLabel` or
    /// a list of them.
    pub fn classes(&self, name: &str) -> Option<&[String]> {
        let column = match self.find(name) {
            Some((column, _)) => column,
            None => name.split('|').find(|name| self.fields.contains_key(*name))?,
        };
        self.source().codes.iter().find_map(|code| match &code.meaning {
            Meaning::Classes(names) if code.path == [column] => Some(&names[..]),
            _ => None,
        })
    }

    /// The names of the fields that are not null.
    pub fn names(&self) -> Vec<&str> {
        let filled = self.fields.iter().filter(|(_, value)| !value.is_null());
        filled.map(|(name, _)| name.as_str()).collect()
    }

    /// [`Self::get`] as any type that serde can read. Unless that is an `Option`, the field must be there.
    /// A name that no record has is always an error. Text that does not fit is read as JSON, which is how a
    /// table holds numbers and lists.
    pub fn field<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<T> {
        let coded = || T::deserialize(name.split('|').find_map(|name| self.coded.get(name))?).ok();
        let Some(value) = self.get(name) else {
            // Only an `Option` can be read from null.
            return match T::deserialize(&Value::Null) {
                Ok(none) => self.column(name).map(|_| none),
                Err(_) => coded().ok_or_else(|| {
                    self.error(format!("it has no {name:?}, only {:?}", self.names()))
                }),
            };
        };
        let from_text = || match value.as_str()? {
            "" => T::deserialize(&Value::Null).ok(),
            text => serde_json::from_str(text).ok(),
        };
        T::deserialize(value).or_else(|error| {
            coded().or_else(from_text).ok_or_else(|| match value.get(BASE64) {
                Some(_) => self.error(format!("its {name:?} has bytes that are not UTF-8 text")),
                None => {
                    self.error(format!("its {name:?} does not fit: {:.200}", error.to_string()))
                }
            })
        })
    }

    /// The field called `name` as a number. A boolean is 0 or 1, and a decimal may be written as text.
    pub fn number(&self, name: &str) -> Result<f64> {
        self.optional_number(name)?.ok_or_else(|| self.missing(name))
    }

    /// [`Self::number`], or `None` if this record lacks it. NaN and a `ClassLabel` of -1 count as lacking. A
    /// name that no record has is an error.
    pub fn optional_number(&self, name: &str) -> Result<Option<f64>> {
        self.column(name)?;
        self.read_number(name, self.numbered(name).unwrap_or(&Value::Null))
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
                precision::to_f32(number, || self.store.survey(column).spoiled)
                    .map_err(|spoiled| self.error(precision::in_column(name, spoiled)))
            };
            let cells = match self.numbered(name) {
                Some(Value::Array(items)) => items.iter().collect(),
                Some(cell) => vec![cell],
                None => vec![&Value::Null; self.store.survey(column).list_len.unwrap_or(1)],
            };
            for cell in cells {
                let number = self.read_number(name, cell)?.map(to_f32).transpose()?;
                features.push(number.or(fill).ok_or_else(|| self.missing(name))?);
            }
        }
        Ok(features)
    }

    /// The position of a column. Without this check a mistyped name would only look like missing values.
    fn column(&self, name: &str) -> Result<usize> {
        let Store { name: files, columns, .. } = &*self.store;
        self.source().spellings(name).find_map(|name| columns.get_index_of(name)).ok_or_else(|| {
            let names = abridged(&Vec::from_iter(columns), ", ");
            Error::Data(format!("no record of {files:?} has {name:?}; the fields are {names}"))
        })
    }

    fn read_number(&self, name: &str, cell: &Value) -> Result<Option<f64>> {
        as_number(self.source(), cell)
            .map_err(|why| self.error(format!("{:.60} in {name:?} {why}", cell.to_string())))
    }

    fn missing(&self, name: &str) -> Error {
        self.error(format!("its {name:?} is missing; optional_number and features_or allow that"))
    }
}

/// Without the index of all other records.
impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Record")
            .field("place", &self.place())
            .field("fields", &self.fields)
            .finish()
    }
}
