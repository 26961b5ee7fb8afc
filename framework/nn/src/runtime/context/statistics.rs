//! What a step does with the running statistics of norms.
//!
//! Replicas share those and run at the same time, while each micro batch must move them in the order of
//! the data. So a step can leave its batch's statistics for whoever knows that order. A spectral norm always
//! leaves its singular vectors in that way, so that all micro batches of an update start from the same.

use std::sync::Arc;

use candle_core::{Tensor, TensorId, Var};
use parking_lot::Mutex;

use super::Context;

/// When a batch norm in training mode moves its running statistics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tracking {
    /// As it runs.
    AtOnce,
    /// Not itself: it leaves the batch's among the [deferred](StatisticsLog::deferred) ones.
    Deferred,
}

/// A mean or a variance of one batch, or a singular vector, which its running statistic has yet to take in.
#[derive(Debug)]
pub struct BatchStatistic {
    /// The running statistic.
    pub running: Var,
    /// The batch's value for each channel.
    pub batch: Tensor,
    /// The share that the batch is to have.
    pub momentum: f64,
}

/// What the norms of a step have done. A norm is known by its running variance.
#[derive(Debug, Default)]
pub struct StatisticsLog {
    /// The norms that went by their running statistics.
    pub read: Vec<TensorId>,
    /// Those that had a batch's statistics to take in.
    pub tracked: Vec<TensorId>,
    /// In the order in which the step made them.
    pub deferred: Vec<BatchStatistic>,
}

pub(crate) struct StatisticsLogger {
    pub tracking: Tracking,
    pub log: Mutex<StatisticsLog>,
}

/// Runs `f`, and returns what its norms have done.
pub fn logging_statistics<R>(tracking: Tracking, f: impl FnOnce() -> R) -> (R, StatisticsLog) {
    let logger = Arc::new(StatisticsLogger { tracking, log: Mutex::default() });
    let result = Context::with(|context| &mut context.step.statistics, Some(logger.clone()), f);
    (result, std::mem::take(&mut logger.log.lock()))
}
