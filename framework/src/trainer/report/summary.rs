//! What a run returns.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::callbacks::Best;
use crate::metrics::Metrics;
use crate::model::Model;
use crate::run::Run;
use crate::strategy::MemoryPlan;

/// What [`Trainer::fit`](crate::Trainer::fit) returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Fitted<M: crate::LightningModule> {
    /// The trained model.
    pub model: Model<M>,
    /// How it went.
    pub report: Report,
}

/// How a run went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The latest value of every metric.
    pub metrics: Metrics,
    /// The updates made, skipped ones and those before a resume included.
    pub global_step: usize,
    /// The calls that those updates were made in.
    pub calls: usize,
    /// The epochs completed.
    pub epochs: usize,
    /// The updates skipped because a loss or gradient was not finite.
    pub skipped_updates: usize,
    /// Of this process's updates, loading and logging included, or else of its evaluation.
    pub samples_per_s: f64,
    /// The plan of a strategy that compiles, and how long making it took.
    pub compiled: Option<(MemoryPlan, Duration)>,
    /// The run's folder, unless nothing was written.
    pub log_dir: Option<PathBuf>,
    /// The best checkpoint or, without a monitor, the newest.
    pub best_model_path: Option<PathBuf>,
    /// Its monitored value.
    pub best_model_score: Option<f64>,
    /// What it is the best by.
    pub(crate) best_model_merit: Option<String>,
    /// The newest checkpoint that can be resumed.
    pub last_model_path: Option<PathBuf>,
    /// What `predict` has written, if that is a single text.
    pub(crate) completion: Option<String>,
}

impl Report {
    /// `samples` are those of this process's time.
    pub(crate) fn of(run: &Run, samples: usize, best: Option<Best>) -> Self {
        let time = if run.is_fitting() { run.training_time() } else { run.clock.since_start() };
        Self {
            metrics: run.metrics().clone(),
            global_step: run.progress.global_step,
            calls: run.progress.calls,
            epochs: run.progress.completed_epochs(),
            skipped_updates: run.progress.skipped_updates,
            samples_per_s: if samples == 0 { 0. } else { samples as f64 / time.as_secs_f64() },
            compiled: None,
            log_dir: run.log_dir().map(PathBuf::from),
            best_model_score: best.as_ref().and_then(|best| best.score),
            best_model_merit: best.as_ref().and_then(|best| best.merit.clone()),
            best_model_path: best.map(|best| best.path),
            last_model_path: None,
            completion: None,
        }
    }

    /// The content of the `summary` file. A metric that is not finite is null.
    pub(crate) fn summary(&self) -> Value {
        let metrics: Map<_, _> =
            self.metrics.iter().map(|(name, value)| (name.to_owned(), json!(value))).collect();
        json!({
            "global_step": self.global_step,
            "samples_per_s": self.samples_per_s,
            "metrics": metrics,
            "calls": self.calls,
            "epochs": self.epochs,
        })
    }
}
