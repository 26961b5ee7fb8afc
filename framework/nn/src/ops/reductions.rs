//! Reductions without kernels of their own. Unlike the `Tensor` methods they pass a NaN on, count a tie once, and
//! make no NaN of an infinite term.

use candle_core::shape::Dim;

use super::sum::sum;
use crate::ops::prelude::*;

/// The maximum along `dim`, which is removed. The first of equals gets the gradient; a NaN wins.
pub fn max(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "max")?;
    let x = operand(x).contiguous()?;
    let values = x.detach();
    let is_nan = values.ne(&values)?;
    let has_nan = is_nan.max_keepdim(dim)?;
    let winners =
        has_nan.where_cond(&first_maximum(&is_nan, dim)?, &first_maximum(&values, dim)?)?;
    x.gather(&winners, dim)?.squeeze(dim)
}

fn first_maximum(x: &Tensor, dim: usize) -> Result<Tensor> {
    if x.device().is_cpu() {
        x.argmax_keepdim(dim)
    } else {
        first_equal(x, &x.max_keepdim(dim)?, dim)
    }
}

/// The first position along `dim` at which `x` is `wanted`, or the last if there is none. On a GPU,
/// `argmax` gives any of several equals.
pub(crate) fn first_equal(x: &Tensor, wanted: &Tensor, dim: usize) -> Result<Tensor> {
    let len = x.dims()[dim] as u32;
    let mut along = vec![1; x.rank()];
    along[dim] = x.dims()[dim];
    let numbers = Tensor::arange(0, len, x.device())?.reshape(along)?.broadcast_as(x.shape())?;
    let last = Tensor::new(len - 1, x.device())?.broadcast_as(x.shape())?;
    x.detach().broadcast_eq(&wanted.detach())?.where_cond(&numbers, &last)?.min_keepdim(dim)
}

/// The minimum along `dim`, with the rules of [`max`].
pub fn min(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    max(&operand(x).neg()?, dim)?.neg()
}

/// The Euclidean norm along the last axis, which is kept. Its gradient at zero is zero.
pub fn norm(x: &Tensor) -> Result<Tensor> {
    let squares = sum(&widen(&operand(x))?.sqr()?, D::Minus1)?.unsqueeze(D::Minus1)?;
    let is_zero = squares.eq(0.)?;
    let roots = is_zero.where_cond(&squares.ones_like()?, &squares)?.sqrt()?;
    is_zero.where_cond(&roots.zeros_like()?, &roots)?.to_dtype(x.dtype())
}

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
