//! Copies of operands in the order that the tile kernel reads them.

use super::block::TILE_ROWS;
use super::matrix::Matrix;
use crate::kernels::simd::{Real, Simd, spans};
use crate::kernels::transpose::transpose;

/// Lays `b` out as panels of `width` columns, each `depth × width`, the last padded with zeros.
#[inline(always)]
pub(super) fn panels<T: Real, S: Simd>(s: S, b: Matrix<T>, width: usize, packed: &mut [T]) {
    let (depth, n, data) = (b.rows().len(), b.cols().len(), b.data());
    let whole = n / width;
    packed[whole * width * depth..n.next_multiple_of(width) * depth].fill(T::zero());
    match (b.rows().stride(), b.cols().stride()) {
        (_, Some(1)) => {
            // A few rows at a time, so that reads and writes both run along cache lines.
            for first in (0..depth).step_by(8) {
                for panel in 0..n.div_ceil(width) {
                    for p in first..depth.min(first + 8) {
                        let from = &data[b.rows().offset(p) + panel * width..];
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
            for first in (0..n).step_by(width) {
                let (from, to) = (&data[first * stride..], &mut packed[first * depth..]);
                transpose((from, stride), (to, width), width.min(n - first), depth);
            }
        }
        _ => {
            for (p, j) in (0..depth).flat_map(|p| (0..n).map(move |j| (p, j))) {
                packed[(j / width * depth + p) * width + j % width] =
                    data[b.rows().offset(p) + b.cols().offset(j)];
            }
        }
    }
}

/// Lays a column-major `a` out as strips of `TILE_ROWS` rows, each `depth × TILE_ROWS`.
#[inline(always)]
pub(super) fn strips<T: Real>(a: Matrix<T>, packed: &mut [T]) {
    let (m, depth) = (a.rows().len(), a.cols().len());
    for p in 0..depth {
        let (whole, rest) = a.data()[a.cols().offset(p)..][..m].as_chunks::<TILE_ROWS>();
        for (strip, values) in whole.iter().enumerate() {
            packed[(strip * depth + p) * TILE_ROWS..][..TILE_ROWS].copy_from_slice(values);
        }
        for (row, &value) in rest.iter().enumerate() {
            packed[(whole.len() * depth + p) * TILE_ROWS + row] = value;
        }
    }
}
