//! Arithmetic on two tensors, which broadcast as they do in PyTorch.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use super::sum::sum_to;
use crate::ops::prelude::*;

/// `a + b`. Unlike `+`, it keeps neither for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    run("add", Operator::Add, a, b)
}

/// `a - b`.
pub fn sub(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    run("sub", Operator::Sub, a, b)
}

/// `a · b`, element by element.
pub fn mul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    run("mul", Operator::Mul, a, b)
}

/// `a / b`.
pub fn div(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    run("div", Operator::Div, a, b)
}

/// The larger of each two elements. Equal ones get half of the gradient each; a NaN wins.
pub fn maximum(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    run("maximum", Operator::Maximum, a, b)
}

/// The smaller of each two elements, with the rules of [`maximum`].
pub fn minimum(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    run("minimum", Operator::Minimum, a, b)
}

fn run(name: &'static str, operator: Operator, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let Ok(shape) = a.shape().broadcast_shape_binary_op(b.shape(), name) else {
        bail!("{name}: {:?} and {:?} do not broadcast to one shape", a.dims(), b.dims())
    };
    driver::run(name, Binary { operator, shape }, [a, b])
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    Maximum,
    Minimum,
}

/// The derivative of an operator by one of its operands.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Partial {
    Term,
    Subtrahend,
    Factor,
    Dividend,
    Divisor,
    /// Of a maximum.
    Larger,
    Smaller,
}

impl Operator {
    pub fn partial(self, input: usize) -> Partial {
        match (self, input) {
            (Self::Add, _) | (Self::Sub, 0) => Partial::Term,
            (Self::Sub, _) => Partial::Subtrahend,
            (Self::Mul, _) => Partial::Factor,
            (Self::Div, 0) => Partial::Dividend,
            (Self::Div, _) => Partial::Divisor,
            (Self::Maximum, _) => Partial::Larger,
            (Self::Minimum, _) => Partial::Smaller,
        }
    }
}

/// An operand, for a derivative that depends on it.
pub(crate) type Fetch<'a> = &'a dyn Fn() -> Result<Tensor>;

impl Partial {
    fn reads_own(self) -> bool {
        matches!(self, Self::Divisor | Self::Larger | Self::Smaller)
    }

    fn reads_other(self) -> bool {
        !matches!(self, Self::Term | Self::Subtrahend)
    }

    /// `dy` times this derivative, in ops that can be differentiated again.
    pub fn composed(self, own: Fetch, other: Fetch, dy: &Tensor) -> Result<Tensor> {
        match self {
            Self::Term => Ok(dy.clone()),
            Self::Subtrahend => dy.neg(),
            Self::Factor => mul(dy, &other()?),
            Self::Dividend => div(dy, &other()?),
            Self::Divisor => {
                let own = own()?;
                mul(dy, &div(&div(&other()?, &own)?, &own)?.neg()?)
            }
            Self::Larger | Self::Smaller => {
                let (own, other) = (own()?.detach(), other()?.detach());
                let (low, high) = if self == Self::Larger { (own, other) } else { (other, own) };
                let tied = low.broadcast_eq(&high)?.where_cond(&(dy * 0.5)?, dy)?;
                low.broadcast_lt(&high)?.where_cond(&dy.zeros_like()?, &tied)
            }
        }
    }
}

struct Binary {
    operator: Operator,
    /// Of the result.
    shape: Shape,
}

impl Op for Binary {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (a, b) = (inputs[0], inputs[1]);
        // Candle's maximum drops a NaN on one side, which our checks refuse. So it is shown none.
        let with_nans = |pick: fn(&Tensor, &Tensor) -> Result<Tensor>| {
            let (a_is_nan, b_is_nan) = (a.detach().ne(&a.detach())?, b.detach().ne(&b.detach())?);
            let picked = pick(
                &a_is_nan.where_cond(&a.zeros_like()?, a)?,
                &b_is_nan.where_cond(&b.zeros_like()?, b)?,
            )?;
            a_is_nan.broadcast_maximum(&b_is_nan)?.where_cond(&a.broadcast_add(b)?, &picked)
        };
        match self.operator {
            Operator::Add => a.broadcast_add(b),
            Operator::Sub => a.broadcast_sub(b),
            Operator::Mul => a.broadcast_mul(b),
            Operator::Div => a.broadcast_div(b),
            Operator::Maximum => with_nans(Tensor::broadcast_maximum),
            Operator::Minimum => with_nans(Tensor::broadcast_minimum),
        }
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.shape.clone()
    }

    fn keeps(&self, input: usize, wanted: &Wanted) -> bool {
        (wanted.has(input) && self.operator.partial(input).reads_own())
            || (wanted.has(1 - input) && self.operator.partial(1 - input).reads_other())
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        for input in [1, 0] {
            back.give(input, |back| {
                let (own, other) = (|| back.input(input), || back.input(1 - input));
                sum_to(&self.operator.partial(input).composed(&own, &other, dy)?, back.shape(input))
            })?;
        }
        Ok(())
    }
}
