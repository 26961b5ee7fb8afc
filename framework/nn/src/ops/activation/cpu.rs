//! The functions and their slopes on vectors.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::{GELU_CUBIC, GELU_LINEAR, Pointwise};
use crate::ops::prelude::cpu::*;

/// Runs the body with `$f` bound to a constant for the common functions, whose loops then have no
/// branch.
macro_rules! specialised {
    ($function:expr, |$f:ident| $body:expr) => {
        match $function {
            Pointwise::Relu => specialised!(@ Pointwise::Relu, $f, $body),
            Pointwise::Gelu => specialised!(@ Pointwise::Gelu, $f, $body),
            Pointwise::GeluTanh => specialised!(@ Pointwise::GeluTanh, $f, $body),
            Pointwise::Silu => specialised!(@ Pointwise::Silu, $f, $body),
            Pointwise::Tanh => specialised!(@ Pointwise::Tanh, $f, $body),
            $f => $body,
        }
    };
    (@ $constant:expr, $f:ident, $body:expr) => {{
        let $f = $constant;
        $body
    }};
}

pub(in crate::ops) use specialised;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Pointwise {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        if self.reads_result() {
            call.keep_output();
        }
        let x = &*call.read(0)?;
        let mut y = unfilled(x.len());
        for_row_runs(&mut y, (1, self.cost()), |first, y| {
            let x = &x[first..];
            simd!(T, |s| specialised!(*self, |f| {
                spans!(s, T, y.len(), |at| at.store(y, f.value(at.stream(x))));
            }));
        });
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        if let Self::Affine { factor, .. } = *self {
            let factor = T::from_f64(factor);
            return back
                .pass_on(0, || dy.update(|dy| elementwise::transform(dy, |dy: T| dy * factor)));
        }
        let values = widen(if self.reads_result() { back.output() } else { back.tensor(0) })?;
        back.pass_on(0, || dy.update_with::<T>(&values, |dy, x| self.apply_slopes(&x.dense(), dy)))
    }
}

impl Pointwise {
    /// For each element, in elementwise operations.
    pub(in crate::ops) fn cost(self) -> usize {
        match self {
            Self::Relu
            | Self::Abs
            | Self::Clamp { .. }
            | Self::Affine { .. }
            | Self::Parabola { .. } => 1,
            _ => 4,
        }
    }

    /// Turns the output's gradient into the input's. `x` is the result if it [reads that](Self::reads_result).
    pub fn apply_slopes<T: Real>(self, x: &[T], dy: &mut [T]) {
        for_row_runs(dy, (1, self.cost()), |first, dy| {
            let x = &x[first..];
            simd!(T, |s| specialised!(self, |f| {
                spans!(s, T, dy.len(), |at| at.store(dy, f.chain(at.stream(x), at.stream(dy))));
            }));
        });
    }

    #[inline(always)]
    fn chain<T: Real, S: Simd>(self, x: Vector<T, S>, dy: Vector<T, S>) -> Vector<T, S> {
        match self {
            // As in PyTorch it stops an infinite gradient too, such as that of a root at zero.
            Self::Relu => dy.where_positive(x),
            Self::Sigmoid => dy * (x * (x.of(1.) - x)),
            Self::Tanh => dy * (-x).mul_add(x, x.of(1.)),
            Self::Exp => dy * x,
            Self::Sqrt => dy / (x * 2.),
            Self::Recip => -dy * x * x,
            Self::Log => dy / x,
            Self::Sin => dy * x.cos(),
            Self::Cos => -dy * x.sin(),
            Self::Erf => dy * (-x * x).exp_of_negative() * FRAC_2_SQRT_PI,
            Self::Power(0.) => x.of(0.),
            Self::Power(exponent) => dy * x.powf(exponent - 1.) * exponent,
            Self::Affine { factor, .. } => dy * factor,
            Self::Parabola { square, linear, .. } => {
                dy * x.mul_add(x.of(2. * square), x.of(linear))
            }
            Self::Clamp { min, max } => {
                x.of(min).le(x).select(x.le(x.of(max)).select(dy, x.of(0.)), x.of(0.))
            }
            _ => dy * self.value_and_slope(x).1,
        }
    }

