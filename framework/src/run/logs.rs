//! The way from logged values to monitors, loggers and the progress bar.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use crate::Result;
use crate::loggers::{LogRow, LogWriter, Logger, Media, RunInfo};
use crate::metrics::{Entry, Metrics, Tally};
use crate::progress::Progress;
use crate::tensors::unique_names;

const FLUSH_EVERY: Duration = Duration::from_secs(2);

/// How far each logger has written, by its name.
pub(crate) type LogPositions = BTreeMap<String, Value>;

/// What a tally covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Period {
    Step,
    Epoch,
}

pub(crate) struct Logs {
    metrics: Metrics,
    /// What training steps have logged for the current epoch.
    epoch_tally: Tally,
    /// The names to show in the progress bar.
    shown: IndexSet<String>,
    /// What has been set since the last row was written.
    row: IndexMap<String, f64>,
    writers: Vec<NamedWriter>,
    flushed: Instant,
}

struct NamedWriter {
    name: String,
    writer: Box<dyn LogWriter>,
}

/// As in Lightning, what follows an update is logged under its number, from 0.
fn logger_step(progress: &Progress) -> usize {
    progress.global_step.saturating_sub(1)
}

impl Logs {
    pub fn new() -> Self {
        Self {
            metrics: Metrics::default(),
            epoch_tally: Tally::default(),
            shown: IndexSet::new(),
            row: IndexMap::new(),
            writers: Vec::new(),
            flushed: Instant::now(),
        }
    }

    /// `positions` are those of [`Self::flush`] at the checkpoint that is being continued.
    pub fn open(
        &mut self,
        loggers: &[Box<dyn Logger>],
        run: RunInfo,
        positions: &LogPositions,
    ) -> Result<()> {
        let names = unique_names(loggers.iter().map(|logger| logger.typetag_name()));
        for (name, logger) in names.into_iter().zip(loggers) {
            let writer = logger.open(&RunInfo { resumed: positions.get(&name), ..run })?;
            self.writers.push(NamedWriter { name, writer });
        }
        Ok(())
    }

    /// Takes back what a checkpoint held.
    pub fn restore(&mut self, metrics: Metrics, epoch_tally: Tally) {
        self.metrics = metrics;
        self.epoch_tally = epoch_tally;
    }

    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    pub fn epoch_tally(&self) -> &Tally {
        &self.epoch_tally
    }

    /// The names of the metrics for the progress bar.
    pub fn shown(&self) -> impl Iterator<Item = &str> {
        self.shown.iter().map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: f64, global_step: usize) {
        self.metrics.set(name, value, global_step);
        self.row.insert(name.to_owned(), value);
    }

    pub fn add_to_epoch(&mut self, name: &str, entry: &Entry) -> Result<()> {
        self.epoch_tally.add(name, entry)
    }

    /// Sets the training metrics of the epoch so far.
    pub fn publish_epoch(&mut self, progress: &Progress) -> Result<()> {
        self.publish(&self.epoch_tally.clone(), Period::Epoch, "", progress)
    }

    pub fn forget_epoch(&mut self) {
        self.epoch_tally = Tally::default();
    }

    /// Sets the values of `tally` that are reported for `period`, each name followed by `suffix`.
    pub fn publish(
        &mut self,
        tally: &Tally,
        period: Period,
        suffix: &str,
        progress: &Progress,
    ) -> Result<()> {
        for (name, entry) in &tally.0 {
            let is_reported = match period {
                Period::Step => entry.on_step,
                Period::Epoch => entry.on_epoch,
            };
            if !is_reported {
                continue;
            }
            let plain_name = [name, suffix].concat();
            if let Some(matrix) = entry.metric.matrix() {
                self.metrics.set_matrix(&plain_name, matrix.clone());
                self.write_media(&plain_name, progress, &Media::Text(matrix.to_string()))?;
            }
            let Some(value) = entry.metric.value() else { continue };
            let reported_name = if entry.on_step && entry.on_epoch {
                let epoch_name = format!("{name}_epoch{suffix}");
                // Monitors see the plain name too: the epoch's value, once there is one.
                if period == Period::Epoch || self.metrics.get(&epoch_name).is_none() {
                    self.metrics.set(&plain_name, value, progress.global_step);
                }
                match period {
                    Period::Step => format!("{name}_step{suffix}"),
                    Period::Epoch => epoch_name,
                }
            } else {
                plain_name
            };
            self.set(&reported_name, value, progress.global_step);
            if entry.prog_bar {
                self.shown.insert(reported_name);
            }
        }
        Ok(())
    }

    pub fn discard_row(&mut self) {
        self.row.clear();
    }

    pub fn write_row(&mut self, progress: &Progress) -> Result<()> {
        self.write_row_at(logger_step(progress), progress.epoch)
    }

    pub fn write_row_at(&mut self, step: usize, epoch: usize) -> Result<()> {
        if !self.row.is_empty() {
            let metrics: Vec<_> = self.row.drain(..).collect();
            let row = LogRow { step, epoch, metrics: &metrics };
            for log in &mut self.writers {
                log.writer.log_metrics(&row)?;
            }
        }
        if !self.writers.is_empty() && self.flushed.elapsed() >= FLUSH_EVERY {
            self.flush()?;
        }
        Ok(())
    }

    pub fn write_media(&mut self, name: &str, progress: &Progress, media: &Media) -> Result<()> {
        for log in &mut self.writers {
            log.writer.log_media(name, logger_step(progress), media)?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<LogPositions> {
        self.flushed = Instant::now();
        let mut positions = LogPositions::new();
        for log in &mut self.writers {
            positions.insert(log.name.clone(), log.writer.flush()?);
        }
        Ok(positions)
    }

    /// Closes every log, even after one has failed.
    pub fn close(&mut self, exit_code: u8) -> Result<()> {
        let mut result = Ok(());
        for mut log in self.writers.drain(..) {
            result = result.and(log.writer.close(exit_code));
        }
        result
    }
}
