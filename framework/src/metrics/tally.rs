use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::Metric;
use crate::{Error, Result};

/// Logged values merged by name, over an update or over an epoch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally(pub IndexMap<String, Entry>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub metric: Metric,
    pub on_step: bool,
    pub on_epoch: bool,
    pub prog_bar: bool,
}

impl Tally {
    /// Whether its values can be had without waiting for a device.
    pub fn is_at_hand(&self) -> bool {
        self.0.values().all(|entry| entry.metric.is_at_hand())
    }

    pub fn add(&mut self, name: &str, entry: &Entry) -> Result<()> {
        match self.0.get_mut(name) {
            Some(total) => total
                .metric
                .merge(&entry.metric)
                .map_err(|why| Error::other(format!("cannot merge {name:?}: {why}"))),
            None => {
                self.0.insert(name.to_owned(), entry.clone());
                Ok(())
            }
        }
    }
}
