//! Checkpoints: one safetensors file with a versioned JSON header and a checksum. That of a sharded run refers to a folder
//! beside it, with a file for each process.
//!
//! ```
//! # use candle_lightning::prelude::*;
//! # struct Line(nn::Linear);
//! # impl LightningModule for Line {
//! #     type Config = ();
//! #     type Batch = Tensor;
//! #     fn new(_: &(), vb: VarBuilder) -> Result<Self> { Ok(Self(nn::linear(1, 1, vb)?)) }
//! #     fn training_step(&self, x: &Tensor, _: &mut Step) -> Result<Tensor> { Ok(self.0.forward(x)?.mean_all()?) }
//! #     fn configure_optimizers(_: &()) -> Optimizers { Sgd::new(0.1).into() }
//! # }
//! # let (dir, data) = (tempfile::tempdir().unwrap(), DataLoader::new(InMemory::from(vec![[1f32]]), 1));
//! let fitted = Trainer::builder().max_steps(3).root_dir(dir.path()).build()?.fit::<Line>(&(), &data)?;
//! let checkpoint = candle_lightning::checkpoint::Checkpoint::read(fitted.report.last_model_path.unwrap())?;
//! assert_eq!(checkpoint.global_step(), 3);
//! # Ok::<(), candle_lightning::Error>(())
//! ```

pub(crate) mod file;
mod migrate;
pub(crate) mod search;
pub(crate) mod shards;
pub(crate) mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::file::Verify;
use crate::metrics::{Metrics, Tally};
use crate::optim::SavedSchedule;
use crate::optim::state::Counts;
use crate::progress::Progress;
pub use crate::tensors::Tensors;
use crate::tensors::{DeferredTensors, read_all};
use crate::{Error, Result};

/// The version of the format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 3;

/// The group of tensors that holds the parameters and the first replica's buffers.
pub(crate) const WEIGHTS: &str = "state_dict";

/// The group that holds the model's constants, unless the header refers to them.
pub(crate) const FROZEN: &str = "frozen";

/// A checkpoint that has been read and verified.
#[derive(Debug)]
pub struct Checkpoint {
    header: Header,
    tensors: Tensors,
}

/// A checkpoint whose tensors are still in its files. They are whole, however they were sharded.
#[derive(Debug)]
pub(crate) struct Archive {
    pub path: PathBuf,
    pub header: Header,
    pub tensors: DeferredTensors,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub run: RunId,
    /// Counts the saves of a run, across resumes.
    pub sequence: u64,
    /// What must be the same to resume at all.
    pub identity: Value,
    /// What else must be the same to be the same run.
    pub recipe: Value,
    /// What the batches of its data have held; null in a file that was saved without a look at them.
    #[serde(default)]
    pub data: Value,
    pub config: Value,
    pub progress: Progress,
    pub metrics: Metrics,
    /// The best checkpoint so far.
    pub best: Option<String>,
    /// `None` in a checkpoint of weights only.
    pub training: Option<TrainingState>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<FrozenReference>,
    /// Where the tensors are that the run has sharded.
    pub shards: Option<shards::Shards>,
}

/// Published weights that the model holds as constants, and that the checkpoint leaves out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FrozenReference {
    /// A file, a folder, or a hub id with its commit.
    pub source: PathBuf,
    /// The name of each in the source, by its name in the model.
    pub names: BTreeMap<String, String>,
    /// Of their bytes in the source.
    pub hash: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunId {
    pub id: String,
    /// N of its `version_N` folder.
    pub version: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TrainingState {
    pub epoch_metrics: Tally,
    /// Those of the first replica, if replicas have their own.
    pub optimizers: Vec<SavedOptimizer>,
    /// The counts of the other independent replicas, by replica and then by optimizer.
    pub replica_counts: BTreeMap<usize, Vec<Counts>>,
    pub frozen: Vec<String>,
    pub callbacks: BTreeMap<String, Value>,
    pub loggers: BTreeMap<String, Value>,
}

/// An optimizer's state without its tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SavedOptimizer {
    pub counts: Counts,
    pub schedules: Vec<SavedSchedule>,
}

/// The settings of each `ModelCheckpoint` in a run's `config`, in the order in which they are called.
pub(crate) fn savers_in(config: &Value) -> impl Iterator<Item = &Value> {
    let callbacks = config["trainer"]["callbacks"].as_array().into_iter().flatten();
    callbacks
        .filter(|callback| callback["type"] == "model_checkpoint")
        .chain(config.get("checkpoint"))
}

impl RunId {
    /// Whether the file at `path` is one of this run's checkpoints.
    pub fn has_written(&self, path: &Path) -> bool {
        matches!(file::read_header(path), Ok(Some(header)) if header.run.id == self.id)
    }
}

impl Archive {
    /// Opens a checkpoint. One that is truncated, altered or of a newer format is refused.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, Verify::Checksum)
    }

    /// [`Self::open`] for a checkpoint that another process has verified.
    pub fn reopen(path: &Path) -> Result<Self> {
        Self::open_with(path, Verify::Nothing)
    }

    fn open_with(path: &Path, verify: Verify) -> Result<Self> {
        let (header, mut tensors) = file::read(path, verify)?;
        let header = header.ok_or_else(|| {
            Error::checkpoint(
                path,
                "it holds only weights, with no run to resume; pass it as `weights`",
            )
        })?;
        if let Some(shards) = &header.shards {
            tensors.extend(shards.open(path, verify)?);
        }
        Ok(Self { path: path.to_owned(), header, tensors })
    }
}

impl Checkpoint {
    /// Reads a checkpoint, with any shards put together. One that is truncated, altered or of a newer format is refused.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let Archive { header, tensors, .. } = Archive::open(path.as_ref())?;
        Ok(Self { header, tensors: read_all(&tensors)? })
    }

    /// The updates that had been made.
    pub fn global_step(&self) -> usize {
        self.header.progress.global_step
    }

    /// The epoch that was under way or had just ended, from 0.
    pub fn epoch(&self) -> usize {
        self.header.progress.epoch
    }

    /// The latest value of every metric.
    pub fn metrics(&self) -> &Metrics {
        &self.header.metrics
    }

    /// The resolved configuration of the run.
    pub fn config(&self) -> &Value {
        &self.header.config
    }

    /// All tensors, under their names in the file.
    pub fn tensors(&self) -> &Tensors {
        &self.tensors
    }
}
