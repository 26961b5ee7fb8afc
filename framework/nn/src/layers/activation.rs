//! Activations as layers.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let x = Tensor::new(&[-1f32, 7.], &Device::Cpu)?;
//! assert_eq!(x.apply(&nn::Activation::Relu6)?.to_vec1::<f32>()?, [0., 6.]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use serde::{Deserialize, Serialize};

use crate::backend::widened;
use crate::graph::operand;
use crate::ops;
use crate::ops::activation::Pointwise;
use crate::ops::gated::gated;

/// An activation function, under the names that model configurations use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// The exact GELU.
    #[default]
    Gelu,
    /// GELU's tanh approximation.
    #[serde(alias = "gelu_new")]
    NewGelu,
    /// max(x, 0).
    Relu,
    /// max(x, 0)².
    Relu2,
    /// x clamped to 0..=6.
    Relu6,
    /// x · σ(x).
    Silu,
    /// σ(x).
    Sigmoid,
    /// (x + 3) / 6, clamped to 0..=1.
    HardSigmoid,
    /// [`ops::swiglu`], which halves the last axis.
    Swiglu,
    /// The same as `Silu`.
    Swish,
    /// x · tanh(softplus(x)).
    Mish,
    /// x times the hard sigmoid.
    HardSwish,
    /// [`ops::elu`] with this alpha.
    Elu(f64),
    /// [`ops::leaky_relu`] with this slope.
    LeakyRelu(f64),
    /// The same as `NewGelu`.
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluPytorchTanh,
}

impl Activation {
    /// This function of `gate`, times `x`. It is one op, which keeps only those two.
    pub fn gated(self, gate: &Tensor, x: &Tensor) -> Result<Tensor> {
        match self.pointwise() {
            Some((name, function)) => gated(name, function, gate, x),
            None => bail!("{self:?} has a gate of its own"),
        }
    }

    /// Its name in messages and its function, unless it is not one of each element by itself.
    pub(crate) fn pointwise(self) -> Option<(&'static str, Pointwise)> {
        Some(match self {
            Self::Gelu => ("gelu_erf", Pointwise::Gelu),
            Self::NewGelu | Self::GeluPytorchTanh => ("gelu", Pointwise::GeluTanh),
            Self::Relu => ("relu", Pointwise::Relu),
            Self::Relu2 => ("relu2", Pointwise::Relu2),
            Self::Relu6 => ("relu6", Pointwise::Relu6),
            Self::Silu | Self::Swish => ("silu", Pointwise::Silu),
            Self::Sigmoid => ("sigmoid", Pointwise::Sigmoid),
            Self::HardSigmoid => ("hard_sigmoid", Pointwise::HardSigmoid),
            Self::Swiglu => return None,
            Self::Mish => ("mish", Pointwise::Mish),
            Self::HardSwish => ("hard_swish", Pointwise::HardSwish),
            Self::Elu(alpha) => ("elu", Pointwise::Elu { alpha, scale: 1. }),
            Self::LeakyRelu(slope) => ("leaky_relu", Pointwise::LeakyRelu(slope)),
        })
    }
}

impl Module for Activation {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self.pointwise() {
            Some((name, function)) => ops::activation::apply(name, function, x),
            None => ops::swiglu(x),
        }
    }
}

/// A leaky ReLU that learns its slope: one for all elements, one per channel, or one per element.
#[derive(Clone, Debug)]
pub struct PReLU {
    weight: Tensor,
    is_scalar: bool,
}

impl PReLU {
    /// A layer with the given slopes.
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        Self { weight, is_scalar }
    }

    /// The slopes.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Whether all channels share one slope.
    pub fn is_scalar(&self) -> bool {
        self.is_scalar
    }
}

impl Module for PReLU {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight.dims();
        let dims = match self.weight.elem_count() {
            1 => Vec::new(),
            _ if !self.is_scalar && weight == x.dims() => x.dims().to_vec(),
            channels if !self.is_scalar && x.dims().get(1) == Some(&channels) => {
                [vec![channels], vec![1; x.rank() - 2]].concat()
            }
            _ => {
                bail!("prelu: weight {weight:?} does not fit the channels of input {:?}", x.dims())
            }
        };
        let wide = widened(x.dtype());
        let positive = ops::relu(x)?.to_dtype(wide)?;
        let slopes = operand(&self.weight).reshape(dims)?.to_dtype(wide)?;
        ((operand(x).to_dtype(wide)? - &positive)?.broadcast_mul(&slopes)? + positive)?
            .to_dtype(x.dtype())
    }
}

/// A [`PReLU`] whose slopes start at 0.25; `None` gives it a single one.
pub fn prelu(num_channels: Option<usize>, vb: VarBuilder) -> Result<PReLU> {
    let weight = vb.get_with_hints(num_channels.unwrap_or(1), "weight", Init::Const(0.25))?;
    Ok(PReLU::new(weight, num_channels.is_none()))
}
