//! Functions of one element. No activation overflows for a finite input, and all pass a NaN on. At a kink, the slope
//! is PyTorch's.

pub(super) mod cpu;
pub(super) mod cuda;
pub(super) mod functions;
#[cfg(test)]
mod tests;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::binary::{div, mul};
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
    Elu {
        alpha: f64,
        scale: f64,
    },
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
    Exp,
    Log,
    Sin,
    Cos,
    Erf,
    Sqrt,
    Recip,
    Power(f64),
    Affine {
        factor: f64,
        term: f64,
    },
    /// `square` · x² + `linear` · x + `constant`.
    Parabola {
        square: f64,
        linear: f64,
        constant: f64,
    },
    Clamp {
        min: f64,
        max: f64,
    },
}

pub(crate) fn apply(name: &'static str, function: Pointwise, x: &Tensor) -> Result<Tensor> {
    driver::run(name, function, [x])
}

impl Pointwise {
    pub const SQUARE: Self = Self::Parabola { square: 1., linear: 0., constant: 0. };

    /// Adding -0 keeps the sign of a zero.
    pub const NEGATION: Self = Self::Affine { factor: -1., term: -0. };

    /// Whether its slope is computed from its result. The input can then be freed, and is not evaluated again.
    pub fn reads_result(self) -> bool {
        matches!(
            self,
            Self::Relu | Self::Sigmoid | Self::Tanh | Self::Exp | Self::Sqrt | Self::Recip
        )
    }

    /// `dy` times the slopes, in ops that can be differentiated again. `values` gives the results if it
    /// [reads those](Self::reads_result), and else the inputs.
    ///
    /// `None` for an activation whose slope comes from its composed form.
    pub fn chain_tensors(
        self,
        values: impl FnOnce() -> Result<Tensor>,
        dy: &Tensor,
    ) -> Result<Option<Tensor>> {
        let of = |function, x: &Tensor| apply("slope", function, x);
        let times = |factor, x: &Tensor| of(Self::Affine { factor, term: 0. }, x);
        let parabola = |square, linear, constant| Self::Parabola { square, linear, constant };
        let slopes = match self {
            Self::Relu => return values()?.le(0.)?.where_cond(&dy.zeros_like()?, dy).map(Some),
            Self::Clamp { min, max } => {
                let x = values()?.detach();
                return (x.ge(min)? * x.le(max)?)?.where_cond(dy, &dy.zeros_like()?).map(Some);
            }
            Self::Affine { factor, .. } => return times(factor, dy).map(Some),
            Self::Power(0.) => return dy.zeros_like().map(Some),
            Self::Log => return div(dy, &values()?).map(Some),
            Self::Sqrt => return div(dy, &times(2., &values()?)?).map(Some),
            Self::Exp => values()?,
            Self::Sigmoid => of(parabola(-1., 1., 0.), &values()?)?,
            Self::Tanh => of(parabola(-1., 0., 1.), &values()?)?,
            Self::Recip => of(parabola(-1., 0., 0.), &values()?)?,
            Self::Sin => of(Self::Cos, &values()?)?,
            Self::Cos => times(-1., &of(Self::Sin, &values()?)?)?,
            Self::Erf => {
                times(FRAC_2_SQRT_PI, &of(Self::Exp, &of(parabola(-1., 0., 0.), &values()?)?)?)?
            }
            Self::Power(exponent) => times(exponent, &of(Self::Power(exponent - 1.), &values()?)?)?,
            Self::Parabola { square, linear, .. } => {
                of(Self::Affine { factor: 2. * square, term: linear }, &values()?)?
            }
            _ => return Ok(None),
        };
        mul(dy, &slopes).map(Some)
    }
}

impl Op for Pointwise {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let (zeros, not_positive) = (|| x.zeros_like(), || x.le(0.));
        let of = |function: Self, x: &Tensor| function.composed(&[x]);
        match *self {
            Self::Relu => not_positive()?.where_cond(&zeros()?, x),
            Self::Relu2 => of(Self::Relu, x)?.sqr(),
            Self::Relu6 => x.ge(6.)?.where_cond(&(zeros()? + 6.)?, &of(Self::Relu, x)?),
            Self::LeakyRelu(slope) => not_positive()?.where_cond(&(x * slope)?, x),
            Self::Elu { alpha, scale } => {
                let below =
                    not_positive()?.where_cond(x, &zeros()?)?.exp()?.affine(alpha, -alpha)?;
                not_positive()?.where_cond(&below, x)? * scale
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
                let minus_abs = not_positive()?.where_cond(x, &x.neg()?)?;
                of(Self::Relu, x)? + (minus_abs.exp()? + 1.)?.log()?
            }
            Self::Abs => of(Self::Relu, x)? + of(Self::Relu, &x.neg()?)?,
            Self::Huber(delta) => {
                let is_inside = x.detach().abs()?.le(delta)?;
                let outside = not_positive()?.to_dtype(x.dtype())?.affine(-2. * delta, delta)?;
                let slope = is_inside.where_cond(x, &outside)?;
                &slope * (x - (&slope * 0.5)?)?
            }
            Self::Exp => x.exp(),
            Self::Log => x.log(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Erf => x.erf(),
            Self::Sqrt => x.sqrt(),
            Self::Recip => x.recip(),
            Self::Power(exponent) => x.powf(exponent),
            Self::Affine { factor, term } => x.affine(factor, term),
            Self::SQUARE => x.sqr(),
            Self::Parabola { square, linear: 0., constant } => x.sqr()?.affine(square, constant),
            Self::Parabola { square, linear, constant } => {
                (x * x.affine(square, linear)?)? + constant
            }
            Self::Clamp { min, max } => {
                let raised = x.lt(min)?.where_cond(&(zeros()? + min)?, x)?;
                raised.gt(max)?.where_cond(&(zeros()? + max)?, &raised)
            }
        }
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        !self.reads_result() && !matches!(self, Self::Affine { .. })
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        let values = || match self {
            // Only their signs count.
            Self::Relu => Ok(back.output().clone()),
            _ if self.reads_result() => back.result(),
            _ => back.input(0),
        };
        match self.chain_tensors(values, dy)? {
            Some(dx) => back.give(0, |_| Ok(dx)),
            None => back.differentiate(dy, |inputs| self.composed(inputs)),
        }
    }
}
