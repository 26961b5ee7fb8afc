//! The values that [`Ipu`](super::Ipu)'s settings take.

use candle_lightning::settings;
use candle_lightning::strategy::OutputMode;
use serde::{Deserialize, Serialize};

/// Blocks on one IPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    /// The IPU's number within the replica, from 0.
    pub ipu: usize,
    /// The names given to `nn::Block`.
    pub blocks: Vec<String>,
}

/// How IPUs become stages. Either way, neighbours on one IPU are one stage.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AutoStage {
    /// A stage is an IPU, so their numbers must not fall along a pass.
    SameAsIpu,
    /// Each change of IPU starts a stage, so a pass may come back to one.
    AutoIncrement,
}

/// How a replica's IPUs take its micro batches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Execution {
    /// All IPUs work at the same time, each on a different micro batch.
    Pipelined,
    /// One micro batch goes through at a time, so only one IPU is busy.
    Sharded,
    /// Layers swap through off-chip memory. It is refused: a CPU has only one kind of memory.
    Phased,
}

/// When a replica's IPUs update their weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum UpdateSchedule {
    /// One after another.
    Serial,
    /// All at once.
    Overlapped,
}

/// One number for all of a replica's IPUs, or a list with one for each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number, or a list with one for each IPU")]
pub enum PerIpu {
    /// The same number for every IPU.
    All(f64),
    /// A number for each IPU, in their order.
    Each(Vec<f64>),
}

impl PerIpu {
    /// The number for this IPU. The length of a list must have been checked.
    pub(super) fn of(&self, ipu: usize) -> f64 {
        match self {
            Self::All(value) => *value,
            Self::Each(values) => values[ipu],
        }
    }
}

settings! {
    /// The options of validation, testing and prediction, which have training's placement.
    #[must_use]
    pub struct Inference {
        /// The copies of the model in this process; by default as in training.
        replicas: Option<usize> => usize = None,
        /// The batches that each replica takes in a call; by default 1, or 4 for each stage of a pipeline.
        device_iterations: Option<usize> => usize = None,
        /// Whether a replica's IPUs work at the same time; by default as in training.
        execution: Option<Execution> => Execution = None,
        /// Whether to allow any number of IPUs, and idle the rest; by default as in training.
        auto_round_num_ipus: Option<bool> => bool = None,
        /// The seed of the random numbers that steps draw; by default training's.
        seed: Option<u64> => u64 = None,
        /// What a call returns; by default all outputs.
        output_mode: Option<OutputMode> => OutputMode = None,
        /// Whether to run on one batch of noise, without loading any more.
        synthetic_data: bool = false,
    }
}
