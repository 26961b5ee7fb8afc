//! Functions of one element, and their derivatives. At a kink they take PyTorch's choice.

use super::simd::{Real, Simd, Vector, simd, spans};
use super::unfilled;
use crate::parallel;

/// The tanh form of GELU is x · σ(linear · x + cubic · x³). The linear factor is 2 · √(2/π).
pub(crate) const GELU_LINEAR: f64 = 1.595_769_121_605_730_8;
pub(crate) const GELU_CUBIC: f64 = GELU_LINEAR * 0.044_715;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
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

/// Runs the body with `$f` bound to a constant for the common functions, whose loops then have no
/// branch.
macro_rules! specialised {
    ($function:expr, |$f:ident| $body:expr) => {
        match $function {
            Function::Relu => specialised!(@ Function::Relu, $f, $body),
            Function::Gelu => specialised!(@ Function::Gelu, $f, $body),
            Function::GeluTanh => specialised!(@ Function::GeluTanh, $f, $body),
            Function::Silu => specialised!(@ Function::Silu, $f, $body),
            $f => $body,
        }
    };
    (@ $constant:expr, $f:ident, $body:expr) => {{
        let $f = $constant;
        $body
    }};
}

impl Function {
    fn task_len(self, len: usize) -> usize {
        parallel::items_per_task(len, if self == Self::Relu { 1 } else { 4 })
    }

    pub fn forward<T: Real>(self, x: &[T]) -> Vec<T> {
        let mut y = unfilled(x.len());
        let chunk = self.task_len(x.len());
        parallel::for_each_part(x.chunks(chunk).zip(y.chunks_mut(chunk)), |(x, y)| {
            simd!(T, |s| specialised!(self, |f| {
                spans!(s, T, x.len(), |at| at.store(y, f.value_and_slope(at.stream(x)).0));
            }));
        });
        y
    }

    /// Turns the output's gradient into the input's.
    pub fn backward<T: Real>(self, x: &[T], dy: &mut [T]) {
        let chunk = self.task_len(x.len());
        parallel::for_each_part(x.chunks(chunk).zip(dy.chunks_mut(chunk)), |(x, dy)| {
            simd!(T, |s| specialised!(self, |f| {
                spans!(s, T, x.len(), |at| at.store(dy, f.chain(at.stream(x), at.stream(dy))));
            }));
        });
    }

    /// `f(gate) · x`.
    pub fn gate<T: Real>(self, gate: &[T], x: &[T]) -> Vec<T> {
        let mut y = unfilled(x.len());
        let chunk = self.task_len(x.len());
        let inputs = gate.chunks(chunk).zip(x.chunks(chunk));
        parallel::for_each_part(inputs.zip(y.chunks_mut(chunk)), |((gate, x), y)| {
            simd!(T, |s| specialised!(self, |f| spans!(s, T, x.len(), |at| {
                at.store(y, f.value_and_slope(at.stream(gate)).0 * at.stream(x));
            })));
        });
        y
    }

    /// Turns the gradient of [`Self::gate`] into the gate's, and returns that of `x`.
    pub fn gate_backward<T: Real>(self, gate: &[T], x: &[T], dy: &mut [T]) -> Vec<T> {
        let mut dx = unfilled(x.len());
        let chunk = self.task_len(x.len());
        let inputs = gate.chunks(chunk).zip(x.chunks(chunk));
        let outputs = dy.chunks_mut(chunk).zip(dx.chunks_mut(chunk));
        parallel::for_each_part(inputs.zip(outputs), |((gate, x), (dy, dx))| {
            simd!(T, |s| specialised!(self, |f| spans!(s, T, x.len(), |at| {
                let (value, slope) = f.value_and_slope(at.stream(gate));
                let gradient = at.stream(dy);
                at.store(dx, gradient * value);
                at.store(dy, gradient * slope * at.stream(x));
            })));
        });
        dx
    }

    #[inline(always)]
    fn chain<T: Real, S: Simd>(self, x: Vector<T, S>, dy: Vector<T, S>) -> Vector<T, S> {
        match self {
            // As in PyTorch it stops an infinite gradient too, such as that of a root at zero.
            Self::Relu => dy.where_positive(x),
            _ => dy * self.value_and_slope(x).1,
        }
    }

    #[inline(always)]
    fn value_and_slope<T: Real, S: Simd>(self, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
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
                (
                    not_positive.select(below, x) * scale,
                    not_positive.select(below + alpha, one) * scale,
                )
            }
            Self::Gelu => {
                let (cdf, pdf) = x.normal_cdf_and_pdf();
                (x * cdf, x.mul_add(pdf, cdf))
            }
            Self::GeluTanh => {
                let linear = GELU_LINEAR;
                let cubic = GELU_CUBIC;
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
                let slope = x
                    .abs()
                    .le(x.of(delta))
                    .select(x, not_positive.select(x.of(-delta), x.of(delta)));
                (slope * (x - slope * 0.5), slope)
            }
        }
    }
}

/// `x` clamped to `0..=top`, and its slope.
#[inline(always)]
fn ramp<T: Real, S: Simd>(x: Vector<T, S>, top: f64) -> (Vector<T, S>, Vector<T, S>) {
    let is_above = x.of(top).le(x);
    (
        is_above.select(x.of(top), x.where_positive(x)),
        is_above.select(x.of(0.), x.of(1.).where_positive(x)),
    )
}

#[inline(always)]
fn softplus<T: Real, S: Simd>(x: Vector<T, S>) -> Vector<T, S> {
    x.where_positive(x) + (-x.abs()).exp_of_negative().ln_1p_of_fraction()
}
