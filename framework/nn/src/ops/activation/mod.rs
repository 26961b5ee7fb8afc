//! Functions of one element. None overflows for a finite input, and all pass a NaN on. At a kink, the slope is
//! PyTorch's.

pub(super) mod cpu;
pub(super) mod cuda;
#[cfg(test)]
mod tests;

use std::f64::consts::FRAC_1_SQRT_2;

use crate::ops::prelude::*;

/// The tanh form of GELU is x · σ(linear · x + cubic · x³). The linear factor is 2 · √(2/π).
const GELU_LINEAR: f64 = 1.595_769_121_605_730_8;

const GELU_CUBIC: f64 = GELU_LINEAR * 0.044_715;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pointwise {
    Relu,
    Relu2,
    Relu6,
    LeakyRelu(f64),
    Elu { alpha: f64, scale: f64 },
    Gelu,
    GeluTanh,
    Silu,
    Sigmoid,
    Tanh,
    HardSigmoid,
    HardSwish,
    Mish,
    Softplus,
    Abs,
    Huber(f64),
}

pub(crate) fn apply(name: &'static str, function: Pointwise, x: &Tensor) -> Result<Tensor> {
    driver::run(name, function, [x])
}

/// max(x, 0), with a gradient of 0 at 0.
pub fn relu(x: &Tensor) -> Result<Tensor> {
    apply("relu", Pointwise::Relu, x)
}

/// x above zero, and `negative_slope` · x below.
pub fn leaky_relu(x: &Tensor, negative_slope: f64) -> Result<Tensor> {
    apply("leaky_relu", Pointwise::LeakyRelu(negative_slope), x)
}

/// x above zero, and `alpha` · (eˣ - 1) below.
pub fn elu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    apply("elu", Pointwise::Elu { alpha, scale: 1. }, x)
}

/// `gamma` · [`elu`].
pub fn selu(x: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    apply("selu", Pointwise::Elu { alpha: alpha.into(), scale: gamma.into() }, x)
}

/// GELU's tanh approximation, as `Tensor::gelu` is.
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    apply("gelu", Pointwise::GeluTanh, x)
}

/// The exact GELU, PyTorch's default.
pub fn gelu_erf(x: &Tensor) -> Result<Tensor> {
    apply("gelu_erf", Pointwise::Gelu, x)
}

/// x · σ(x).
pub fn silu(x: &Tensor) -> Result<Tensor> {
    apply("silu", Pointwise::Silu, x)
}

/// 1 / (1 + e⁻ˣ).
pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    apply("sigmoid", Pointwise::Sigmoid, x)
}

/// (x + 3) / 6, clamped to 0..=1.
pub fn hard_sigmoid(x: &Tensor) -> Result<Tensor> {
    apply("hard_sigmoid", Pointwise::HardSigmoid, x)
}

/// The hyperbolic tangent.
pub fn tanh(x: &Tensor) -> Result<Tensor> {
    apply("tanh", Pointwise::Tanh, x)
}

/// x · tanh([`softplus`]).
pub fn mish(x: &Tensor) -> Result<Tensor> {
    apply("mish", Pointwise::Mish, x)
}

/// ln(1 + eˣ).
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    apply("softplus", Pointwise::Softplus, x)
}

/// |x|, with a gradient of 0 at 0.
pub fn abs(x: &Tensor) -> Result<Tensor> {
    apply("abs", Pointwise::Abs, x)
}

impl Pointwise {
    /// The result of a ReLU tells its slope as well as its input does, which can then be freed.
    pub fn reads_result(self) -> bool {
        self == Self::Relu
    }
}

impl Op for Pointwise {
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

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        !self.reads_result()
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        if !self.reads_result() {
            return back.differentiate(dy, |inputs| self.composed(inputs));
        }
        back.give(0, |back| back.output().le(0.)?.where_cond(&dy.zeros_like()?, dy))
    }
}
