//! The largest or smallest element along an axis. Unlike the `Tensor` methods they pass a NaN on, and count a tie once.

mod cpu;
#[cfg(test)]
mod tests;

use candle_core::shape::Dim;

use crate::ops::prelude::*;

/// The maximum along `dim`, which is removed. The first of equals gets the gradient; a NaN wins.
pub fn max(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    run("max", x, dim.to_index(x.shape(), "max")?, 1.)
}

/// The minimum along `dim`, with the rules of [`max`].
pub fn min(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    run("min", x, dim.to_index(x.shape(), "min")?, -1.)
}

fn run(name: &'static str, x: &Tensor, dim: usize, sign: f64) -> Result<Tensor> {
    if x.dims()[dim] == 0 {
        bail!("{name}: axis {dim} of input {:?} is empty", x.dims())
    }
    let op = Extremum { dim, sign };
    if x.dtype().is_int() {
        return if sign > 0. { x.max(dim) } else { x.min(dim) };
    }
    driver::run(name, op, [x])
}

/// The element that is largest when multiplied by `sign`.
struct Extremum {
    dim: usize,
    sign: f64,
}

impl Op for Extremum {
    const ONLY_MOVES: bool = true;

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (x, dim) = (inputs[0].contiguous()?, self.dim);
        let values = if self.sign > 0. { x.detach() } else { x.detach().neg()? };
        let is_nan = values.ne(&values)?;
        let has_nan = is_nan.max_keepdim(dim)?;
        let winners =
            has_nan.where_cond(&first_maximum(&is_nan, dim)?, &first_maximum(&values, dim)?)?;
        x.gather(&winners, dim)?.squeeze(dim)
    }

    fn shape(&self, inputs: &[&Tensor]) -> Shape {
        let dims = inputs[0].dims();
        [&dims[..self.dim], &dims[self.dim + 1..]].concat().into()
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}

impl ComposedOnCuda for Extremum {}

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
