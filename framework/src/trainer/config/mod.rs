//! The Trainer's settings, and what they come to for one run.

mod builder;
mod checks;
mod devices;
mod gpus;
mod layout;
pub(super) mod loaders;
mod numerics;
mod plan;

pub(crate) use builder::Settings;
pub use builder::TrainerBuilder;
pub(super) use checks::settle;
pub(crate) use layout::Layout;
pub(super) use plan::Plan;
