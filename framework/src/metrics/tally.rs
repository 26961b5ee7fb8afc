use candle_core::{Device, Tensor};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Goal, Kind, Metric};
use crate::tensors::Tensors;
use crate::{Error, Result, console};

/// Logged values merged by name, over an update or over an epoch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally(pub IndexMap<String, Entry>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub metric: Metric,
    pub on_step: bool,
    pub on_epoch: bool,
    pub prog_bar: bool,
    #[serde(default)]
    pub goal: Option<Goal>,
}

/// A [`Statistic`](super::Statistic) in a checkpoint.
#[derive(Serialize, Deserialize)]
struct SavedStatistic {
    /// Among the tally's entries.
    position: usize,
    entry: Entry,
}

/// As in [`crate::json`], trait objects spare the build a copy of every metric's code for this format.
impl SavedStatistic {
    fn to_bytes(&self) -> Result<Vec<u8>> {
        rmp_serde::to_vec_named(self as &dyn erased_serde::Serialize).map_err(Error::other)
    }

    fn read(bytes: &[u8]) -> erased_serde::Result<Self> {
        let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
        erased_serde::deserialize(&mut <dyn erased_serde::Deserializer>::erase(&mut reader))
    }
}

impl Tally {
    /// Returns the tally without its statistics, which go into `saved` as bytes. A checkpoint's header
    /// has no room for all that they may keep, and must be readable by programs that lack their types.
    pub fn save(&self, saved: &mut Tensors) -> Result<Self> {
        let mut plain = Self::default();
        for (position, (name, entry)) in self.0.iter().enumerate() {
            let entry = entry.clone();
            if entry.metric.is_statistic() {
                let statistic = SavedStatistic { position, entry };
                saved.insert(name.clone(), Tensor::new(statistic.to_bytes()?, &Device::Cpu)?);
            } else {
                plain.0.insert(name.clone(), entry);
            }
        }
        Ok(plain)
    }

    /// Takes back the statistics of [`Self::save`]. One whose type has changed must not block a resume.
    pub fn restore_statistics(&mut self, saved: Tensors) -> Result<()> {
        let mut statistics = Vec::new();
        for (name, bytes) in saved {
            match SavedStatistic::read(&bytes.to_vec1::<u8>()?) {
                Ok(statistic) => statistics.push((name, statistic)),
                Err(error) => {
                    console::warn_on_first_rank(format_args!(
                        "this epoch will have no {name:?}, since what the checkpoint holds of it cannot be read: {error}"
                    ));
                    let metric = Kind::Lost.into();
                    let lost = Entry {
                        metric,
                        on_step: false,
                        on_epoch: true,
                        prog_bar: false,
                        goal: None,
                    };
                    self.0.insert(name, lost);
                }
            }
        }
        statistics.sort_by_key(|(_, statistic)| statistic.position);
        for (name, SavedStatistic { position, entry }) in statistics {
            self.0.insert_before(position.min(self.0.len()), name, entry);
        }
        Ok(())
    }

    /// Whether its values can be had without waiting for a device.
    pub fn is_at_hand(&self) -> bool {
        self.0.values().all(|entry| entry.metric.is_at_hand())
    }

    pub fn add(&mut self, name: &str, entry: &Entry) -> Result<()> {
        match self.0.get_mut(name) {
            Some(total) => {
                total.goal = total.goal.or(entry.goal);
                let merged = total.metric.merge(&entry.metric);
                merged.map_err(|why| Error::other(format!("cannot merge {name:?}: {why}")))
            }
            None => {
                self.0.insert(name.to_owned(), entry.clone());
                Ok(())
            }
        }
    }
}
