//! Ops that rearrange or reduce a tensor's axes. Images and pooling are built on them, and `ops`
//! offers them to users.

mod reduce;
mod shape;

pub(crate) use reduce::{first_equal, sum_gradient_to, sum_to};
pub use reduce::{max, mean, mean_all, min, norm, sum, sum_all};
pub(crate) use shape::permute;
pub use shape::{flatten_from, reshape, transpose};
