//! Stand-ins for the `Tensor` methods that make a NaN of an infinite term.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::axes::{max, sum};
use crate::data::widen;
use crate::graph::operand;

/// The running sums along `dim`. An infinite term changes none of the sums before it.
pub fn cumsum(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "cumsum")?;
    let len = x.dims()[dim];
    let mut sums = widen(&operand(x))?;
    // Each round doubles the number of terms that a sum covers.
    let mut covered = 1;
    while covered < len {
        let rest = len - covered;
        let longer = (sums.narrow(dim, covered, rest)? + sums.narrow(dim, 0, rest)?)?;
        sums = Tensor::cat(&[sums.narrow(dim, 0, covered)?, longer], dim)?;
        covered *= 2;
    }
    sums.to_dtype(x.dtype())
}

/// ln Σ eˣ along `dim`, which is removed. Of nothing but -∞ it is -∞, with a gradient of zero.
pub fn log_sum_exp(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "log_sum_exp")?;
    let terms = widen(&operand(x))?;
    let largest = max(&terms.detach(), dim)?;
    let is_finite = largest.abs()?.lt(f64::INFINITY)?;
    let shift = is_finite.where_cond(&largest, &largest.zeros_like()?)?;
    let total = sum(&terms.broadcast_sub(&shift.unsqueeze(dim)?)?.exp()?, dim)?;
    // The logarithm sees no zero, whose gradient would be NaN although it is not chosen.
    let logarithm = is_finite.where_cond(&total, &total.ones_like()?)?.log()?;
    is_finite.where_cond(&(logarithm + shift)?, &largest)?.to_dtype(x.dtype())
}
