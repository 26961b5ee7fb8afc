use std::fmt;
use std::ops::Index;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::ConfusionMatrix;
use crate::console;
use crate::json::Float;

/// The latest value of every metric, by name. It prints as a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metrics {
    /// Each with the global step at which it was set.
    values: IndexMap<String, (Float, usize)>,
    matrices: IndexMap<String, ConfusionMatrix>,
}

impl Metrics {
    /// The value logged under `name`.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.values.get(name).map(|(value, _)| value.0)
    }

    /// The confusion matrix logged under `name`.
    pub fn matrix(&self, name: &str) -> Option<&ConfusionMatrix> {
        self.matrices.get(name)
    }

    /// Names and values, in the order in which they were first logged.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.values.iter().map(|(name, (value, _))| (name.as_str(), value.0))
    }

    pub(crate) fn with_step(&self, name: &str) -> Option<(f64, usize)> {
        self.values.get(name).map(|(value, step)| (value.0, *step))
    }

    pub(crate) fn set(&mut self, name: &str, value: f64, step: usize) {
        match self.values.get_mut(name) {
            Some(entry) => *entry = (Float(value), step),
            None => drop(self.values.insert(name.to_owned(), (Float(value), step))),
        }
    }

    pub(crate) fn set_matrix(&mut self, name: &str, matrix: ConfusionMatrix) {
        self.matrices.insert(name.to_owned(), matrix);
    }
}

/// Panics if nothing was logged under the name.
impl Index<&str> for Metrics {
    type Output = f64;

    fn index(&self, name: &str) -> &f64 {
        &self
            .values
            .get(name)
            .unwrap_or_else(|| panic!("{name:?} is not among the metrics:\n{self}"))
            .0
            .0
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rows: Vec<_> = self
            .iter()
            .map(|(name, value)| vec![name.to_owned(), console::number(value)])
            .collect();
        f.write_str(&console::table(&rows))
    }
}
