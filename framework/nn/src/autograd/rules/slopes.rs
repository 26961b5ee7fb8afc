//! The derivatives of Candle's functions of one element, as kernels and as tensor ops.

use std::f64::consts::FRAC_2_SQRT_PI;

use candle_core::op::{Op, ReduceOp, UnaryOp};
use candle_core::{Result, Tensor};

use crate::backend::cpu::Real;
use crate::backend::cpu::elementwise::combine;
use crate::graph::op_of;
use crate::ops::activation::Pointwise;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unary {
    Neg,
    Exp,
    Log,
    Sin,
    Cos,
    Recip,
    Square,
    Root,
    /// The root of a sum of squares, whose gradient at zero is zero.
    Norm,
    Erf,
    Tanh,
    Power(f64),
    /// One that our own op computes too.
    Activation(Pointwise),
}

impl Unary {
    /// `None` for a function that is flat wherever it has a slope.
    pub fn of(x: &Tensor, kind: UnaryOp) -> Option<Self> {
        Some(match kind {
            UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Sign => return None,
            UnaryOp::Neg => Self::Neg,
            UnaryOp::Exp => Self::Exp,
            UnaryOp::Log => Self::Log,
            UnaryOp::Sin => Self::Sin,
            UnaryOp::Cos => Self::Cos,
            UnaryOp::Abs => Self::Activation(Pointwise::Abs),
            UnaryOp::Recip => Self::Recip,
            UnaryOp::Sqr => Self::Square,
            UnaryOp::Sqrt if is_sum_of_squares(x) => Self::Norm,
            UnaryOp::Sqrt => Self::Root,
            UnaryOp::Gelu => Self::Activation(Pointwise::GeluTanh),
            UnaryOp::GeluErf => Self::Activation(Pointwise::Gelu),
            UnaryOp::Erf => Self::Erf,
            UnaryOp::Relu => Self::Activation(Pointwise::Relu),
            UnaryOp::Silu => Self::Activation(Pointwise::Silu),
            UnaryOp::Tanh => Self::Tanh,
        })
    }

    /// Whether the slope is computed from the function's result, and not from its argument.
    pub fn reads_result(self) -> bool {
        matches!(self, Self::Exp | Self::Recip | Self::Root | Self::Norm | Self::Tanh)
    }

    /// Multiplies `dy` by the slopes at `values`.
    pub fn scale_slice<T: Real>(self, values: &[T], dy: &mut [T]) {
        let two = T::from_f64(2.);
        match self {
            Self::Neg => combine(dy, values, |dy, _| -dy),
            Self::Exp => combine(dy, values, |dy, y| dy * y),
            Self::Log => combine(dy, values, |dy, x| dy / x),
            Self::Sin => combine(dy, values, |dy, x| dy * x.cos()),
            Self::Cos => combine(dy, values, |dy, x| -dy * x.sin()),
            Self::Recip => combine(dy, values, |dy, y| -dy * y * y),
            Self::Square => combine(dy, values, |dy, x| dy * two * x),
            Self::Root => combine(dy, values, |dy, y| dy / (two * y)),
            Self::Norm => {
                combine(dy, values, |dy, y| if y == T::zero() { y } else { dy / (two * y) });
            }
            Self::Erf => {
                combine(dy, values, |dy, x| dy * T::from_f64(FRAC_2_SQRT_PI) * (-x * x).exp());
            }
            Self::Tanh => combine(dy, values, |dy, y| dy * (T::one() - y * y)),
            Self::Power(exponent) => {
                let exponent = T::from_f64(exponent);
                combine(dy, values, |dy, x| dy * exponent * x.powf(exponent - T::one()));
            }
            Self::Activation(function) => function.apply_slopes(values, dy),
        }
    }

    /// [`Self::scale_slice`] on tensors.
    pub fn scale_tensor(self, values: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let x = values;
        let y = values;

        match self {
            Self::Neg => dy.neg(),
            Self::Exp => dy * y,
            Self::Log => dy / x,
            Self::Sin => dy * x.cos()?,
            Self::Cos => dy * x.sin()?.neg()?,

            Self::Recip => dy * y.sqr()?.neg()?,
            Self::Square => dy * (x * 2.)?,
            Self::Root => dy / (y * 2.)?,
            Self::Norm => {
                let is_zero = y.detach().eq(0.)?;
                let divisor = is_zero.where_cond(&y.ones_like()?, &(y * 2.)?)?;
                is_zero.where_cond(&y.zeros_like()?, &(dy / divisor)?)
            }
            Self::Erf => dy * (x.sqr()?.neg()?.exp()? * FRAC_2_SQRT_PI)?,

            Self::Tanh => dy * y.sqr()?.affine(-1., 1.)?,
            Self::Activation(_) => unreachable!("the op is run again, and has its own rule"),
            Self::Power(exponent) => dy * (x.powf(exponent - 1.)? * exponent)?,
        }
    }
}

/// `Tensor::norm` records a square, a sum and a root.
fn is_sum_of_squares(x: &Tensor) -> bool {
    let sum = match op_of(x) {
        Some(Op::Reshape(kept)) => op_of(kept),
        other => other,
    };
    let Some(Op::Reduce(squares, ReduceOp::Sum, _)) = sum else { return false };
    matches!(op_of(squares), Some(Op::Unary(_, UnaryOp::Sqr)))
}
