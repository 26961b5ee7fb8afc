//! Putting one value wherever a mask says.

mod cpu;
#[cfg(test)]
mod tests;

use crate::backend::device::moved;
use crate::ops::prelude::*;

/// `x` with `value` wherever the `mask` is not zero. That has integers, as a comparison gives, and broadcasts to `x`. What it
/// covers reaches neither the result nor a gradient, even if it is a NaN.
pub fn masked_fill(x: &Tensor, mask: &Tensor, value: f64) -> Result<Tensor> {
    if !mask.dtype().is_int() || mask.broadcast_as(x.shape()).is_err() {
        bail!(
            "masked_fill: input {:?} needs a mask of integers that broadcasts to it, got {:?} of {:?}",
            x.dims(),
            mask.dims(),
            mask.dtype()
        )
    }
    let mask = moved(mask, x.device())?;
    // A comparison also makes a copy, which a later change of the mask does not reach.
    let mask = if mask.dtype() == DType::U8 { mask.copy()? } else { mask.ne(0u8)? };
    let op = MaskedFill { mask, value };
    if x.dtype().is_int() {
        return op.composed(&[x]);
    }
    driver::run("masked_fill", op, [x])
}

struct MaskedFill {
    /// Of u8, and not yet broadcast.
    mask: Tensor,
    value: f64,
}

impl Op for MaskedFill {
    const ONLY_MOVES: bool = true;

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let value = Tensor::new(self.value, &Device::Cpu)?.to_dtype(x.dtype())?;
        let value = moved(&value, x.device())?.broadcast_as(x.shape())?;
        self.mask.broadcast_as(x.shape())?.where_cond(&value, x)
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}

impl ComposedOnCuda for MaskedFill {}
