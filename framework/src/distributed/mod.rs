//! The processes that run one job together, and what they exchange.

mod buckets;
mod collective;
mod gradient_sum;
mod instances;
mod overlap;
mod trailer;

pub use collective::{Collective, PendingSum};
pub(crate) use gradient_sum::{GradientSum, hash_positions, require_same_parameters};
pub use instances::Instances;
pub(crate) use instances::{decode, encode};
