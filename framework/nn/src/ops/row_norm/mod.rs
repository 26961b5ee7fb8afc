//! Layer norm and RMS norm, over the last axis.

mod cpu;
mod cuda;
mod scaled_rows;
#[cfg(test)]
mod tests;

use crate::ops::prelude::*;

pub(super) use scaled_rows::ScaledRows;

/// Layer norm with the scale `alpha` and the shift `beta`.
pub fn layer_norm(x: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    row_norm(x, alpha, Some(beta), true, eps.into())
}

/// RMS norm with the scale `alpha`.
pub fn rms_norm(x: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    row_norm(x, alpha, None, false, eps.into())
}

pub(crate) fn row_norm(
    x: &Tensor,
    gain: &Tensor,
    shift: Option<&Tensor>,
    remove_mean: bool,
    eps: f64,
) -> Result<Tensor> {
    let name = if remove_mean { "layer_norm" } else { "rms_norm" };
    let Some(&cols @ 1..) = x.dims().last() else {
        bail!("{name}: input {:?} has no features for weight {:?}", x.dims(), gain.dims())
    };
    driver::check_vector(name, "weight", Some(gain), cols, x.dims())?;
    driver::check_vector(name, "bias", shift, cols, x.dims())?;
    driver::run(name, RowNorm { cols, eps, remove_mean }, [x, gain].into_iter().chain(shift))
}

const X: usize = 0;
const GAIN: usize = 1;
const SHIFT: usize = 2;

struct RowNorm {
    cols: usize,
    eps: f64,
    remove_mean: bool,
}

impl Op for RowNorm {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let y = standardise(inputs[X], self.remove_mean, self.eps)?.broadcast_mul(inputs[GAIN])?;
        inputs.get(SHIFT).map_or(Ok(y.clone()), |shift| y.broadcast_add(shift))
    }

    fn keeps(&self, input: usize, _: &Wanted) -> bool {
        input != SHIFT
    }
}

/// Normalises the last axis with Candle's own ops.
pub(crate) fn standardise(x: &Tensor, remove_mean: bool, eps: f64) -> Result<Tensor> {
    let x = if remove_mean { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)? } else { x.clone() };
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + eps)?.sqrt()?)
}
