//! The way from logged values to monitors, loggers and the progress bar.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::Run;
use super::board::{Board, Period};
use super::goals::Goals;
use crate::Result;
use crate::loggers::{LogRow, LogWriter, Logger, Media, RunInfo};
use crate::metrics::{Entry, Goal, Metrics, Tally};
use crate::progress::Progress;
use crate::tensors::unique_names;

const FLUSH_EVERY: Duration = Duration::from_secs(2);

/// How far each logger has written, by its name.
pub(crate) type LogPositions = BTreeMap<String, Value>;

pub(crate) struct Logs {
    board: Board,
    pub(super) goals: Goals,
    /// What has happened since a value that is still on a device. It waits, so that the host need not.
    backlog: Vec<Event>,
    /// The metrics after the backlog, once someone has asked for them.
    preview: OnceLock<Metrics>,
    /// What training steps have logged for the current epoch.
    epoch_tally: Tally,
    writers: Vec<NamedWriter>,
    flushed: Instant,
}

enum Event {
    Set { name: String, value: f64, global_step: usize },
    Publish { tally: Tally, period: Period, suffix: String, global_step: usize },
    DiscardRow,
    WriteRow { step: usize, epoch: usize },
}

impl Event {
    fn apply_to(&self, board: &mut Board) {
        match self {
            Self::Set { name, value, global_step } => board.set(name, *value, *global_step),
            Self::Publish { tally, period, suffix, global_step } => {
                board.publish(tally, *period, suffix, *global_step);
            }
            Self::DiscardRow | Self::WriteRow { .. } => board.row.clear(),
        }
    }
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
            board: Board::default(),
            goals: Goals::default(),
            backlog: Vec::new(),
            preview: OnceLock::new(),
            epoch_tally: Tally::default(),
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
        self.board.metrics = metrics;
        self.epoch_tally = epoch_tally;
    }

    /// It waits for any values that are on a device.
    pub fn metrics(&self) -> &Metrics {
        if self.backlog.is_empty() {
            return &self.board.metrics;
        }
        self.preview.get_or_init(|| {
            let mut board = self.board.clone();
            for event in &self.backlog {
                event.apply_to(&mut board);
            }
            board.metrics
        })
    }

    /// Whether [`Self::metrics`] needs no device.
    pub fn is_at_hand(&self) -> bool {
        self.backlog.is_empty()
    }

    fn postpone(&mut self, event: Event) {
        self.backlog.push(event);
        self.preview.take();
    }

    /// Waits for the values in the backlog, and passes them on.
    pub fn catch_up(&mut self) -> Result<()> {
        self.preview.take();
        for event in std::mem::take(&mut self.backlog) {
            match event {
                Event::WriteRow { step, epoch } => self.write_row_at(step, epoch)?,
                other => other.apply_to(&mut self.board),
            }
        }
        Ok(())
    }

    pub fn epoch_tally(&self) -> &Tally {
        &self.epoch_tally
    }

    /// The names of the metrics for the progress bar.
    pub fn shown(&self) -> impl Iterator<Item = &str> {
        self.board.shown.iter().map(String::as_str)
    }

    pub fn set(&mut self, name: &str, value: f64, global_step: usize) {
        self.goals.note(name, None);
        if self.backlog.is_empty() {
            self.board.set(name, value, global_step);
        } else {
            self.postpone(Event::Set { name: name.to_owned(), value, global_step });
        }
    }

    pub fn add_to_epoch(&mut self, name: &str, entry: &Entry) -> Result<()> {
        self.goals.note(name, entry.goal);
        self.epoch_tally.add(name, entry)
    }

    /// Tells monitors the goals of these metrics, and not their values.
    pub fn note_goals(&mut self, tally: &Tally) {
        for (name, entry) in &tally.0 {
            self.goals.note(name, entry.goal);
        }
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
        self.note_goals(tally);
        for (name, entry) in tally.0.iter().filter(|(_, entry)| period.reports(entry)) {
            if let Some(matrix) = entry.metric.matrix() {
                self.write_media(
                    &[name, suffix].concat(),
                    progress,
                    &Media::Text(matrix.to_string()),
                )?;
            }
        }
        // Someone else may have waited for the backlog's values meanwhile.
        if matches!(self.backlog.first(), Some(Event::Publish { tally, .. }) if tally.is_at_hand())
        {
            self.catch_up()?;
        }
        let global_step = progress.global_step;
        if self.backlog.is_empty() && tally.is_at_hand() {
            self.board.publish(tally, period, suffix, global_step);
        } else {
            self.postpone(Event::Publish {
                tally: tally.clone(),
                period,
                suffix: suffix.to_owned(),
                global_step,
            });
        }
        Ok(())
    }

    pub fn discard_row(&mut self) {
        if self.backlog.is_empty() {
            self.board.row.clear();
        } else {
            self.postpone(Event::DiscardRow);
        }
    }

    pub fn write_row(&mut self, progress: &Progress) -> Result<()> {
        self.write_row_at(logger_step(progress), progress.epoch)
    }

    pub fn write_row_at(&mut self, step: usize, epoch: usize) -> Result<()> {
        if !self.backlog.is_empty() {
            self.postpone(Event::WriteRow { step, epoch });
            return Ok(());
        }
        if !self.board.row.is_empty() {
            let metrics: Vec<_> = self.board.row.drain(..).collect();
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
        self.catch_up()?;
        let mut positions = LogPositions::new();
        for log in &mut self.writers {
            positions.insert(log.name.clone(), log.writer.flush()?);
        }
        Ok(positions)
    }

    /// Closes every log, even after one has failed.
    pub fn close(&mut self, exit_code: u8) -> Result<()> {
        let mut result = self.catch_up();
        for mut log in self.writers.drain(..) {
            result = result.and(log.writer.close(exit_code));
        }
        result
    }
}

impl Run {
    /// Which values of the metric called `name` are better, for a monitor that was given this `mode`.
    ///
    /// It is an error if the mode contradicts the metric, or if neither says. Until the metric has been
    /// logged, which after a resume takes until its next value, the answer may be `None`.
    pub fn goal(&self, name: &str, mode: Option<Goal>) -> Result<Option<Goal>> {
        match self.logs.goals.of(name) {
            Some(own) => Goal::of_monitor(name, own, mode).map(Some),
            None => Ok(mode),
        }
    }
}
