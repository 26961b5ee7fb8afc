//! Sums down the columns of a dense matrix: bias gradients, and statistics per channel.

use std::ops::Range;

use super::element::Element;
use super::simd::{Real, Span, Vector, simd};
use super::{Simd, spans};
use crate::runtime::parallel;

/// The elements in the rows that a kernel works on at a time, going down one span of columns after
/// another. The constants and sums of those columns then stay in registers, and the rows in L1.
pub(crate) fn block_len(cols: usize) -> usize {
    const BLOCK_ELEMENTS: usize = 1024;
    // Few enough for the prefetcher to follow, and enough to pay for loading the constants.
    const FEWEST_ROWS: usize = 8;
    // A longer sum of one term after another would lose precision.
    const MOST_ROWS: usize = 32;
    (BLOCK_ELEMENTS / cols).clamp(FEWEST_ROWS, MOST_ROWS) * cols
}

/// `N` terms to sum, for every element of a matrix.
pub(crate) trait Terms<T: Real, const N: usize>: Sync {
    /// Their sums `at` some columns, over the rows of `cols` elements that make up the range `block`.
    fn sum<S: Simd>(&self, at: Span<T, S>, block: Range<usize>, cols: usize) -> [Vector<T, S>; N];
}

impl<T: Real, E: Element<Sum = T>> Terms<T, 1> for [E] {
    #[inline(always)]
    fn sum<S: Simd>(&self, at: Span<T, S>, block: Range<usize>, cols: usize) -> [Vector<T, S>; 1] {
        let mut sum = at.zero();
        for row in self[block.clone()].chunks_exact(cols) {
            at.prefetch(row, block.len());
            sum = sum + at.load(row);
        }
        [sum]
    }
}

/// The sum of each column of `matrix`.
pub(crate) fn sums<T: Real>(matrix: &[impl Element<Sum = T>], cols: usize) -> Vec<T> {
    let [sums] = sum_terms(matrix, matrix.len() / cols.max(1), cols);
    sums.into_iter().map(T::from_f64).collect()
}

/// The sum of each term over the rows. Short runs are summed in `T` and those sums in f64, so the
/// error does not grow with the number of rows.
pub(crate) fn sum_terms<T: Real, const N: usize>(
    terms: &(impl Terms<T, N> + ?Sized),
    rows: usize,
    cols: usize,
) -> [Vec<f64>; N] {
    const RUN_ROWS: usize = 512;
    if cols == 0 {
        return std::array::from_fn(|_| Vec::new());
    }
    let per_task = parallel::items_per_task(rows, N * cols);
    let parts = parallel::map_parts((0..rows).step_by(per_task), |first| {
        let mut totals = vec![0f64; N * cols];
        let mut run = vec![T::zero(); N * cols];
        let end = rows.min(first + per_task);
        for first in (first..end).step_by(RUN_ROWS) {
            simd!(T, |s| add_run(s, terms, first..end.min(first + RUN_ROWS), cols, &mut run));
            for (total, sum) in totals.iter_mut().zip(&mut run) {
                *total += std::mem::replace(sum, T::zero()).to_f64();
            }
        }
        totals
    });
    std::array::from_fn(|term| {
        (0..cols).map(|col| parts.iter().map(|part| part[term * cols + col]).sum()).collect()
    })
}

#[inline(always)]
fn add_run<T: Real, S: Simd, const N: usize>(
    s: S,
    terms: &(impl Terms<T, N> + ?Sized),
    rows: Range<usize>,
    cols: usize,
    run: &mut [T],
) {
    let end = rows.end * cols;
    let block_len = block_len(cols);
    for first in (rows.start * cols..end).step_by(block_len) {
        spans!(s, T, cols, |at| {
            let sums = terms.sum(at, first..end.min(first + block_len), cols);
            for (term, sum) in sums.into_iter().enumerate() {
                at.shift(term * cols).add_to(run, sum);
            }
        });
    }
}
