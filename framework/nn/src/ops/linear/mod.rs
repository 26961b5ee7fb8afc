//! The product with a weight, the bias, and on CUDA an adapter's term, a residual or the activation that follows them.

mod cpu;
mod cuda;
mod padded;
#[cfg(test)]
mod tests;

use self::padded::Padded;
use super::activation::Pointwise;
use super::matmul::{Factor, Products};
use crate::backend::formats::{is_quantized, shape_of, values_of};
use crate::ops::prelude::*;

/// The tensors of a linear layer.
#[derive(Clone, Copy)]
pub(crate) struct Affine<'a> {
    /// (outputs, inputs), or the reverse if it `is_transposed`. A frozen one may be in 16 bits or quantized.
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub is_transposed: bool,
}

impl Affine<'_> {
    /// The numbers of inputs and of outputs.
    pub fn features(self) -> Result<(usize, usize)> {
        let (rows, cols) = shape_of(self.weight).dims2()?;
        Ok(if self.is_transposed { (rows, cols) } else { (cols, rows) })
    }

    /// Whether the weight is a constant with fewer bits than `x`: quantized, or in 16 bits.
    pub fn is_narrow_for(self, x: &Tensor) -> bool {
        let dtype = self.weight.dtype();
        let is_half = matches!(dtype, DType::BF16 | DType::F16);
        is_quantized(self.weight) || (is_half && dtype != x.dtype() && !self.weight.track_op())
    }

    /// `activation(x · weightᵀ + bias)` over the last axis of `x`.
    pub fn apply(self, x: &Tensor, activation: Option<Pointwise>) -> Result<Tensor> {
        let op = self.plan(x, activation)?;
        driver::run("linear", op, self.inputs(x, &[]))
    }

    /// The sum of this layer's result for `x`, and of a `residual` of that shape. The layer has a bias.
    pub fn apply_with_residual(self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let op = LinearOp { has_residual: true, ..self.plan(x, None)? };
        driver::run("linear", op, self.inputs(x, &[residual]))
    }

    /// The result for a matrix `x`, with `padding` columns of zeros after it.
    pub fn apply_padded(self, x: &Tensor, padding: usize) -> Result<Tensor> {
        driver::run("linear", Padded { layer: self.plan(x, None)?, padding }, self.inputs(x, &[]))
    }

    /// The sum of this layer's result for `x`, and of that of `up`, which has no bias, for `low`.
    pub fn apply_with_low_rank(self, x: &Tensor, low: &Tensor, up: Affine) -> Result<Tensor> {
        let second = LinearOp { narrow_weight: None, ..up.plan(low, None)? };
        let op = LinearOp { low_rank: Some(Box::new(second)), ..self.plan(x, None)? };
        driver::run("linear", op, self.inputs(x, &[low, up.weight]))
    }

    /// The inputs of an op, with its `others` between the weight and the bias.
    fn inputs<'b>(
        &'b self,
        x: &'b Tensor,
        others: &[&'b Tensor],
    ) -> impl Iterator<Item = &'b Tensor> {
        let weight = (!self.is_narrow_for(x)).then_some(self.weight);
        [x].into_iter().chain(weight).chain(others.iter().copied()).chain(self.bias)
    }

    /// Checks `x`, and makes the op for it.
    pub(super) fn plan(self, x: &Tensor, activation: Option<Pointwise>) -> Result<LinearOp> {
        let Self { weight, bias, is_transposed } = self;
        let (Some((&inputs, leading)), Ok((weight_inputs, outputs))) =
            (x.dims().split_last(), self.features())
        else {
            bail!("linear: cannot apply weight {:?} to input {:?}", weight.dims(), x.dims())
        };
        if inputs != weight_inputs {
            bail!(
                "linear: input {:?} has {inputs} features but weight {:?} takes {weight_inputs}",
                x.dims(),
                weight.dims()
            )
        }
        driver::check_vector("linear", "bias", bias, outputs, x.dims())?;
        let is_narrow = self.is_narrow_for(x);
        if is_narrow && !weight.device().same_device(x.device()) {
            bail!("linear: input {:?} and its weight are on different devices", x.dims())
        }
        Ok(LinearOp {
            rows: leading.iter().product(),
            inputs,
            outputs,
            is_transposed,
            narrow_weight: is_narrow.then(|| weight.contiguous()).transpose()?,
            low_rank: None,
            has_residual: false,
            activation,
            shape: [leading, &[outputs]].concat().into(),
        })
    }
}

const X: usize = 0;
const WEIGHT: usize = 1;

pub(super) struct LinearOp {
    rows: usize,
    inputs: usize,
    outputs: usize,
    is_transposed: bool,
    /// A frozen weight in 16 bits or quantized, which the product widens as it reads it. It is not among the inputs.
    narrow_weight: Option<Tensor>,
    /// A second product, whose two factors follow the first one's among the inputs.
    low_rank: Option<Box<LinearOp>>,
    /// Whether the input after the factors is added to the result.
    has_residual: bool,
    activation: Option<Pointwise>,
    /// Of the result.
    shape: Shape,
}

