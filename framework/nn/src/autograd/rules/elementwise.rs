//! Ops that treat each element by itself.

use candle_core::op::BinaryOp;
use candle_core::{DType, Result, Tensor};

use super::slopes::Unary;
use super::{saved, try_kernel};
use crate::data::Data;
use crate::graph::{Gradient, Inputs};
use crate::kernels::elementwise::{combine, combine_two, transform};
use crate::kernels::simd::Real;
use crate::op::widen;

pub(super) fn unary(
    x: &Tensor,
    y: &Tensor,
    function: Unary,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    let values = if function.reads_result() { y } else { x };
    try_kernel!(inputs, x, |T| {
        let dx = gradient
            .update_with::<T>(values, |dy, values| function.scale_slice(&values.dense(), dy))?;
        inputs.add(0, dx)
    });
    let values = widen(&saved(inputs, values))?;
    let dx = function.scale_tensor(&values, &widen(&gradient.into_tensor())?)?;
    inputs.add(0, Gradient::shared(dx.to_dtype(x.dtype())?))
}

/// Gives `input` the gradient times `factor`.
pub(super) fn scale(
    input: usize,
    factor: f64,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    if factor == 1. || !inputs.wants(input) {
        return inputs.give(input, || Ok(gradient));
    }
    try_kernel!(inputs, gradient.peek(), |T| {
        let factor = factor as T;
        inputs.add(input, gradient.update(|dy| transform(dy, |dy: T| dy * factor))?)
    });
    inputs.give_tensor(input, || gradient.into_tensor() * factor)
}

pub(super) fn binary(
    a: &Tensor,
    b: &Tensor,
    kind: BinaryOp,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    for_both(gradient, [0, 1], inputs, |input, gradient, inputs| {
        let (own, other) = if input == 0 { (a, b) } else { (b, a) };
        let partial = match (kind, input) {
            (BinaryOp::Add, _) | (BinaryOp::Sub, 0) => return inputs.add(input, gradient),
            (BinaryOp::Sub, _) => return scale(input, -1., gradient, inputs),
            (BinaryOp::Mul, _) => Partial::Factor,
            (BinaryOp::Div, 0) => Partial::Dividend,
            (BinaryOp::Div, _) => Partial::Divisor,
            (BinaryOp::Maximum, _) => Partial::Larger,
            (BinaryOp::Minimum, _) => Partial::Smaller,
        };
        try_kernel!(inputs, own, |T| inputs.add(input, partial.kernel::<T>(own, other, gradient)?));
        let wide = |x: &Tensor| widen(&saved(inputs, x));
        let dx = partial.composed(&wide(own)?, &wide(other)?, &widen(&gradient.into_tensor())?)?;
        inputs.add(input, Gradient::shared(dx.to_dtype(own.dtype())?))
    })
}

/// Runs `rule` for those of two inputs that are wanted. The last one gets the gradient to itself, and
/// so can reuse its memory.
fn for_both(
    gradient: Gradient,
    [first, second]: [usize; 2],
    inputs: &mut dyn Inputs,
    rule: impl Fn(usize, Gradient, &mut dyn Inputs) -> Result<()>,
) -> Result<()> {
    if !inputs.wants(second) {
        return if inputs.wants(first) { rule(first, gradient, inputs) } else { Ok(()) };
    }
    if inputs.wants(first) {
        rule(first, gradient.clone(), inputs)?;
    }
    rule(second, gradient, inputs)
}

/// The part that an operand has in a binary op.
#[derive(Clone, Copy)]
enum Partial {
    Factor,
    Dividend,
    Divisor,
    /// Of a maximum. Equal operands get half of the gradient each.
    Larger,
    Smaller,
}

impl Partial {
    fn kernel<T: Real>(self, own: &Tensor, other: &Tensor, gradient: Gradient) -> Result<Gradient> {
        let other = Data::<T>::of(other)?;
        let other = &*other.read();
        let share = |dy: T, loses: bool, ties: bool| match (loses, ties) {
            (true, _) => T::zero(),
            (_, true) => dy * T::from_f64(0.5),
            _ => dy,
        };
        match self {
            Self::Factor => return gradient.update::<T>(|dy| combine(dy, other, |dy, b| dy * b)),
            Self::Dividend => return gradient.update::<T>(|dy| combine(dy, other, |dy, b| dy / b)),
            _ => {}
        }
        let own = Data::<T>::of(own)?;
        let own = &*own.read();
        gradient.update(|dy| match self {
            Self::Larger => combine_two(dy, own, other, |dy, a, b| share(dy, a < b, a == b)),
            Self::Smaller => combine_two(dy, own, other, |dy, a, b| share(dy, a > b, a == b)),
            _ => combine_two(dy, own, other, |dy, divisor, a| -dy * (a / divisor / divisor)),
        })
    }

    fn composed(self, own: &Tensor, other: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let share = |loses: Tensor| {
            let tied = own.detach().eq(other)?.where_cond(&(dy * 0.5)?, dy)?;
            loses.where_cond(&dy.zeros_like()?, &tied)
        };
        match self {
            Self::Factor => dy * other,
            Self::Dividend => dy / other,
            Self::Divisor => dy * ((other / own)? / own)?.neg()?,
            Self::Larger => share(own.detach().lt(other)?),
            Self::Smaller => share(own.detach().gt(other)?),
        }
    }
}

/// `where_cond`, whose inputs 1 and 2 are its values for true and for false.
pub(super) fn select(
    condition: &Tensor,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    let condition = condition.detach();
    for_both(gradient, [1, 2], inputs, |input, gradient, inputs| {
        let is_chosen_by = input == 1;
        try_kernel!(inputs, gradient.peek(), |T| {
            let flags = match condition.dtype() {
                DType::U8 => Data::<u8>::of(&condition)?,
                _ => Data::<u8>::of(&condition.ne(0i64)?)?,
            };
            let keep = |dy: T, flag: u8| if (flag != 0) == is_chosen_by { dy } else { 0. };
            inputs.add(input, gradient.update(|dy| combine(dy, &flags.read(), keep))?)
        });
        let dy = gradient.into_tensor();
        let zeros = dy.zeros_like()?;
        inputs.give_tensor(input, || match is_chosen_by {
            true => condition.where_cond(&dy, &zeros),
            false => condition.where_cond(&zeros, &dy),
        })
    })
}
