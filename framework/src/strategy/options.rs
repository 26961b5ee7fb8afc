//! What a strategy can choose without code of its own.

use serde::{Deserialize, Serialize};

use super::{Batching, OutputMode};

/// How the gradients of an update's micro batches become one, over accumulation and replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    /// Their weighted mean.
    #[default]
    Mean,
    /// That mean, times the number of micro batches that were not skipped.
    Sum,
}

/// How a replica accumulates a mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mean {
    /// It sums, and divides at the end. That is the faster way, but the sum can overflow f16.
    Post,
    /// It keeps the mean so far.
    Running,
}

/// How a [`Strategy`](super::Strategy) wants the steps of a [`Turn`](super::Turn) carried out.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// For training.
    pub training: PassOptions,
    /// For validation, testing and prediction.
    pub inference: PassOptions,
    /// The replicas and the device iterations of inference; by default training's replicas, and 1.
    pub inference_batching: Option<Batching>,
    /// Of the gradients.
    pub reduction: Reduction,
    /// By default running with half-precision accumulators, and else post.
    pub mean: Option<Mean>,
    /// Whether to sum each parameter's gradients on their own, instead of in merged buckets.
    pub reduces_separately: bool,
}

/// What training and inference can each have their own way.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PassOptions {
    /// Takes the place of `trainer.seed`.
    pub seed: Option<u64>,
    /// What a call returns; by default the final outputs in training, and all in inference.
    pub output_mode: Option<OutputMode>,
    /// Whether to load only one batch, fill its floats with noise, and use it every time.
    pub synthetic_data: bool,
}