impl LinearOp {
    /// How many inputs its own product has.
    fn own_factors(&self) -> usize {
        if self.narrow_weight.is_some() { 1 } else { 2 }
    }

    /// Its products, each with the position of its first input.
    fn products(&self) -> impl Iterator<Item = (&Self, usize)> {
        [(self, 0)]
            .into_iter()
            .chain(self.low_rank.as_deref().map(|second| (second, self.own_factors())))
    }

    /// The position of the bias among the inputs.
    fn bias(&self) -> usize {
        let second_factors = if self.low_rank.is_some() { 2 } else { 0 };
        self.own_factors() + second_factors + usize::from(self.has_residual)
    }

    /// That of the residual.
    fn residual(&self) -> Option<usize> {
        self.has_residual.then(|| self.bias() - 1)
    }

    /// `x` as (rows, inputs).
    fn left<'a>(&self, x: &'a Tensor) -> Factor<'a> {
        Factor::new(x, [1, self.rows, self.inputs])
    }

    /// The `weight` as (inputs, outputs).
    fn right<'a>(&self, weight: &'a Tensor) -> Factor<'a> {
        match self.is_transposed {
            true => Factor::new(weight, [1, self.inputs, self.outputs]),
            false => Factor::new(weight, [1, self.outputs, self.inputs]).t(),
        }
    }

    /// What a kernel multiplies, if its inputs begin at the position `first`.
    fn factors<'a, B>(&'a self, call: &'a Call<B>, first: usize) -> Result<[Factor<'a>; 2]> {
        let weight = self.narrow_weight.as_ref().map_or_else(|| call.tensor(first + WEIGHT), Ok)?;
        Ok([self.left(call.tensor(first + X)?), self.right(weight)])
    }

    /// The backward pass of any order and on any device, from the gradient before the activation.
    fn derivative<B: Products>(&self, dy: &Tensor, back: &mut Backward<B>) -> Result<()> {
        if back.wants(self.bias()) {
            B::give_row_sum(back, self.bias(), dy)?;
        }
        self.give_factors(dy, back)
    }

    fn give_factors<B: Products>(&self, dy: &Tensor, back: &mut Backward<B>) -> Result<()> {
        self.products().try_for_each(|(product, first)| product.give_own_factors(dy, back, first))
    }

    fn give_own_factors<B: Products>(
        &self,
        dy: &Tensor,
        back: &mut Backward<B>,
        first: usize,
    ) -> Result<()> {
        let gradient = Factor::new(dy, [1, self.rows, self.outputs]);
        if self.narrow_weight.is_none() && back.wants(first + WEIGHT) {
            let x = B::operand(back, first + X)?;
            let x = self.left(&x);
            let factors = if self.is_transposed { [x.t(), gradient] } else { [gradient.t(), x] };
            B::give_product(back, first + WEIGHT, factors, dy)?;
        }
        if back.wants(first + X) {
            let weight =
                self.narrow_weight.clone().map_or_else(|| B::operand(back, first + WEIGHT), Ok)?;
            B::give_product(back, first + X, [gradient, self.right(&weight).t()], dy)?;
        }
        Ok(())
    }
}

impl Op for LinearOp {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let weight = match &self.narrow_weight {
            Some(weight) => values_of(weight, inputs[X].dtype())?,
            None => inputs[WEIGHT].contiguous()?,
        };
        // Candle's matmul misreads some strided batches, so it gets one contiguous matrix.
        let x = inputs[X].reshape((self.rows, self.inputs))?;
        let mut y = x.matmul(&if self.is_transposed { weight } else { weight.t()? })?;
        if let Some(second) = &self.low_rank {
            y = (&y
                + second
                    .composed(&inputs[self.own_factors()..self.bias()])?
                    .reshape(y.shape())?)?;
        }
        if let Some(bias) = inputs.get(self.bias()) {
            y = y.broadcast_add(bias)?;
        }
        if let Some(activation) = self.activation {
            y = activation.composed(&[&y])?;
        }
        y = y.reshape(&self.shape)?;
        self.residual().map_or(Ok(y.clone()), |residual| y + inputs[residual])
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.shape.clone()
    }

    fn casting(&self) -> Casting {
        Casting::Product
    }

    fn constant(&self) -> Option<&Tensor> {
        self.narrow_weight.as_ref()
    }

    /// Only the weight's gradient needs `x`, which a frozen layer therefore does not keep.
    fn keeps(&self, input: usize, wanted: &Wanted) -> bool {
        let is_factor = self.products().any(|(product, first)| {
            let (x, weight) = (first + X, first + WEIGHT);
            product.narrow_weight.is_none()
                && (input == weight || (input == x && wanted.has(weight)))
        });
        is_factor || self.activation.is_some()
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        if self.activation.is_some() {
            return back.differentiate(dy, |inputs| self.composed(inputs));
        }
        self.derivative(dy, back)?;
        self.residual().map_or(Ok(()), |residual| back.give(residual, |_| Ok(dy.clone())))
    }
}
