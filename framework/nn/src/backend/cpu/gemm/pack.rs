//! Copies of operands in the order that the tile kernel reads them.

use super::matrix::Matrix;
use super::tile::TILE_ROWS;
use crate::backend::cpu::buffer::{prefetch, unfilled};
use crate::backend::cpu::element::Element;
use crate::backend::cpu::elementwise::assign_serial;
use crate::backend::cpu::simd::{Real, lanes};
use crate::backend::cpu::transpose::transpose;
use crate::backend::cpu::{Simd, spans};

const ROWS_AHEAD: usize = 8;

/// Lays `b` out as panels of `width` columns, each `depth × width`. Zeros complete the last vector.
#[inline(always)]
pub(super) fn panels<T: Real, S: Simd, E: Element<Sum = T>>(
    s: S,
    b: Matrix<E>,
    width: usize,
    packed: &mut [T],
) {
    let depth = b.rows().len();
    let n = b.cols().len();
    let data = b.data();
    let whole = n / width;
    if !n.is_multiple_of(lanes::<T, S>(s)) {
        packed[whole * width * depth..n.next_multiple_of(width) * depth].fill(T::zero());
    }
    match (b.rows().stride(), b.cols().stride()) {
        (_, Some(1)) => {
            // A few rows at a time, so that reads and writes both run along cache lines.
            for first in (0..depth).step_by(8) {
                for panel in 0..n.div_ceil(width) {
                    for p in first..depth.min(first + 8) {
                        let from = &data[b.rows().offset(p) + panel * width..];
                        prefetch_row(b, p + ROWS_AHEAD, panel * width, width);
                        let to = &mut packed[(panel * depth + p) * width..];
                        if panel < whole {
                            spans!(s, T, width, |at| at.store(to, at.load(from)));
                        } else {
                            spans!(s, T, n % width, |at| at.store(to, at.load(from)));
                        }
                    }
                }
            }
        }
        (Some(1), Some(stride)) => {
            let mut wide = unfilled(if E::as_sums(data).is_some() { 0 } else { width * depth });
            for first in (0..n).step_by(width) {
                let from = &data[first * stride..];
                let to = &mut packed[first * depth..];
                let cols = width.min(n - first);
                let from = if let Some(from) = E::as_sums(from) {
                    (from, stride)
                } else {
                    for (wide, column) in wide.chunks_mut(depth).zip(from.chunks(stride)).take(cols)
                    {
                        assign_serial(wide, &column[..depth]);
                    }
                    (&wide[..], depth)
                };
                transpose(from, (to, width), cols, depth);
            }
        }
        _ => {
            let columns: Vec<_> = (0..n).map(|j| b.cols().offset(j)).collect();
            for (columns, panel) in columns.chunks(width).zip(packed.chunks_mut(width * depth)) {
                for (p, to) in panel.chunks_exact_mut(width).enumerate() {
                    let from = &data[b.rows().offset(p)..];
                    for (to, &column) in to.iter_mut().zip(columns) {
                        *to = from[column].widen();
                    }
                }
            }
        }
    }
}

/// Lays a column-major `a` out as strips of `TILE_ROWS` rows, each `depth × TILE_ROWS`.
#[inline(always)]
pub(super) fn strips<T: Real>(a: Matrix<T>, packed: &mut [T]) {
    let m = a.rows().len();
    let depth = a.cols().len();
    let packed = &mut packed.as_chunks_mut::<TILE_ROWS>().0[..m.div_ceil(TILE_ROWS) * depth];
    for p in 0..depth {
        // They may straddle a further line.
        prefetch_row(a.t(), p + ROWS_AHEAD, 0, m + 15);
        let (whole, rest) = a.data()[a.cols().offset(p)..][..m].as_chunks::<TILE_ROWS>();
        for (to, values) in packed[p..].iter_mut().step_by(depth).zip(whole) {
            *to = *values;
        }
        if !rest.is_empty() {
            packed[whole.len() * depth + p][..rest.len()].copy_from_slice(rest);
        }
    }
}

/// The processor does not foresee jumps from row to row. The columns of `matrix` are contiguous.
#[inline(always)]
fn prefetch_row<T: Copy>(matrix: Matrix<T>, row: usize, first: usize, len: usize) {
    if row < matrix.rows().len() {
        prefetch(matrix.data().as_ptr().wrapping_add(matrix.rows().offset(row) + first), len);
    }
}
