//! What a run starts from, and what it leaves: weights, checkpoints and exports.

mod outputs;
mod paths;
mod resume;
mod saving;
mod sections;
mod snapshot;
mod start_weights;

pub(super) use outputs::PlannedOutputs;
pub(crate) use outputs::{initial_model, origin_for_export};
pub(super) use paths::check_paths;
pub(super) use resume::Description;
pub(crate) use resume::find_checkpoint;
pub(super) use saving::Saver;
