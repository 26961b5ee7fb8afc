//! The processes and devices that run one job together, and what they exchange.

mod buckets;
mod collective;
mod gradient_sum;
mod group;
mod instances;
mod overlap;
mod row_sum;

pub use buckets::Bucket;
pub use collective::{Collective, PendingExchange};
pub(crate) use gradient_sum::{GradientSum, hash_positions, require_same_parameters};
pub use group::{Group, Pending};
pub use instances::Instances;
pub(crate) use row_sum::TouchedRows;
