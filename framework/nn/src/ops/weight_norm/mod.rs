//! Weights that are divided by a norm of theirs.

#[cfg(test)]
mod tests;

use super::permute::permute;
use super::row_norm::ScaledRows;
use super::{clamp, div, matmul, mul, reshape, sqr, sqrt, sum_all, sum_keepdim};
use crate::backend::cpu::strided::inverse;
use crate::ops::prelude::*;

/// `direction`, with each of its slices along `dim` scaled to the Euclidean norm that `magnitude` has for it.
/// That has the same rank, and a length of 1 along all other axes.
pub fn weight_norm(direction: &Tensor, magnitude: &Tensor, dim: usize) -> Result<Tensor> {
    let name = "weight_norm";
    let expected = magnitude_dims(direction, dim)?;
    if magnitude.dims() != expected {
        bail!(
            "{name}: a direction of {:?} along axis {dim} needs a magnitude of {expected:?}, got {:?}",
            direction.dims(),
            magnitude.dims()
        )
    }
    let op = ScaledRows::to_unit_length(expected[dim], direction.elem_count() / expected[dim]);
    if dim == 0 {
        return driver::run(name, op, [direction, magnitude]);
    }
    let order = to_front(dim, direction.rank());
    let scaled = driver::run(name, op, [&permute(name, direction, order.clone())?, magnitude])?;
    permute(name, &scaled, inverse(&order))
}

/// The magnitude with which [`weight_norm`] leaves this `direction` as it is.
pub(crate) fn own_magnitude(direction: &Tensor, dim: usize) -> Result<Tensor> {
    let dims = magnitude_dims(direction, dim)?;
    let norms = row_norms(&as_matrix("weight_norm", direction, dim)?)?;
    norms.detach().reshape(dims)?.to_dtype(direction.dtype())
}

fn magnitude_dims(direction: &Tensor, dim: usize) -> Result<Vec<usize>> {
    check_axis("weight_norm", direction, dim)?;
    let mut dims = vec![1; direction.rank()];
    dims[dim] = direction.dims()[dim];
    Ok(dims)
}

fn check_axis(name: &str, weight: &Tensor, dim: usize) -> Result<()> {
    if dim >= weight.rank() || weight.elem_count() == 0 {
        bail!("{name}: weight {:?} is empty or has no axis {dim}; axes count from 0", weight.dims())
    }
    Ok(())
}

fn to_front(dim: usize, rank: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    order[..=dim].rotate_right(1);
    order
}

/// The `weight` in at least f32, with a row for each position along `dim`.
pub(crate) fn as_matrix(name: &str, weight: &Tensor, dim: usize) -> Result<Tensor> {
    check_axis(name, weight, dim)?;
    let moved = permute(name, weight, to_front(dim, weight.rank()))?;
    widen(&reshape(&moved, (weight.dims()[dim], ()))?)
}

fn row_norms(matrix: &Tensor) -> Result<Tensor> {
    sqrt(&sum_keepdim(&sqr(matrix)?, 1)?)
}

/// Estimates of the first singular vectors of a matrix, each as one row. They are constants.
pub(crate) struct SingularVectors {
    pub left: Tensor,
    pub right: Tensor,
}

impl SingularVectors {
    /// After one step of the power iteration from `right`. A norm below `eps` counts as that.
    pub fn refined(matrix: &Tensor, right: &Tensor, eps: f64) -> Result<Self> {
        let matrix = matrix.detach();
        let unit = |row: Tensor| div(&row, &clamp(&row_norms(&row)?, eps, f64::INFINITY)?);
        let left = unit(matmul(right, &matrix.t()?)?)?.detach();
        Ok(Self { right: unit(matmul(&left, &matrix)?)?.detach(), left })
    }

    /// The `weight` divided by the largest singular value of its `matrix`, as far as these vectors have found that.
    pub fn normalise(&self, weight: &Tensor, matrix: &Tensor) -> Result<Tensor> {
        let largest = sum_all(&mul(&matmul(&self.left, matrix)?, &self.right)?)?;
        div(&widen(&operand(weight))?, &largest)?.to_dtype(weight.dtype())
    }
}
