//! Checks for the traps that make a model train wrongly without a word.

mod first_updates;
mod non_finite;
mod policy;

pub(super) use first_updates::{FirstUpdateChecks, Trained, Update};
pub(crate) use non_finite::non_finite_error;
pub(super) use non_finite::{BatchLoss, describe_losses, describe_non_finite, with_remedy};
pub(crate) use policy::CheckPolicy;
