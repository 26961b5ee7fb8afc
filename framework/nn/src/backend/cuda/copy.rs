//! Copies and sums of float tensors of any layout and type.

use candle_core::{DType, Result, Tensor};

use super::gpu::{self, Gpu, empty_like};
use super::launch::{Arguments, WARP};
use super::source;
use super::work::{Grid, Source};
use crate::backend::axis::Axis;
use crate::backend::cpu::frozen::BLOCK_LEN;

pub(super) static KERNELS: Source = source!("copy");

const MAX_AXES: usize = 8;

/// A tile would be mostly empty for a matrix with fewer rows or columns.
const MIN_TILED_LEN: usize = 8;

/// What a copy does with the values that its target has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Replace,
    Add,
}

/// Writes `factor · from` into `to`, which has the same shape.
pub(crate) fn write(from: &Tensor, to: &Tensor, factor: f64, mode: Write) -> Result<()> {
    if to.elem_count() == 0 {
        return Ok(());
    }
    let mut axes = Axis::merged(to.dims(), to.stride(), from.stride());
    // The kernels start from the innermost.
    axes.reverse();
    let rank = axes.len();
    if rank > MAX_AXES {
        for index in 0..to.dim(0)? {
            write(&from.get(index)?, &to.get(index)?, factor, mode)?;
        }
        return Ok(());
    }
    let is_plain = mode == Write::Replace && factor == 1. && from.dtype() == to.dtype();
    if is_plain && to.is_contiguous() && is_transposition(&axes) {
        return transpose(from, to, axes[0].len, axes[1].len);
    }
    let kernel = match from.dtype() {
        DType::F16 => "copy_from_f16",
        DType::BF16 => "copy_from_bf16",
        _ => "copy_from_f32",
    };
    let grid = Grid::of_cells(to, to.elem_count() / axes[0].len, axes[0].len);
    axes.resize(MAX_AXES, Axis::default());
    let of_axes = |field: fn(&Axis) -> usize| axes.iter().map(field).collect::<Vec<_>>();
    let walk =
        [vec![rank], of_axes(|axis| axis.len), of_axes(|axis| axis.from), of_axes(|axis| axis.to)]
            .concat();
    KERNELS.launch(kernel, to, grid, &[from, to, &&walk[..], &factor, &(mode == Write::Add)])
}

/// Whether the source is a dense stack of matrices, whose transposes the target gets.
fn is_transposition(axes: &[Axis]) -> bool {
    let [rows, cols, stack @ ..] = axes else { return false };
    rows.len.min(cols.len) >= MIN_TILED_LEN
        && cols.from == 1
        && rows.from == cols.len
        && stack.iter().all(|axis| axis.from == axis.to)
}

fn transpose(from: &Tensor, to: &Tensor, rows: usize, cols: usize) -> Result<()> {
    let tiles = to.elem_count() / (rows * cols) * rows.div_ceil(WARP) * cols.div_ceil(WARP);
    KERNELS.launch("transpose", to, Grid::new(tiles, [WARP, 8]), &[from, to, &rows, &cols])
}

/// `factor · x` as a fresh tensor of `dtype`.
pub(crate) fn scaled(x: &Tensor, factor: f64, dtype: DType) -> Result<Tensor> {
    let y = gpu::empty(x.shape(), dtype, x.device())?;
    write(&x.detach(), &y, factor, Write::Replace)?;
    Ok(y)
}

/// `x` contiguous and in `dtype`, copied only if it is not.
pub(crate) fn dense(x: &Tensor, dtype: DType) -> Result<Tensor> {
    gpu::check_size(x.shape())?;
    if x.is_contiguous() && x.dtype() == dtype { Ok(x.detach()) } else { scaled(x, 1., dtype) }
}

/// A matrix with `count` rows of zeros after its own, or a vector with as many zeros, in `dtype`.
pub(crate) fn lengthened(x: &Tensor, count: usize, dtype: DType) -> Result<Tensor> {
    let (len, mut dims) = (x.dim(0)?, x.dims().to_vec());
    dims[0] += count;
    let y = gpu::empty(dims, dtype, x.device())?;
    write(&x.detach(), &y.narrow(0, 0, len)?, 1., Write::Replace)?;
    y.narrow(0, len, count)?.zero_set()?;
    Ok(y)
}

/// The numbers in a [quantized](crate::backend::formats) matrix.
pub(crate) fn dequantize(blocks: &Tensor, dtype: DType) -> Result<Tensor> {
    let (rows, blocks_in_row, block_bytes) = blocks.dims3()?;
    let cols = blocks_in_row * BLOCK_LEN;
    let y = gpu::empty((rows, cols), dtype, blocks.device())?;
    let grid = Grid::of_cells(&y, rows, cols);
    KERNELS.launch("dequantize", &y, grid, &[blocks, &y, &block_bytes, &rows, &cols])?;
    Ok(y)
}

/// `pixel / divisor - shift` in f32, for u8 (samples, channels, height, width). The two constants are
/// given for each channel, or once for all.
pub fn scale_pixels(pixels: &Tensor, divisors_and_shifts: &[[f32; 2]]) -> Result<Tensor> {
    let (samples, channels, height, width) = pixels.dims4()?;
    let pixels = pixels.contiguous()?;
    let words = divisors_and_shifts.as_flattened().iter().map(|value| value.to_bits()).collect();
    let constants = Gpu::of(pixels.device())?.table(words)?;
    let y = gpu::empty(pixels.shape(), DType::F32, pixels.device())?;
    let rows = samples * channels;
    let cols = height * width;
    let grid = Grid::of_cells(&y, rows, cols);
    let arguments: Arguments = &[&pixels, &constants, &y, &rows, &cols, &divisors_and_shifts.len()];
    KERNELS.launch("scale_pixels", &y, grid, arguments)?;
    Ok(y)
}

/// `b` has the shape of `a` or of its trailing axes.
pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let cols = b.elem_count();
    let rows = a.elem_count().checked_div(cols).unwrap_or(0);
    let y = empty_like(a)?;
    KERNELS.launch("add", a, Grid::of_cells(a, rows, cols), &[a, b, &y, &rows, &cols])?;
    Ok(y)
}
