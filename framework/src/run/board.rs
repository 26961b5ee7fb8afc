//! The latest value of every metric, and which of them go into the loggers' next row.

use indexmap::{IndexMap, IndexSet};

use crate::metrics::{Entry, Metrics, Tally};

/// What a tally covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Period {
    Step,
    Epoch,
}

impl Period {
    pub(super) fn reports(self, entry: &Entry) -> bool {
        match self {
            Self::Step => entry.on_step,
            Self::Epoch => entry.on_epoch,
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Board {
    pub metrics: Metrics,
    /// The names to show in the progress bar.
    pub shown: IndexSet<String>,
    /// What has been set since the last row was written.
    pub row: IndexMap<String, f64>,
}

impl Board {
    pub fn set(&mut self, name: &str, value: f64, global_step: usize) {
        self.metrics.set(name, value, global_step);
        self.row.insert(name.to_owned(), value);
    }

    /// Sets the values of `tally` that are reported for `period`, each name followed by `suffix`.
    pub fn publish(&mut self, tally: &Tally, period: Period, suffix: &str, global_step: usize) {
        for (name, entry) in tally.0.iter().filter(|(_, entry)| period.reports(entry)) {
            let plain_name = [name, suffix].concat();
            if let Some(matrix) = entry.metric.matrix() {
                self.metrics.set_matrix(&plain_name, matrix.clone());
            }
            let Some(value) = entry.metric.value() else { continue };
            let reported_name = if entry.on_step && entry.on_epoch {
                let epoch_name = format!("{name}_epoch{suffix}");
                // Monitors see the plain name too: the epoch's value, once there is one.
                if period == Period::Epoch || self.metrics.get(&epoch_name).is_none() {
                    self.metrics.set(&plain_name, value, global_step);
                }
                match period {
                    Period::Step => format!("{name}_step{suffix}"),
                    Period::Epoch => epoch_name,
                }
            } else {
                plain_name
            };
            self.set(&reported_name, value, global_step);
            if entry.prog_bar {
                self.shown.insert(reported_name);
            }
        }
    }
}
