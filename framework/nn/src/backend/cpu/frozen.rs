//! Products with a frozen matrix that is stored in 16 bits or quantized.
//!
//! A product reads bf16 as it is. Other formats are widened a slab of rows at a time, just before it packs that slab.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::buffer::unfilled;
use super::elementwise::{add_to_rows, assign_serial, for_row_runs};
use super::gemm::{Matrix, Start, gemm};
use super::simd::{Vector, simd};
use super::spans;
use crate::runtime::parallel;

/// The numbers that share a scale in a quantized matrix.
pub(crate) const BLOCK_LEN: usize = 32;

/// A block of GGML's `Q8_0` is a scale in f16, and a signed byte for each number.
pub(crate) const Q8_BYTES: usize = 2 + BLOCK_LEN;

/// One of `Q4_0` has the first half of its numbers in the low bits of its bytes, each plus 8.
pub(crate) const Q4_BYTES: usize = 2 + BLOCK_LEN / 2;

/// The numbers that are widened at a time.
const SLAB_LEN: usize = 1 << 20;

/// With up to this many rows on the left, as in generating text, packing costs more than it saves.
const FEW_ROWS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum FrozenValues<'a> {
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Q8(&'a [u8]),
    Q4(&'a [u8]),
}

/// A dense matrix.
#[derive(Clone, Copy)]
pub(crate) struct FrozenMatrix<'a> {
    pub values: FrozenValues<'a>,
    pub rows: usize,
    pub cols: usize,
}

#[inline(always)]
fn scale_of(block: &[u8]) -> f32 {
    f16::from_le_bytes([block[0], block[1]]).to_f32()
}

impl FrozenMatrix<'_> {
    /// Fills `out` with whole rows from `first_row` on, on this thread.
    pub fn widen_serial(&self, first_row: usize, out: &mut [f32]) {
        let first = first_row * self.cols;
        simd!(|_s| match self.values {
            FrozenValues::F16(all) => all[first..][..out.len()].convert_to_f32_slice(out),
            FrozenValues::Bf16(all) => assign_serial(out, &all[first..][..out.len()]),
            FrozenValues::Q8(all) => {
                let blocks = &all.as_chunks::<Q8_BYTES>().0[first / BLOCK_LEN..];
                for (to, block) in out.as_chunks_mut::<BLOCK_LEN>().0.iter_mut().zip(blocks) {
                    let scale = scale_of(block);
                    for (to, &level) in to.iter_mut().zip(&block[2..]) {
                        *to = scale * f32::from(level as i8);
                    }
                }
            }
            FrozenValues::Q4(all) => {
                let blocks = &all.as_chunks::<Q4_BYTES>().0[first / BLOCK_LEN..];
                for (to, block) in out.as_chunks_mut::<BLOCK_LEN>().0.iter_mut().zip(blocks) {
                    let scale = scale_of(block);
                    let (front, back) = to.split_at_mut(BLOCK_LEN / 2);
                    for ((low, high), &pair) in front.iter_mut().zip(back).zip(&block[2..]) {
                        *low = scale * (f32::from(pair & 15) - 8.);
                        *high = scale * (f32::from(pair >> 4) - 8.);
                    }
                }
            }
        });
    }

    pub fn widen(&self, rows: Range<usize>) -> Vec<f32> {
        let mut wide = unfilled(rows.len() * self.cols);
        for_row_runs(&mut wide, (self.cols, 1), |first, run| {
            self.widen_serial(rows.start + first, run);
        });
        wide
    }

    fn slabs(&self) -> impl Iterator<Item = Range<usize>> {
        let rows = self.rows;
        let count = (rows * self.cols).div_ceil(SLAB_LEN).max(1);
        let step = rows.div_ceil(count).next_multiple_of(16).max(1);
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    /// Writes `start + left · self` to `out`, or with `is_transposed` the product with the transpose.
    /// `left` and `out` are dense.
    pub fn multiply(&self, left: &[f32], is_transposed: bool, out: &mut [f32], start: Start<f32>) {
        let (terms, outputs) =
            if is_transposed { (self.cols, self.rows) } else { (self.rows, self.cols) };
        let count = left.len() / terms.max(1);
        if count == 0 {
            return;
        }
        if is_transposed && count <= FEW_ROWS && !matches!(start, Start::Output) {
            self.dot_rows(left, out);
            if let Start::Bias(bias) = start {
                add_to_rows(out, bias);
            }
            return;
        }
        let left = Matrix::dense(left, count, terms);
        if let FrozenValues::Bf16(all) = self.values {
            let right = Matrix::dense(all, self.rows, self.cols);
            let right = if is_transposed { right.t() } else { right };
            return gemm(left, right, (out, outputs), start);
        }
        for rows in self.slabs() {
            let wide = self.widen(rows.clone());
            let slab = Matrix::dense(&wide, rows.len(), self.cols);
            if is_transposed {
                let start = start.skip_columns(rows.start);
                gemm(left, slab.t(), (&mut out[rows.start..], outputs), start);
            } else {
                let start = if rows.start == 0 { start } else { Start::Output };
                gemm(left.col_range(rows), slab, (out, outputs), start);
            }
        }
    }

    /// `left · selfᵀ`, with each row of the matrix widened into the first cache.
    fn dot_rows(&self, left: &[f32], out: &mut [f32]) {
        let count = left.len() / self.cols;
        let mut by_row = unfilled::<f32>(self.rows * count);
        let rows_per_task = parallel::items_per_task(self.rows, self.cols);
        let tasks = by_row.chunks_mut(rows_per_task * count).enumerate();
        parallel::for_each_part(tasks, |(task, sums)| {
            let mut wide = vec![0.; self.cols];
            for (row, sums) in (task * rows_per_task..).zip(sums.chunks_mut(count)) {
                self.widen_serial(row, &mut wide);
                simd!(|s| for (sum, left) in sums.iter_mut().zip(left.chunks_exact(self.cols)) {
                    let mut lanes = Vector::zero(s);
                    spans!(s, f32, wide.len(), |at| {
                        lanes = at.load(left).mul_add(at.load(&wide), lanes);
                    });
                    *sum = lanes.sum();
                });
            }
        });
        for (sample, out) in out.chunks_mut(self.rows).enumerate() {
            for (to, sums) in out.iter_mut().zip(by_row.chunks(count)) {
                *to = sums[sample];
            }
        }
    }
}
