//! What a run starts from, and what it leaves: weights, checkpoints and exports.

mod outputs;
mod resume;
mod saving;
mod snapshot;

pub(super) use outputs::PlannedOutputs;
pub(crate) use outputs::initial_model;
pub(crate) use resume::find_checkpoint;
pub(super) use resume::{Description, data_recipe};
pub(super) use saving::Saver;
