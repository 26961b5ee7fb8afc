//! Reductions that are made of our other ops. Unlike the `Tensor` methods they make no NaN of an infinite term.

use candle_core::shape::Dim;

use super::activation::functions::{affine, exp, sqr};
use super::binary::sub;
use super::extremum::max;
use super::sum::{mean_keepdim, sum, sum_keepdim};
use crate::ops::prelude::*;
use crate::runtime::precision;

/// The variance along `dim`, which is removed. As in PyTorch, the squares are divided by one less than their number.
pub fn var(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "var")?;
    let terms = widen(&operand(x))?;
    let share = 1. / x.dims()[dim].saturating_sub(1) as f64;
    // The sum of the squares could overflow f16.
    precision::full(|| {
        let squares = sqr(&sub(&terms, &mean_keepdim(&terms, dim)?)?)?;
        affine(&sum(&squares, dim)?, share, 0.)?.to_dtype(x.dtype())
    })
}

/// The Euclidean norm along the last axis, which is kept. Its gradient at zero is zero.
pub fn norm(x: &Tensor) -> Result<Tensor> {
    let squares = precision::full(|| sum_keepdim(&sqr(&widen(&operand(x))?)?, D::Minus1))?;
    let is_zero = squares.eq(0.)?;
    let roots = is_zero.where_cond(&squares.ones_like()?, &squares)?.sqrt()?;
    is_zero.where_cond(&roots.zeros_like()?, &roots)?.to_dtype(x.dtype())
}

/// ln Σ eˣ along `dim`, which is removed. Of nothing but -∞ it is -∞, with a gradient of zero.
pub fn log_sum_exp(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "log_sum_exp")?;
    let terms = widen(&operand(x))?;
    let largest = precision::full(|| max(&terms.detach(), dim))?;
    let is_finite = largest.abs()?.lt(f64::INFINITY)?;
    let shift = is_finite.where_cond(&largest, &largest.zeros_like()?)?;
    let total = precision::full(|| sum(&exp(&sub(&terms, &shift.unsqueeze(dim)?)?)?, dim))?;
    // The logarithm sees no zero, whose gradient would be NaN although it is not chosen.
    let logarithm = is_finite.where_cond(&total, &total.ones_like()?)?.log()?;
    is_finite.where_cond(&(logarithm + shift)?, &largest)?.to_dtype(x.dtype())
}
