//! What a run starts from, and what it leaves: weights, checkpoints and exports.

mod content;
mod finding;
mod outputs;
mod paths;
mod resume;
mod saving;
mod sections;
mod snapshot;
mod staging;
mod stand_in;
mod start_weights;
mod tentative;

pub(crate) use finding::{configs_to_resume, find_checkpoint};
pub(super) use outputs::PlannedOutputs;
pub(super) use resume::{Continuity, Description};
pub(super) use saving::{Saver, Writing, require_shared_disk};
pub(crate) use start_weights::{hparams_to_evaluate, initial_model, origin_for_export};
