//! Matrix products on cuBLAS. Operands are matrices or stacks of them, in any layout.

use candle_core::{DType, Result, Tensor};

use super::copy::{self, Write};
use super::driver;
use super::gpu::{self, Gpu};
use super::work::{Matrices, Product};

/// How cuBLAS can read `x` where it lies, if it can.
fn describe(x: &Tensor) -> Option<Matrices> {
    let (&[.., rows, cols], &[ref batch @ .., down, across]) = (x.dims(), x.stride()) else {
        return None;
    };
    // The stride of an axis with one element means nothing.
    let leading_of = |lines: usize, between: usize, len: usize, within: usize| {
        let leading = if lines > 1 { between } else { len.max(1) };
        ((len <= 1 || within == 1) && leading >= len.max(1)).then_some(leading)
    };
    let by_rows = leading_of(rows, down, cols, across);
    Some(Matrices {
        address: driver::address(x),
        dtype: x.dtype(),
        is_transposed: by_rows.is_none(),
        leading: by_rows.or_else(|| leading_of(cols, across, rows, down))?,
        batch_stride: batch.last().copied().unwrap_or(0),
    })
}

/// `x` in a layout that cuBLAS takes.
fn readable(x: &Tensor) -> Result<Tensor> {
    if describe(x).is_some() { Ok(x.clone()) } else { copy::scaled(x, 1., x.dtype()) }
}

/// Writes `left · right` to `result`, whose rows are contiguous. It has their type, or is f32.
pub(crate) fn multiply_into(
    result: &Tensor,
    left: &Tensor,
    right: &Tensor,
    mode: Write,
) -> Result<()> {
    let rows = left.dims()[left.rank() - 2];
    let terms = left.dims()[left.rank() - 1];
    let cols = right.dims()[right.rank() - 1];
    if result.elem_count() == 0 || (terms == 0 && mode == Write::Add) {
        return Ok(());
    }
    if terms == 0 {
        return result.zero_set();
    }
    let left = readable(left)?;
    let right = readable(right)?;
    let described = |x: &Tensor| describe(x).expect("it is readable");
    let gpu = Gpu::of(result.device())?;
    gpu.count_multiply_adds(result.elem_count() * terms);
    gpu.driver.multiply(&Product {
        left: described(&left),
        right: described(&right),
        result: described(result),
        batch: result.elem_count() / (rows * cols),
        rows,
        terms,
        cols,
        adds: mode == Write::Add,
    })
}

/// `left · right` in `dtype`, which is theirs or f32.
pub(crate) fn multiply(left: &Tensor, right: &Tensor, dtype: DType) -> Result<Tensor> {
    let mut dims = left.dims().to_vec();
    dims[left.rank() - 1] = right.dims()[right.rank() - 1];
    let result = gpu::empty(dims, dtype, left.device())?;
    multiply_into(&result, left, right, Write::Replace)?;
    Ok(result)
}
