//! Sums down the columns of a dense matrix: bias gradients, and statistics per channel.

use std::ops::Range;

use super::simd::{Real, Simd, Span, Vector, simd, spans};
use crate::parallel;

/// `N` terms to sum, for every element of a matrix.
pub(crate) trait Terms<T: Real, const N: usize>: Sync {
    /// The terms at `columns` of the row that starts at element `row`.
    fn at<S: Simd>(&self, columns: Span<T, S>, row: usize) -> [Vector<T, S>; N];
}

impl<T: Real> Terms<T, 1> for [T] {
    #[inline(always)]
    fn at<S: Simd>(&self, columns: Span<T, S>, row: usize) -> [Vector<T, S>; 1] {
        [columns.shift(row).load(self)]
    }
}

/// The sum of each column of `matrix`.
pub(crate) fn sums<T: Real>(matrix: &[T], cols: usize) -> Vec<T> {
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
    let per_task = parallel::items_per_task(rows, cols);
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
    // Few enough rows for the prefetcher to follow, and enough to pay for updating `run`.
    const BLOCK_ROWS: usize = 8;
    let mut row = rows.start;
    while row < rows.end {
        let block = if rows.end - row >= BLOCK_ROWS { BLOCK_ROWS } else { 1 };
        spans!(s, T, cols, |at| {
            let mut sums = terms.at(at, row * cols);
            if block == BLOCK_ROWS {
                for below in 1..BLOCK_ROWS {
                    for (sum, term) in sums.iter_mut().zip(terms.at(at, (row + below) * cols)) {
                        *sum = *sum + term;
                    }
                }
            }
            for (term, sum) in sums.into_iter().enumerate() {
                at.shift(term * cols).add_to(run, sum);
            }
        });
        row += block;
    }
}
