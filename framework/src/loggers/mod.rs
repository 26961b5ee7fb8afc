//! Where metrics, pictures and text go. TensorBoard and CSV are on by default.
//!
//! ```
//! use candle_lightning::Trainer;
//! use candle_lightning::loggers::WandbLogger;
//!
//! let trainer = Trainer::builder().logger(WandbLogger::new("my-project")).build()?;
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod csv;
mod log_file;
mod media;
mod tensorboard;
mod text;
mod wandb;

use std::fmt::Debug;
use std::path::Path;

pub use csv::CsvLogger;
use dyn_clone::DynClone;
pub use media::{Histogram, Media};
use serde_json::Value;
pub use tensorboard::TensorBoardLogger;
pub use text::TextLogger;
pub use wandb::WandbLogger;

use crate::Result;

/// The settings of a log. Each run opens it anew.
#[typetag::serde(tag = "type")]
pub trait Logger: Debug + DynClone + Send + Sync {
    /// Starts the log of a run, or continues it from [`RunInfo::resumed`].
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>>;
}

dyn_clone::clone_trait_object!(Logger);

/// What a [`Logger`] is told of its run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RunInfo<'a> {
    /// The run's folder.
    pub dir: &'a Path,
    /// An id that stays the same across resumes.
    pub id: &'a str,
    /// The resolved configuration; the hyperparameters are under `model`.
    pub config: &'a Value,
    /// The updates so far.
    pub global_step: usize,
    /// What [`LogWriter::flush`] returned when the checkpoint was saved. Whatever was logged after
    /// that is about to be logged again, and should be dropped.
    pub resumed: Option<&'a Value>,
}

/// Metrics that were logged together.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LogRow<'a> {
    /// As in Lightning, the number of the last update, from 0.
    pub step: usize,
    /// The epoch, from 0.
    pub epoch: usize,
    /// Names and values.
    pub metrics: &'a [(String, f64)],
}

/// An open log. Only the Trainer's own thread calls it.
pub trait LogWriter {
    /// Records a row. Several may have the same step.
    fn log_metrics(&mut self, row: &LogRow) -> Result<()>;

    /// Records a picture, a histogram or a text, if this kind of log can hold it.
    fn log_media(&mut self, _name: &str, _step: usize, _media: &Media) -> Result<()> {
        Ok(())
    }

    /// Writes out what is buffered, and returns how far the log has come. It is called every few
    /// seconds, and for each checkpoint.
    fn flush(&mut self) -> Result<Value> {
        Ok(Value::Null)
    }

    /// Ends the log, with the exit status that the run would give a program.
    fn close(&mut self, _exit_code: u8) -> Result<()> {
        self.flush().map(drop)
    }
}
