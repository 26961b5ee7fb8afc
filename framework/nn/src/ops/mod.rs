//! Functions on tensors: those of `candle_nn::ops`, all with gradients, and stand-ins for `Tensor`
//! methods that are faster, keep less for the backward pass, and take any strides.
//!
//! ```
//! use candle_lightning_nn::{candle::*, ops};
//!
//! let x = Var::new(&[[[[1f32, 2.], [3., 4.]]]], &Device::Cpu)?;
//! let gradients = ops::max_pool2d(&x, 2)?.sum_all()?.backward()?;
//! assert_eq!(gradients.get(&x).unwrap().flatten_all()?.to_vec1::<f32>()?, [0., 0., 0., 1.]);
//! # Ok::<(), Error>(())
//! ```

// A folder is an op or a family of them: checks, composed form, kernels and tests. `driver` runs them all.

pub(crate) mod activation;
mod attention;
pub(crate) mod binary;
pub(crate) mod binary_cross_entropy;
pub(crate) mod channel_norm;
pub(crate) mod convolution;
pub(crate) mod cross_entropy;
pub(crate) mod ctc;
mod cumsum;
pub(crate) mod divergence;
pub(crate) mod driver;
mod dropout;
mod einsum;
pub(crate) mod embedding;
pub(crate) mod embedding_bag;
pub(crate) mod extremum;
pub(crate) mod gated;
pub(crate) mod image;
pub(crate) mod instance_norm;
pub(crate) mod linear;
mod masked_fill;
mod matmul;
pub(crate) mod max_pool;
mod per_axis;
pub(crate) mod permute;
mod pooling;
mod prelude;
pub(crate) mod recurrence;
pub(crate) mod reductions;
pub(crate) mod resample;
pub(crate) mod rotary;
pub(crate) mod row_norm;
mod scatter;
mod softmax;
pub(crate) mod sum;
mod topk;
pub(crate) mod weight_norm;
mod window;

pub use activation::functions::*;
pub use attention::{Attention, Starts, sdpa};
pub use binary::{add, div, maximum, minimum, mul, sub};
pub use candle_nn::ops::{Identity, pixel_shuffle, pixel_unshuffle, replication_pad2d};
pub use convolution::config::*;
pub use cumsum::cumsum;
pub use dropout::{Dropout, dropout};
pub use einsum::einsum;
pub use embedding::{index_select, pick_tokens};
pub use extremum::{max, min};
pub use gated::swiglu;
pub use instance_norm::instance_norm;
pub use masked_fill::masked_fill;
pub use matmul::matmul;
pub use max_pool::{max_pool2d, max_pool2d_with_stride, max_pool3d, max_pool3d_with_stride};
pub use per_axis::PerAxis;
pub use permute::{flatten_from, merge_heads, reshape, split_heads, transpose};
pub use reductions::{log_sum_exp, norm, var};
pub use resample::{
    avg_pool2d, avg_pool2d_with_stride, avg_pool3d, avg_pool3d_with_stride, upsample_bilinear2d,
    upsample_nearest1d, upsample_nearest2d,
};
pub use row_norm::{
    layer_norm, layer_norm as layer_norm_slow, rms_norm, rms_norm as rms_norm_slow,
};
pub use scatter::{Combine, scatter_reduce, segment_softmax};
pub use softmax::{log_softmax, softmax, softmax_last_dim};
pub use sum::{mean, mean_all, mean_keepdim, sum, sum_all, sum_keepdim};
pub use topk::{TopK, topk};
pub use weight_norm::weight_norm;
