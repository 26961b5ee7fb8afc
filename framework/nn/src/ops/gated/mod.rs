//! An activation times a second tensor, as in the MLPs of Llama.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use super::activation::Pointwise;
use crate::ops::prelude::*;

/// `function(gate) · x`.
pub(crate) fn gated(
    name: &'static str,
    function: Pointwise,
    gate: &Tensor,
    x: &Tensor,
) -> Result<Tensor> {
    if gate.dims() != x.dims() {
        bail!("{name}: the gate {:?} and the input {:?} differ in shape", gate.dims(), x.dims())
    }
    driver::run(name, Gated(function), [gate, x])
}

/// [`silu`](super::silu) of the first half of the last axis, times the second half.
pub fn swiglu(x: &Tensor) -> Result<Tensor> {
    let Some(half) = x.dims().last().filter(|len| len.is_multiple_of(2)).map(|len| len / 2) else {
        bail!("swiglu: the last axis of input {:?} has no two halves", x.dims())
    };
    let x = operand(x);
    gated(
        "swiglu",
        Pointwise::Silu,
        &x.narrow(D::Minus1, 0, half)?,
        &x.narrow(D::Minus1, half, half)?,
    )
}

struct Gated(Pointwise);

impl Op for Gated {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        self.0.composed(&inputs[..1])? * inputs[1]
    }

    /// Its operands are the largest that a transformer keeps.
    fn reads_bf16(&self) -> bool {
        true
    }
}
