//! The way from logged values to monitors, loggers and the progress bar.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indexmap::IndexSet;
use serde_json::Value;

use super::progress::Progress;
use crate::Result;
use crate::loggers::{LogRow, LogWriter, Logger, Media, RunInfo};
use crate::metrics::{Metrics, Tally};

const FLUSH_EVERY: Duration = Duration::from_secs(2);

/// What a tally covers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Span {
    Step,
    Epoch,
}

pub(super) struct Logs {
    pub metrics: Metrics,
    /// The names to show in the progress bar.
    pub shown: IndexSet<String>,
    /// What has been set since the last row was written.
    row: Vec<(String, f64)>,
    writers: Vec<(String, Box<dyn LogWriter>)>,
    flushed: Instant,
}

/// As in Lightning, what follows an update is logged under its number, from 0.
fn logger_step(progress: &Progress) -> usize {
    progress.global_step.saturating_sub(1)
}

impl Logs {
    pub fn new() -> Self {
        Self {
            metrics: Metrics::default(),
            shown: IndexSet::new(),
            row: Vec::new(),
            writers: Vec::new(),
            flushed: Instant::now(),
        }
    }

    /// `positions` are those of [`Self::flush`] at the checkpoint that is being continued.
    pub fn open(
        &mut self,
        loggers: &[Box<dyn Logger>],
        run: RunInfo,
        positions: &BTreeMap<String, Value>,
    ) -> Result<()> {
        for (key, logger) in
            crate::checkpoint::keys(loggers.iter().map(|logger| logger.typetag_name()))
                .into_iter()
                .zip(loggers)
        {
            let writer = logger.open(&RunInfo { resumed: positions.get(&key), ..run })?;
            self.writers.push((key, writer));
        }
        Ok(())
    }

    pub fn set(&mut self, name: &str, value: f64, global_step: usize) {
        self.metrics.set(name, value, global_step);
        match self.row.iter_mut().find(|(known, _)| known == name) {
            Some(entry) => entry.1 = value,
            None => self.row.push((name.to_owned(), value)),
        }
    }

    /// Sets the values of `tally` that are reported for `span`, each name followed by `suffix`.
    pub fn publish(
        &mut self,
        tally: &Tally,
        span: Span,
        suffix: &str,
        progress: &Progress,
    ) -> Result<()> {
        for (name, entry) in tally
            .0
            .iter()
            .filter(|(_, entry)| if span == Span::Step { entry.on_step } else { entry.on_epoch })
        {
            let plain = [name, suffix].concat();
            if let Some(matrix) = entry.metric.matrix() {
                self.metrics.set_matrix(&plain, matrix.clone());
                self.write_media(&plain, progress, &Media::Text(matrix.to_string()))?;
            }
            let Some(value) = entry.metric.value() else { continue };
            let mut reported = plain.clone();
            if entry.on_step && entry.on_epoch {
                // Monitors see the plain name too: the epoch's value, once there is one.
                if span == Span::Epoch
                    || self.metrics.get(&format!("{name}_epoch{suffix}")).is_none()
                {
                    self.metrics.set(&plain, value, progress.global_step);
                }
                reported =
                    format!("{name}_{}{suffix}", if span == Span::Step { "step" } else { "epoch" });
            }
            self.set(&reported, value, progress.global_step);
            if entry.prog_bar && !self.shown.contains(&reported) {
                self.shown.insert(reported);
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
            let row = LogRow { step, epoch, metrics: &self.row };
            self.writers.iter_mut().try_for_each(|(_, writer)| writer.log_metrics(&row))?;
            self.row.clear();
        }
        if self.flushed.elapsed() >= FLUSH_EVERY { self.flush().map(drop) } else { Ok(()) }
    }

    pub fn write_media(&mut self, name: &str, progress: &Progress, media: &Media) -> Result<()> {
        self.writers
            .iter_mut()
            .try_for_each(|(_, writer)| writer.log_media(name, logger_step(progress), media))
    }

    /// Returns how far each log has come.
    pub fn flush(&mut self) -> Result<BTreeMap<String, Value>> {
        self.flushed = Instant::now();
        self.writers.iter_mut().map(|(key, writer)| Ok((key.clone(), writer.flush()?))).collect()
    }

    /// Closes every log, even after one has failed.
    pub fn close(&mut self, exit_code: u8) -> Result<()> {
        let results: Vec<_> =
            self.writers.drain(..).map(|(_, mut writer)| writer.close(exit_code)).collect();
        results.into_iter().collect()
    }
}
