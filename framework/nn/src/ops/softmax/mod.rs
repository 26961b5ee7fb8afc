//! Softmax and its logarithm.

pub(super) mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use candle_core::shape::Dim;

use super::permute::permute;
use super::sum::sum;
use crate::backend::cpu::strided;
use crate::ops::prelude::*;

/// eˣ divided by its sum along `dim`.
pub fn softmax<I: Dim>(x: &Tensor, dim: I) -> Result<Tensor> {
    Softmax { log: false }.along("softmax", x, dim.to_index(x.shape(), "softmax")?)
}

/// [`softmax`] along the last axis.
pub fn softmax_last_dim(x: &Tensor) -> Result<Tensor> {
    softmax(x, D::Minus1)
}

/// The logarithm of [`softmax`], without overflow or underflow.
pub fn log_softmax<I: Dim>(x: &Tensor, dim: I) -> Result<Tensor> {
    Softmax { log: true }.along("log_softmax", x, dim.to_index(x.shape(), "log_softmax")?)
}

/// Along the last axis.
#[derive(Clone, Copy)]
struct Softmax {
    log: bool,
}

impl Softmax {
    fn along(self, name: &'static str, x: &Tensor, dim: usize) -> Result<Tensor> {
        if dim + 1 == x.rank() {
            return driver::run(name, self, [x]);
        }
        let mut order: Vec<_> = (0..x.rank()).collect();
        order[dim..].rotate_left(1);
        let back = strided::inverse(&order);
        permute(name, &driver::run(name, self, [&permute(name, x, order)?])?, back)
    }
}

impl Op for Softmax {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let shifted = inputs[0].broadcast_sub(&inputs[0].detach().max_keepdim(D::Minus1)?)?;
        let exponentials = shifted.exp()?;
        let sums = exponentials.sum_keepdim(D::Minus1)?;
        if self.log {
            shifted.broadcast_sub(&sums.log()?)
        } else {
            exponentials.broadcast_div(&sums)
        }
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        let y = back.result()?;
        let row_sums = |x: &Tensor| sum(x, D::Minus1)?.unsqueeze(D::Minus1);
        back.give(0, |_| match self.log {
            true => dy - y.exp()?.broadcast_mul(&row_sums(dy)?)?,
            false => &y * dy.broadcast_sub(&row_sums(&(dy * &y)?)?)?,
        })
    }
}
