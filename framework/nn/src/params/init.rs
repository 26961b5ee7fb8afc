//! Initialisers. This crate's layers default to PyTorch's.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let gain = nn::ParamStore::new(0).build(|vb| vb.get_with_hints(2, "gain", nn::init::ONE))?;
//! assert_eq!(gain.to_vec1::<f32>()?, [1., 1.]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{DType, Device, Result, Shape, Tensor};

use crate::runtime::Rng;

pub use candle_nn::init::*;

/// PyTorch's default for the weights and biases of linear and convolutional layers: uniform within
/// ±1/√`fan_in`.
pub fn fan_in_uniform(fan_in: usize) -> Init {
    let bound = 1. / (fan_in.max(1) as f64).sqrt();
    Init::Uniform { lo: -bound, up: bound }
}

/// Draws initial values from `rng`; Candle's own `Init::var` cannot be seeded.
pub(crate) fn draw(init: Init, shape: &Shape, rng: &mut Rng) -> Result<Tensor> {
    match init {
        Init::Const(value) => Tensor::ones(shape, DType::F64, &Device::Cpu)? * value,
        Init::Randn { mean, stdev } => rng.randn(shape, &Device::Cpu)?.affine(stdev, mean),
        Init::Uniform { lo, up } => rng.rand(shape, &Device::Cpu)?.affine(up - lo, lo),
        Init::Kaiming { dist, fan, non_linearity } => {
            let stdev = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            let bound = 3f64.sqrt() * stdev;
            match dist {
                NormalOrUniform::Normal => draw(Init::Randn { mean: 0., stdev }, shape, rng),
                NormalOrUniform::Uniform => {
                    draw(Init::Uniform { lo: -bound, up: bound }, shape, rng)
                }
            }
        }
    }
}

/// Gets `weight`, and a `bias` of the given length, as PyTorch initialises them.
pub(crate) fn weight_and_bias(
    vb: &candle_nn::VarBuilder,
    weight: &[usize],
    bias: Option<usize>,
) -> Result<(Tensor, Option<Tensor>)> {
    let init = fan_in_uniform(weight[1..].iter().fold(1, |fan, &dim| dim.saturating_mul(fan)));
    let weight = vb.get_with_hints(weight, "weight", init)?;
    Ok((weight, bias.map(|len| vb.get_with_hints(len, "bias", init)).transpose()?))
}

/// Gets a norm's `weight` of ones and `bias` of zeros.
pub(crate) fn gain_and_shift(vb: &candle_nn::VarBuilder, len: usize) -> Result<(Tensor, Tensor)> {
    Ok((vb.get_with_hints(len, "weight", ONE)?, vb.get_with_hints(len, "bias", ZERO)?))
}
