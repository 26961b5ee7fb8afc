//! Activations. None overflows for a finite input, and all pass a NaN on.

use std::f64::consts::FRAC_1_SQRT_2;

use candle_core::{D, Result, Tensor, bail};

use crate::cuda::pointwise::{activate, activate_backward};
use crate::data::Data;
use crate::graph::{CudaCall, Gradient, Operands, Recording, operand};
use crate::kernels::pointwise::{Function, GELU_CUBIC, GELU_LINEAR};
use crate::kernels::simd::Real;
use crate::op::{self, Op};

pub(crate) fn apply(name: &'static str, function: Function, x: &Tensor) -> Result<Tensor> {
    op::run(name, &function, [x])
}

/// max(x, 0), with a gradient of 0 at 0.
pub fn relu(x: &Tensor) -> Result<Tensor> {
    apply("relu", Function::Relu, x)
}

/// x above zero, and `negative_slope` · x below.
pub fn leaky_relu(x: &Tensor, negative_slope: f64) -> Result<Tensor> {
    apply("leaky_relu", Function::LeakyRelu(negative_slope), x)
}

/// x above zero, and `alpha` · (eˣ - 1) below.
pub fn elu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    apply("elu", Function::Elu { alpha, scale: 1. }, x)
}

/// `gamma` · [`elu`].
pub fn selu(x: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    apply("selu", Function::Elu { alpha: alpha.into(), scale: gamma.into() }, x)
}

/// GELU's tanh approximation, as `Tensor::gelu` is.
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    apply("gelu", Function::GeluTanh, x)
}

/// The exact GELU, PyTorch's default.
pub fn gelu_erf(x: &Tensor) -> Result<Tensor> {
    apply("gelu_erf", Function::Gelu, x)
}

/// x · σ(x).
pub fn silu(x: &Tensor) -> Result<Tensor> {
    apply("silu", Function::Silu, x)
}

/// [`silu`] of the first half of the last axis, times the second half.
pub fn swiglu(x: &Tensor) -> Result<Tensor> {
    let Some(half) = x.dims().last().filter(|len| len.is_multiple_of(2)).map(|len| len / 2) else {
        bail!("swiglu: the last axis of input {:?} has no two halves", x.dims())
    };
    let x = operand(x);
    silu(&x.narrow(D::Minus1, 0, half)?)? * x.narrow(D::Minus1, half, half)?
}

/// 1 / (1 + e⁻ˣ).
pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    apply("sigmoid", Function::Sigmoid, x)
}

/// (x + 3) / 6, clamped to 0..=1.
pub fn hard_sigmoid(x: &Tensor) -> Result<Tensor> {
    apply("hard_sigmoid", Function::HardSigmoid, x)
}

/// The hyperbolic tangent.
pub fn tanh(x: &Tensor) -> Result<Tensor> {
    apply("tanh", Function::Tanh, x)
}

/// x · tanh([`softplus`]).
pub fn mish(x: &Tensor) -> Result<Tensor> {
    apply("mish", Function::Mish, x)
}

/// ln(1 + eˣ).
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    apply("softplus", Function::Softplus, x)
}

/// |x|, with a gradient of 0 at 0.
pub fn abs(x: &Tensor) -> Result<Tensor> {
    apply("abs", Function::Abs, x)
}

impl Function {
    /// The result of a ReLU tells its slope as well as its input does, which can then be freed.
    fn reads_input(self) -> bool {
        self != Self::Relu
    }

    fn recording<'a>(self, inputs: &'a Operands, x: &Tensor) -> Recording<'a> {
        if self.reads_input() {
            return Recording::of(inputs)
                .second_order_through(vec![x.clone()], move |x| self.composed(x));
        }
        Recording::of(inputs).keep_output().second_order(|dy, again| {
            let is_off = again.output()?.detach().le(0.)?;
            again.give(0, |_| is_off.where_cond(&dy.zeros_like()?, dy))
        })
    }

    fn input_gradient<T: Real>(self, x: &Data<T>, dy: Gradient) -> Result<Gradient> {
        dy.update_with::<T>(x.tensor(), |dy, x| self.backward(&x.dense(), dy))
    }
}

impl Op for Function {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let function = *self;
        let x = Data::<T>::of(inputs[0])?;
        let shape = inputs[0].shape();
        let y = function.forward(&x.read());
        let recording = function.recording(inputs, x.tensor());
        let x = function.reads_input().then_some(x);
        recording.finish_in_any_layout(y, shape, move |dy, back| {
            let values = x.as_ref().unwrap_or_else(|| &back.outputs()[0]);
            back.pass_on(0, function.input_gradient(values, dy)?)
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let function = *self;
        let x = if function.reads_input() { call.kept(0)? } else { call.input(0)? };
        let y = activate(&x, None, function)?;
        let recording = function.recording(call.operands, &x);
        let x = function.reads_input().then_some(x);
        recording.finish_on_cuda(call, y, call.operands[0].shape(), move |dy, back| {
            let values = x.clone().map_or_else(|| back.output(), Ok)?;
            back.give(0, || activate_backward(&values, None, function, dy.peek()))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let zeros = x.zeros_like()?;
        let not_positive = x.le(0.)?;
        let of = |function: Self, x: &Tensor| function.composed(&[x]);
        match *self {
            Self::Relu => not_positive.where_cond(&zeros, x),
            Self::Relu2 => of(Self::Relu, x)?.sqr(),
            Self::Relu6 => x.ge(6.)?.where_cond(&(zeros + 6.)?, &of(Self::Relu, x)?),
            Self::LeakyRelu(slope) => not_positive.where_cond(&(x * slope)?, x),
            Self::Elu { alpha, scale } => {
                let below = not_positive.where_cond(x, &zeros)?.exp()?.affine(alpha, -alpha)?;
                not_positive.where_cond(&below, x)? * scale
            }
            // Candle's GELUs round their constants to six digits in the backward pass.
            Self::Gelu => x * (x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
            Self::GeluTanh => {
                let inner = (x * x.sqr()?.affine(GELU_CUBIC, GELU_LINEAR)?)?;
                x * of(Self::Sigmoid, &inner)?
            }
            Self::Silu => x * of(Self::Sigmoid, x)?,
            Self::Sigmoid => candle_nn::ops::sigmoid(x),
            Self::Tanh => x.tanh(),
            Self::HardSigmoid => of(Self::Relu6, &(x + 3.)?)? / 6.,
            Self::HardSwish => x * of(Self::HardSigmoid, x)?,
            Self::Mish => x * of(Self::Softplus, x)?.tanh()?,
            Self::Softplus => {
                let minus_abs = not_positive.where_cond(x, &x.neg()?)?;
                of(Self::Relu, x)? + (minus_abs.exp()? + 1.)?.log()?
            }
            Self::Abs => of(Self::Relu, x)? + of(Self::Relu, &x.neg()?)?,
            Self::Huber(delta) => {
                let is_inside = x.detach().abs()?.le(delta)?;
                let outside = not_positive.to_dtype(x.dtype())?.affine(-2. * delta, delta)?;
                let slope = is_inside.where_cond(x, &outside)?;
                &slope * (x - (&slope * 0.5)?)?
            }
        }
    }
}
