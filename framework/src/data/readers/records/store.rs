//! Where the records of all files lie, and what is known of them as a whole.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use indexmap::IndexSet;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::json::{self, Fields};
use super::padding;
use super::source::Source;
use crate::Result;
use crate::data::readers::bytes::Bytes;
use crate::data::readers::precision::{self, SAMPLE_LEN, Spoiled};

#[derive(Debug, Default)]
pub(super) struct Store {
    /// What messages call all the files.
    pub name: PathBuf,
    pub sources: Vec<Source>,
    pub places: Vec<Place>,
    /// The JSON of the files that cannot be read in place. One for all of them saves open files.
    pub converted: Option<Bytes>,
    /// The fields that any record has.
    pub columns: IndexSet<String>,
    /// In the order of the `columns`.
    pub surveys: OnceLock<Vec<Survey>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub offset: u64,
    pub len: usize,
    pub line: u64,
    pub hash: u64,
}

/// What it takes to make features of a column's missing and large numbers.
#[derive(Clone, Debug, Default)]
pub(super) struct Survey {
    /// Of the first list in it. A missing list becomes that many features.
    pub list_len: Option<usize>,
    /// The first of its large numbers.
    large: Vec<f64>,
    pub spoiled: Option<Spoiled>,
}

/// A cell of this `source` as a number, or else why it is none.
pub(super) fn as_number(source: &Source, cell: &Value) -> Result<Option<f64>, &'static str> {
    let number = match (cell, source.notation) {
        (Value::Null, _) => return Ok(None),
        (Value::String(text), Some(notation)) => return notation.optional_number(text.trim()),
        (Value::String(text), None) => text.parse().ok().filter(|number: &f64| number.is_finite()),
        (Value::Bool(flag), _) => Some(f64::from(*flag)),
        (other, _) => other.as_f64(),
    };
    number.map(Some).ok_or("is not a number")
}

impl Store {
    pub fn source_of(&self, index: usize) -> &Source {
        &self.sources[self.sources.partition_point(|source| source.first <= index) - 1]
    }

    /// The record at `index` as its JSON has it.
    fn read(&self, index: usize) -> Result<Fields> {
        let (source, place) = (self.source_of(index), self.places[index]);
        let bytes = source.lines.as_deref().or(self.converted.as_ref());
        let json = bytes.expect("a record lies in some file").read(place.offset, place.len)?;
        if xxh3_64(&json) != place.hash {
            return Err(source.error(place.line, "the file has changed since it was opened"));
        }
        json::parse(&json).map_err(|problem| source.error(place.line, problem))
    }

    /// What cannot be read is reported when it is loaded.
    fn readable(&self, indices: Range<usize>) -> impl Iterator<Item = (&Source, Fields)> {
        indices.filter_map(|index| Some((self.source_of(index), self.read(index).ok()?)))
    }

    /// The record at `index`, with all of its file's columns and without padding.
    pub fn fields(&self, index: usize) -> Result<Fields> {
        let source = self.source_of(index);
        let mut fields = self.read(index)?;
        let is_padded = || {
            let records = self.readable(source.first..self.places.len());
            let own = records.take_while(|(of, _)| of.first == source.first);
            padding::is_padded(own.map(|(_, fields)| fields))
        };
        if fields.values().any(padding::has_null_field) && *source.is_padded.get_or_init(is_padded)
        {
            fields.values_mut().for_each(padding::remove_null_fields);
        }
        if fields.len() < source.columns.len() {
            let cell = |name: &String| (name.clone(), fields.swap_remove(name).unwrap_or_default());
            return Ok(source.columns.iter().map(cell).collect());
        }
        Ok(fields)
    }

    /// Of the column at this `position`. Few programs need one, so the records are read for it only now.
    pub fn survey(&self, position: usize) -> &Survey {
        &self.surveys.get_or_init(|| self.survey_all())[position]
    }

    fn survey_all(&self) -> Vec<Survey> {
        let mut surveys = vec![Survey::default(); self.columns.len()];
        for (source, fields) in self.readable(0..self.places.len()) {
            for (name, value) in fields {
                let Some(position) = self.columns.get_index_of(&name) else { continue };
                let Survey { list_len, large, .. } = &mut surveys[position];
                *list_len = list_len.or(value.as_array().map(Vec::len));
                let cells = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
                let numbers = cells.iter().filter_map(|cell| as_number(source, cell).ok()?);
                let room = SAMPLE_LEN - large.len();
                large.extend(numbers.filter(|&number| precision::is_large(number)).take(room));
            }
        }
        for survey in &mut surveys {
            survey.spoiled = Spoiled::among(std::mem::take(&mut survey.large));
        }
        surveys
    }
}
