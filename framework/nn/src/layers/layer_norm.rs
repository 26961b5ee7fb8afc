//! Layer norm and RMS norm, over the last axis.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::layer_norm(2, 0., vb))?;
//! let x = Tensor::new(&[[1f32, 3.]], &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.to_vec2::<f32>()?, [[-1., 1.]]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use crate::ops::row_norm::row_norm;
use crate::params::init;

pub use candle_nn::LayerNormConfig;

/// Normalises the last axis, then scales and shifts it.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    remove_mean: bool,
    eps: f64,
}

impl LayerNorm {
    /// A layer with the given scale and shift.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self { weight, bias: Some(bias), remove_mean: true, eps }
    }

    /// A layer without a shift.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self { weight, bias: None, remove_mean: true, eps }
    }

    /// A layer that neither centres nor shifts.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self { weight, bias: None, remove_mean: false, eps }
    }

    /// The scale.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The shift, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.eps
    }

    /// False for an RMS norm.
    pub fn remove_mean(&self) -> bool {
        self.remove_mean
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        row_norm(x, &self.weight, self.bias(), self.remove_mean, self.eps)
    }
}

/// A layer norm. As in candle-nn, `affine` decides only whether it has a bias, and pretrained
/// weights may be called `gamma` and `beta`.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    let LayerNormConfig { eps, remove_mean, affine } = config.into();
    let get = |name, old_name, init| {
        let is_old = !vb.contains_tensor(name) && vb.contains_tensor(old_name);
        vb.get_with_hints(size, if is_old { old_name } else { name }, init)
    };
    let weight = get("weight", "gamma", init::ONE)?;
    let bias = affine.then(|| get("bias", "beta", init::ZERO)).transpose()?;
    Ok(LayerNorm { weight, bias, remove_mean, eps })
}

/// A layer norm without a bias.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    layer_norm(size, LayerNormConfig { eps, remove_mean: true, affine: false }, vb)
}

/// Divides the last axis by its root mean square, then scales it.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// A layer with the given scale.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The equivalent [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The scale.
    pub fn weight(&self) -> &Tensor {
        &self.0.weight
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps
    }

    /// The same as `forward`, which here has gradients too.
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.forward(x)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// An RMS norm.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    layer_norm(size, LayerNormConfig { eps, remove_mean: false, affine: false }, vb).map(RmsNorm)
}