    #[inline(always)]
    fn value<T: Real, S: Simd>(self, x: Vector<T, S>) -> Vector<T, S> {
        match self {
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Erf => x.erf(),
            Self::Sqrt => x.sqrt(),
            Self::Recip => x.of(1.) / x,
            Self::Power(exponent) => x.powf(exponent),
            Self::Affine { factor, term } => x * factor + term,
            Self::Parabola { square, linear, constant } => {
                x.mul_add(x.mul_add(x.of(square), x.of(linear)), x.of(constant))
            }
            Self::Clamp { min, max } => x.clamp(min, max),
            _ => self.value_and_slope(x).0,
        }
    }

    /// For an activation.
    #[inline(always)]
    pub(in crate::ops) fn value_and_slope<T: Real, S: Simd>(
        self,
        x: Vector<T, S>,
    ) -> (Vector<T, S>, Vector<T, S>) {
        let zero = x.of(0.);
        let one = x.of(1.);
        let positive_part = x.where_positive(x);
        let not_positive = x.le(zero);
        match self {
            Self::Relu => (positive_part, one.where_positive(x)),
            Self::Relu2 => (positive_part * positive_part, positive_part * 2.),
            Self::Relu6 => ramp(x, 6.),
            Self::LeakyRelu(slope) => {
                (not_positive.select(x * slope, x), not_positive.select(x.of(slope), one))
            }
            Self::Elu { alpha, scale } => {
                let below = (-x.abs()).exp_m1_of_negative() * alpha;
                let slope = not_positive.select(below + alpha, one);
                (not_positive.select(below, x) * scale, slope * scale)
            }
            Self::Gelu => {
                let (cdf, pdf) = x.normal_cdf_and_pdf();
                (x * cdf, x.mul_add(pdf, cdf))
            }
            Self::GeluTanh => {
                let (linear, cubic) = (GELU_LINEAR, GELU_CUBIC);
                let (gate, rest) = (x * (x * x).mul_add(x.of(cubic), x.of(linear))).sigmoids();
                let growth = (x * x).mul_add(x.of(3. * cubic), x.of(linear));
                (x * gate, (x * gate * rest).mul_add(growth, gate))
            }
            Self::Silu => {
                let (gate, rest) = x.sigmoids();
                (x * gate, (x * gate).mul_add(rest, gate))
            }
            Self::Sigmoid => {
                let (gate, rest) = x.sigmoids();
                (gate, gate * rest)
            }
            Self::Tanh => (x.tanh(), one - x.tanh() * x.tanh()),
            Self::HardSigmoid => {
                let (value, slope) = ramp(x + 3., 6.);
                (value / 6., slope / 6.)
            }
            Self::HardSwish => {
                let (value, slope) = ramp(x + 3., 6.);
                (x * value / 6., x.mul_add(slope, value) / 6.)
            }
            Self::Mish => {
                let gate = softplus(x).tanh();
                (x * gate, (x * x.sigmoids().0).mul_add(one - gate * gate, gate))
            }
            Self::Softplus => (softplus(x), x.sigmoids().0),
            Self::Abs => (x.abs(), one.where_positive(x) - one.where_positive(-x)),
            Self::Huber(delta) => {
                let outside = not_positive.select(x.of(-delta), x.of(delta));
                let slope = x.abs().le(x.of(delta)).select(x, outside);
                (slope * (x - slope * 0.5), slope)
            }
            _ => unreachable!("{self:?} is no activation"),
        }
    }
}

/// `x` clamped to `0..=top`, and its slope.
#[inline(always)]
fn ramp<T: Real, S: Simd>(x: Vector<T, S>, top: f64) -> (Vector<T, S>, Vector<T, S>) {
    let is_above = x.of(top).le(x);
    let slope = is_above.select(x.of(0.), x.of(1.).where_positive(x));
    (is_above.select(x.of(top), x.where_positive(x)), slope)
}

#[inline(always)]
fn softplus<T: Real, S: Simd>(x: Vector<T, S>) -> Vector<T, S> {
    x.where_positive(x) + (-x.abs()).exp_of_negative().ln_1p_of_fraction()
}
