//! Ops that treat each element by itself.

use candle_core::op::BinaryOp;
use candle_core::{DType, Result, Tensor};

use super::slopes::Unary;
use super::{Flow, saved, try_kernel};
use crate::backend::cpu::Real;
use crate::backend::cpu::elementwise::{combine, combine_two, transform};
use crate::backend::host::{elements, with_slice};
use crate::backend::{dense, widen};
use crate::graph::{Gradient, Inputs, Seed};
use crate::ops::activation;
use crate::runtime::context;

pub fn unary(x: &Tensor, y: &Tensor, function: Unary, Flow { dy, inputs }: Flow) -> Result<()> {
    let values = if function.reads_result() { y } else { x };
    try_kernel!(inputs, x, |T| {
        let dx =
            dy.update_with::<T>(values, |dy, values| function.scale_slice(&values.dense(), dy))?;
        inputs.add(0, dx)
    });
    if let Unary::Activation(function) = function {
        let tensor = context::enable_grad(|| activation::apply("activation", function, x))?;
        return inputs.pull_back(vec![Seed { tensor, gradient: dy }]);
    }
    let values = widen(&saved(inputs, values))?;
    let dx = function.scale_tensor(&values, &widen(&dy.into_tensor())?)?;
    inputs.add(0, Gradient::shared(dx.to_dtype(x.dtype())?))
}

/// Gives `input` the gradient times `factor`.
pub fn scale(input: usize, factor: f64, dy: Gradient, inputs: &mut dyn Inputs) -> Result<()> {
    if factor == 1. || !inputs.wants(input) {
        return inputs.give(input, || Ok(dy));
    }
    try_kernel!(inputs, dy.peek(), |T| {
        let factor = factor as T;
        inputs.add(input, dy.update(|dy| transform(dy, |dy: T| dy * factor))?)
    });
    inputs.give_tensor(input, || dy.into_tensor() * factor)
}

pub fn binary(a: &Tensor, b: &Tensor, kind: BinaryOp, Flow { dy, inputs }: Flow) -> Result<()> {
    for_both(dy, [0, 1], inputs, |input, dy, inputs| {
        let (own, other) = if input == 0 { (a, b) } else { (b, a) };
        let partial = match (kind, input) {
            (BinaryOp::Add, _) | (BinaryOp::Sub, 0) => return inputs.add(input, dy),
            (BinaryOp::Sub, _) => return scale(input, -1., dy, inputs),
            (BinaryOp::Mul, _) => Partial::Factor,
            (BinaryOp::Div, 0) => Partial::Dividend,
            (BinaryOp::Div, _) => Partial::Divisor,
            (BinaryOp::Maximum, _) => Partial::Larger,
            (BinaryOp::Minimum, _) => Partial::Smaller,
        };
        try_kernel!(inputs, own, |T| inputs.add(input, partial.kernel::<T>(own, other, dy)?));
        let wide = |x: &Tensor| widen(&saved(inputs, x));
        let dx = partial.composed(&wide(own)?, &wide(other)?, &widen(&dy.into_tensor())?)?;
        inputs.add(input, Gradient::shared(dx.to_dtype(own.dtype())?))
    })
}

/// Runs `rule` for those of two inputs that are wanted. The last one gets the gradient to itself, and
/// so can reuse its memory.
fn for_both(
    dy: Gradient,
    [first, second]: [usize; 2],
    inputs: &mut dyn Inputs,
    rule: impl Fn(usize, Gradient, &mut dyn Inputs) -> Result<()>,
) -> Result<()> {
    if !inputs.wants(second) {
        return if inputs.wants(first) { rule(first, dy, inputs) } else { Ok(()) };
    }
    if inputs.wants(first) {
        rule(first, dy.clone(), inputs)?;
    }
    rule(second, dy, inputs)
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
    fn kernel<T: Real>(self, own: &Tensor, other: &Tensor, dy: Gradient) -> Result<Gradient> {
        let other = dense(other, T::DTYPE)?;
        let other = &*elements::<T>(&other)?;
        let share = |dy: T, loses: bool, ties: bool| match (loses, ties) {
            (true, _) => T::zero(),
            (_, true) => dy * T::from_f64(0.5),
            _ => dy,
        };
        match self {
            Self::Factor => return dy.update::<T>(|dy| combine(dy, other, |dy, b| dy * b)),
            Self::Dividend => return dy.update::<T>(|dy| combine(dy, other, |dy, b| dy / b)),
            _ => {}
        }
        let own = dense(own, T::DTYPE)?;
        let own = &*elements::<T>(&own)?;
        dy.update(|dy| match self {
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
pub fn select(condition: &Tensor, Flow { dy, inputs }: Flow) -> Result<()> {
    let condition = condition.detach();
    for_both(dy, [1, 2], inputs, |input, dy, inputs| {
        let is_chosen_by = input == 1;
        try_kernel!(inputs, dy.peek(), |T| {
            let is_flags = condition.dtype() == DType::U8;
            let flags = if is_flags { condition.clone() } else { condition.ne(0i64)? };
            let keep = |dy: T, flag: u8| if (flag != 0) == is_chosen_by { dy } else { 0. };
            inputs
                .add(input, with_slice(&flags, |flags| dy.update(|dy| combine(dy, flags, keep)))??)
        });
        let dy = dy.into_tensor();
        let zeros = dy.zeros_like()?;
        inputs.give_tensor(input, || match is_chosen_by {
            true => condition.where_cond(&dy, &zeros),
            false => condition.where_cond(&zeros, &dy),
        })
    })
}
