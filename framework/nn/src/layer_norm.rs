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

use candle_core::{D, Module, Result, Tensor, bail};
pub use candle_nn::LayerNormConfig;
use candle_nn::VarBuilder;

use crate::cuda::rows;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::init;
use crate::kernels::row_norm::RowNorm;
use crate::kernels::simd::Real;
use crate::op::{self, Op};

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
        let name = if self.remove_mean { "layer_norm" } else { "rms_norm" };
        let Some(&cols @ 1..) = x.dims().last() else {
            bail!(
                "{name}: input {:?} has no features for weight {:?}",
                x.dims(),
                self.weight.dims()
            )
        };
        op::check_vector(name, "weight", Some(&self.weight), cols, x.dims())?;
        op::check_vector(name, "bias", self.bias(), cols, x.dims())?;
        let norm = RowNorm { cols, eps: self.eps, remove_mean: self.remove_mean };
        op::run(name, &norm, [x, &self.weight].into_iter().chain(self.bias()))
    }
}

impl Op for RowNorm {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let norm = *self;
        let x = Data::<T>::of(inputs[0])?;
        let gain = Data::<T>::of(inputs[1])?;
        let shift = Data::optional(inputs.get(2))?;
        let (y, statistics) =
            norm.forward(&x.read(), &gain.read(), shift.as_ref().map(Data::read).as_deref());
        let kept = [&x, &gain].into_iter().chain(&shift);
        let kept: Vec<_> = kept.map(|operand| operand.tensor().clone()).collect();
        let recording = Recording::of(inputs).second_order_through(kept, move |x| norm.composed(x));
        recording.finish(y, inputs[0].shape(), move |mut dy, back| {
            let mut sums = norm.backward(&x.read(), &statistics, &gain.read(), &mut dy);
            let d_shift = sums.split_off(norm.cols);
            back.give(2, || d_shift);
            back.give(1, || sums);
            back.give(0, || dy);
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let norm = *self;
        let x = call.kept(0)?;
        let gain = call.parameter(1)?.expect("a norm has a gain");
        let shift = call.parameter(2)?;
        let kept = [&x, &gain].into_iter().chain(&shift).cloned().collect();
        let (y, normalised) = rows::normalise(norm, x, gain, shift.as_ref())?;
        let recording =
            Recording::of(call.operands).second_order_through(kept, move |x| norm.composed(x));
        recording.finish_on_cuda(call, y, call.operands[0].shape(), move |dy, back| {
            if back.wants(1) || back.wants(2) {
                let [d_gain, d_shift] = normalised.parameter_gradients(dy.peek())?;
                back.give(2, || Ok(d_shift))?;
                back.give(1, || Ok(d_gain))?;
            }
            let carried = if back.wants(0) { back.take_sum(0)? } else { None };
            back.give(0, || {
                normalised.input_gradient(dy.peek(), carried.as_ref().map(|sum| sum.peek()))
            })
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let y = standardise(inputs[0], self.remove_mean, self.eps)?.broadcast_mul(inputs[1])?;
        inputs.get(2).map_or(Ok(y.clone()), |shift| y.broadcast_add(shift))
    }
}

/// Normalises the last axis with Candle's own ops.
pub(crate) fn standardise(x: &Tensor, remove_mean: bool, eps: f64) -> Result<Tensor> {
    let x = if remove_mean { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x.clone() };
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + eps)?.sqrt()?)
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

pub(crate) mod functional {
    use super::{LayerNorm, Module, Result, Tensor};

    /// Layer norm with the scale `alpha` and the shift `beta`.
    pub fn layer_norm(x: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
        LayerNorm::new(alpha.clone(), beta.clone(), eps.into()).forward(x)
    }

    /// RMS norm with the scale `alpha`.
    pub fn rms_norm(x: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
        LayerNorm::rms_norm(alpha.clone(), eps.into()).forward(x)
    }

    pub use {layer_norm as layer_norm_slow, rms_norm as rms_norm_slow};
}
