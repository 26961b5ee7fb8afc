//! Ops that treat each element by itself.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{DType, Result, Tensor};

use super::{Flow, saved, try_kernel};
use crate::backend::cpu::elementwise::{combine, transform};
use crate::backend::host::with_slice;
use crate::backend::widen;
use crate::graph::{Gradient, Inputs, Seed, op_of};
use crate::ops::activation::{self, Pointwise};
use crate::ops::binary::{Operator, Partial};
use crate::runtime::context;

/// Ours of the same meaning, or `None` for a function that is flat wherever it has a slope.
pub fn function_of(kind: UnaryOp) -> Option<Pointwise> {
    Some(match kind {
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Sign => return None,
        UnaryOp::Neg => Pointwise::NEGATION,
        UnaryOp::Exp => Pointwise::Exp,
        UnaryOp::Log => Pointwise::Log,
        UnaryOp::Sin => Pointwise::Sin,
        UnaryOp::Cos => Pointwise::Cos,
        UnaryOp::Abs => Pointwise::Abs,
        UnaryOp::Recip => Pointwise::Recip,
        UnaryOp::Sqr => Pointwise::SQUARE,
        UnaryOp::Sqrt => Pointwise::Sqrt,
        UnaryOp::Gelu => Pointwise::GeluTanh,
        UnaryOp::GeluErf => Pointwise::Gelu,
        UnaryOp::Erf => Pointwise::Erf,
        UnaryOp::Relu => Pointwise::Relu,
        UnaryOp::Silu => Pointwise::Silu,
        UnaryOp::Tanh => Pointwise::Tanh,
    })
}

pub fn unary(x: &Tensor, y: &Tensor, function: Pointwise, Flow { dy, inputs }: Flow) -> Result<()> {
    // Candle's ReLU makes a zero of a NaN, whose gradient must go on.
    let values = if function.reads_result() && function != Pointwise::Relu { y } else { x };
    try_kernel!(inputs, x, |T| {
        let dx =
            dy.update_with::<T>(values, |dy, values| function.apply_slopes(&values.dense(), dy))?;
        inputs.add(0, dx)
    });
    if matches!(
        function,
        Pointwise::Abs
            | Pointwise::Relu
            | Pointwise::Silu
            | Pointwise::Gelu
            | Pointwise::GeluTanh
            | Pointwise::Elu { .. }
    ) {
        // Our op is run again, and has its own rule.
        let tensor = context::enable_grad(|| activation::apply("activation", function, x))?;
        return inputs.pull_back(vec![Seed { tensor, gradient: dy }]);
    }
    let (values, dy) = (|| widen(&saved(inputs, values)), widen(&dy.into_tensor())?);
    let dx = function.chain_tensors(values, &dy)?;
    inputs.add(0, Gradient::shared(dx.expect("it has a slope of its own").to_dtype(x.dtype())?))
}

/// `Tensor::norm` records a square, a sum and a root.
pub fn is_sum_of_squares(x: &Tensor) -> bool {
    let sum = match op_of(x) {
        Some(Op::Reshape(kept)) => op_of(kept),
        other => other,
    };
    let Some(Op::Reduce(squares, ReduceOp::Sum, _)) = sum else { return false };
    matches!(op_of(squares), Some(Op::Unary(_, UnaryOp::Sqr)))
}

/// The root `y` of a sum of squares, whose gradient at zero is zero.
pub fn norm(y: &Tensor, Flow { dy, inputs }: Flow) -> Result<()> {
    let (roots, dy) = (widen(&saved(inputs, y))?, widen(&dy.into_tensor())?);
    let is_zero = roots.detach().eq(0.)?;
    let divisor = is_zero.where_cond(&roots.ones_like()?, &(&roots * 2.)?)?;
    let dx = is_zero.where_cond(&roots.zeros_like()?, &(dy / divisor)?)?;
    inputs.add(0, Gradient::shared(dx.to_dtype(y.dtype())?))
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
    let operator = match kind {
        BinaryOp::Add => Operator::Add,
        BinaryOp::Sub => Operator::Sub,
        BinaryOp::Mul => Operator::Mul,
        BinaryOp::Div => Operator::Div,
        BinaryOp::Maximum => Operator::Maximum,
        BinaryOp::Minimum => Operator::Minimum,
    };
    for_both(dy, [0, 1], inputs, |input, dy, inputs| {
        let (own, other) = if input == 0 { (a, b) } else { (b, a) };
        let partial = match operator.partial(input) {
            Partial::Term => return inputs.add(input, dy),
            Partial::Subtrahend => return scale(input, -1., dy, inputs),
            partial => partial,
        };
        try_kernel!(inputs, own, |T| {
            inputs.add(input, partial.scale::<T>(&|| Ok(own.clone()), &|| Ok(other.clone()), dy)?)
        });
        let (wide, dy) = (|x: &Tensor| widen(&saved(inputs, x)), widen(&dy.into_tensor())?);
        let dx = partial.composed(&|| wide(own), &|| wide(other), &dy)?;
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
