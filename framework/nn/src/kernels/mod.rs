//! CPU arithmetic on slices. Nothing here knows of tensors; callers have checked the shapes, and a
//! mistake of theirs ends in a panic, never in a read out of bounds.

pub(crate) mod attention;
pub(crate) mod batch_norm;
mod buffer;
pub(crate) mod columns;
pub(crate) mod conv;
mod depthwise;
pub(crate) mod dropout;
pub(crate) mod elementwise;
pub(crate) mod gemm;
mod hash;
mod math;
pub(crate) mod max_pool;
pub(crate) mod narrow;
pub(crate) mod pointwise;
pub(crate) mod recurrent;
pub(crate) mod resample;
pub(crate) mod rounding;
pub(crate) mod row_norm;
pub(crate) mod scatter;
pub(crate) mod simd;
pub(crate) mod softmax;
pub(crate) mod strided;
pub(crate) mod transpose;
pub mod update;
pub(crate) mod window;
pub(crate) mod winograd;

pub(crate) use buffer::unfilled;
