//! Adding tensors without keeping them.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use super::sum::sum_gradient_to;
use crate::ops::prelude::*;

/// `a + b` for a residual connection, a bias or a position embedding: `b` has the shape of `a` or
/// of its trailing axes. Unlike `+`, it keeps neither for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (whole, end) = (a.dims(), b.dims());
    if !whole.ends_with(end) {
        bail!("add: {end:?} is neither the shape {whole:?} nor its end; use broadcast_add")
    }
    driver::run("add", Add, [a, b])
}

struct Add;

impl Op for Add {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].broadcast_add(inputs[1])
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        pass_to_both(Gradient::shared(dy.clone()), back)
    }
}

/// The backward pass of any order.
fn pass_to_both<B>(dy: Gradient, back: &mut Backward<B>) -> Result<()> {
    let shape = back.shape(1);
    back.pass_on(1, || sum_gradient_to(dy.clone(), shape))?;
    back.pass_on(0, || Ok(dy))
}
