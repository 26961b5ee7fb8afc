//! Matrix products on cuBLAS. Operands are matrices or stacks of them, in any layout.

use candle_core::{D, DType, Result, Tensor};

use super::copy::{self, Write};
use super::driver;
use super::gpu::{self, Gpu};
use super::work::{Matrices, Product};

/// The fast kernels of the tensor cores load this many bytes at a time.
pub(crate) const ALIGNMENT: usize = 16;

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
    Gpu::of(result.device())?.count_multiply_adds(result.elem_count() * terms);
    let (left, right) = (readable(left)?, readable(right)?);
    // A product with a vector has no use for the tensor cores.
    if left.dtype() == DType::F32 || [rows, terms, cols].contains(&1) {
        return launch(result, &left, &right, mode);
    }
    // Zeros lengthen each axis along which any of the three is contiguous.
    let mut sizes = [rows, terms, cols];
    for (x, [down, across]) in [(&left, [0, 1]), (&right, [1, 2]), (result, [0, 2])] {
        let contiguous = &mut sizes[if described(x).is_transposed { down } else { across }];
        *contiguous = contiguous.next_multiple_of(ALIGNMENT / x.dtype().size_in_bytes());
    }
    let left = aligned_copy(&left, [sizes[0], sizes[1]])?.unwrap_or(left);
    let right = aligned_copy(&right, [sizes[1], sizes[2]])?.unwrap_or(right);
    if is_aligned(result, [sizes[0], sizes[2]]) {
        return launch(result, &left, &right, mode);
    }
    let padded =
        gpu::empty(with_matrices(result, [sizes[0], sizes[2]]), result.dtype(), result.device())?;
    launch(&padded, &left, &right, Write::Replace)?;
    copy::write(&corner(&padded, result)?, result, 1., mode)
}

fn described(x: &Tensor) -> Matrices {
    describe(x).expect("it is readable")
}

/// Whether the matrices of `x` have these `sizes`, and each of their lines starts at a multiple of the [`ALIGNMENT`].
fn is_aligned(x: &Tensor, sizes: [usize; 2]) -> bool {
    let Matrices { address, dtype, leading, batch_stride, .. } = described(x);
    let between = if x.elem_count() > sizes[0] * sizes[1] { batch_stride } else { 0 };
    let distances = [leading, between].map(|elements| elements * dtype.size_in_bytes());
    x.dims().ends_with(&sizes)
        && distances
            .into_iter()
            .chain([address as usize])
            .all(|bytes| bytes.is_multiple_of(ALIGNMENT))
}

/// `x` with zeros up to these `sizes` and with the same axis contiguous, unless it [is aligned](is_aligned) at those.
fn aligned_copy(x: &Tensor, sizes @ [rows, cols]: [usize; 2]) -> Result<Option<Tensor>> {
    if is_aligned(x, sizes) {
        return Ok(None);
    }
    let zeros = |sizes| Tensor::zeros(with_matrices(x, sizes), x.dtype(), x.device());
    if described(x).is_transposed {
        // A copy is fastest along the last axis.
        let padded = zeros([cols, rows])?;
        copy::write(&x.t()?, &corner(&padded, &x.t()?)?, 1., Write::Replace)?;
        return padded.t().map(Some);
    }
    let padded = zeros(sizes)?;
    copy::write(x, &corner(&padded, x)?, 1., Write::Replace)?;
    Ok(Some(padded))
}

/// The shape of `x`, with matrices of other `sizes`.
fn with_matrices(x: &Tensor, sizes: [usize; 2]) -> Vec<usize> {
    [&x.dims()[..x.rank() - 2], &sizes].concat()
}

/// The part of `padded` that has the shape of `x`.
fn corner(padded: &Tensor, x: &Tensor) -> Result<Tensor> {
    padded.narrow(D::Minus2, 0, x.dim(D::Minus2)?)?.narrow(D::Minus1, 0, x.dim(D::Minus1)?)
}

fn launch(result: &Tensor, left: &Tensor, right: &Tensor, mode: Write) -> Result<()> {
    let (rows, terms, cols) = (left.dim(D::Minus2)?, left.dim(D::Minus1)?, right.dim(D::Minus1)?);
    Gpu::of(result.device())?.driver.multiply(&Product {
        left: described(left),
        right: described(right),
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
