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

mod add;
mod attention;
mod dropout;
pub(crate) mod gated;
mod heads;
mod infinite;
mod matmul;
pub(crate) mod pointwise;
mod softmax;
mod spatial;
mod tokens;

pub use add::add;
pub use attention::{Attention, sdpa};
pub use candle_nn::ops::{Identity, pixel_shuffle, pixel_unshuffle, replication_pad2d};
pub use dropout::{Dropout, dropout};
pub use heads::{merge_heads, split_heads};
pub use infinite::{cumsum, log_sum_exp};
pub use matmul::matmul;
pub use pointwise::{
    abs, elu, gelu, gelu_erf, hard_sigmoid, leaky_relu, mish, relu, selu, sigmoid, silu, softplus,
    swiglu, tanh,
};
pub use softmax::{log_softmax, softmax, softmax_last_dim};
pub use spatial::{
    avg_pool2d, avg_pool2d_with_stride, max_pool2d, max_pool2d_with_stride, upsample_bilinear2d,
    upsample_nearest1d, upsample_nearest2d,
};
pub use tokens::pick_tokens;

pub use crate::axes::{
    flatten_from, max, mean, mean_all, min, norm, reshape, sum, sum_all, transpose,
};
pub use crate::layer_norm::functional::{layer_norm, layer_norm_slow, rms_norm, rms_norm_slow};
