//! Matrix transposition, for packing operands and for moving channels first or last.

#![allow(unsafe_code)]

use super::buffer::unfilled;
use super::simd::Real;
use crate::runtime::parallel;

const TILE: usize = 8;

/// Transposes each `rows × cols` matrix of `from`.
pub(crate) fn transpose_each<T: Real>(from: &[T], rows: usize, cols: usize) -> Vec<T> {
    if rows == 1 || cols == 1 || from.is_empty() {
        return from.to_vec();
    }
    let size = rows * cols;
    let mut to = unfilled(from.len());
    let chunk = parallel::items_per_task(from.len() / size, size) * size;
    parallel::for_each_part(from.chunks(chunk).zip(to.chunks_mut(chunk)), |(from, to)| {
        for (from, to) in from.chunks_exact(size).zip(to.chunks_exact_mut(size)) {
            transpose((from, cols), (to, rows), rows, cols);
        }
    });
    to
}

/// Writes the transpose of a `rows × cols` matrix. Each slice comes with its row stride.
pub(crate) fn transpose<T: Real>(
    (from, from_stride): (&[T], usize),
    (to, to_stride): (&mut [T], usize),
    rows: usize,
    cols: usize,
) {
    if rows == 0 || cols == 0 {
        return;
    }
    assert!((rows - 1) * from_stride + cols <= from.len());
    assert!((cols - 1) * to_stride + rows <= to.len());
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 4 && rows.min(cols) >= TILE && avx::is_enabled() {
        let from = from.as_ptr().cast();
        let to = to.as_mut_ptr().cast();
        // SAFETY: AVX is there, `T` is f32, and both matrices were just found to be in bounds.
        return unsafe { avx::transpose((from, from_stride), (to, to_stride), rows, cols) };
    }
    for first_row in (0..rows).step_by(TILE) {
        for col in 0..cols {
            for row in first_row..rows.min(first_row + TILE) {
                to[col * to_stride + row] = from[row * from_stride + col];
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    use super::TILE;
    use crate::runtime::Isa;
    use crate::runtime::context::Context;

    /// Eight cache lines of a row.
    const RUN: usize = 128;

    pub fn is_enabled() -> bool {
        matches!(Context::isa(), Isa::Avx2(_) | Isa::Avx512(_))
    }

    /// # Safety
    /// Both matrices are in bounds, and at least a tile high and wide.
    #[target_feature(enable = "avx")]
    pub unsafe fn transpose(
        (from, from_stride): (*const f32, usize),
        (to, to_stride): (*mut f32, usize),
        rows: usize,
        cols: usize,
    ) {
        // The long side is taken in runs. Rows that lie far apart share few sets of the cache, so a
        // run visits a tile's worth of them at a time, and uses up their lines while they are at hand.
        let is_wide = rows < cols;
        let (long, short) = if is_wide { (cols, rows) } else { (rows, cols) };
        for run in (0..long).step_by(RUN) {
            for across in (0..short).step_by(TILE) {
                for along in (run..long.min(run + RUN)).step_by(TILE) {
                    // The last tile of a side overlaps the one before it instead of being partial.
                    let across = across.min(short - TILE);
                    let along = along.min(long - TILE);
                    let (row, col) = if is_wide { (across, along) } else { (along, across) };
                    // SAFETY: the tile lies in both matrices.
                    unsafe {
                        let from = from.add(row * from_stride + col);
                        let to = to.add(col * to_stride + row);
                        transpose_tile((from, from_stride), (to, to_stride));
                    }
                }
            }
        }
    }

    /// # Safety
    /// A whole tile is in bounds on both sides.
    #[inline]
    #[target_feature(enable = "avx")]
    unsafe fn transpose_tile(
        (from, from_stride): (*const f32, usize),
        (to, to_stride): (*mut f32, usize),
    ) {
        for col in [0, 4] {
            // SAFETY: these are the tile's rows, and four of its columns.
            unsafe {
                let at = |row: usize| from.add(row * from_stride + col);
                let pair = |row: usize| _mm256_loadu2_m128(at(row + 4), at(row));
                let a = pair(0);
                let b = pair(1);
                let c = pair(2);
                let d = pair(3);
                let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                let out = |row: usize| to.add((col + row) * to_stride);
                _mm256_storeu_ps(out(0), _mm256_shuffle_ps::<0x44>(low.0, low.1));
                _mm256_storeu_ps(out(1), _mm256_shuffle_ps::<0xEE>(low.0, low.1));
                _mm256_storeu_ps(out(2), _mm256_shuffle_ps::<0x44>(high.0, high.1));
                _mm256_storeu_ps(out(3), _mm256_shuffle_ps::<0xEE>(high.0, high.1));
            }
        }
    }
}
