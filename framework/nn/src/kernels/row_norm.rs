//! Normalisation of each row of a matrix: layer norm and RMS norm.

use super::elementwise::sum_row;
use super::simd::{Real, Simd, Vector, simd, spans};
use super::{columns, unfilled};
use crate::parallel;

#[derive(Clone, Copy)]
pub(crate) struct RowNorm {
    pub cols: usize,
    pub eps: f64,
    pub remove_mean: bool,
}

/// What normalises a row: `(x - mean) * inverse_std`.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowStatistics<T> {
    mean: T,
    inverse_std: T,
}

impl RowNorm {
    fn rows_per_task(&self, len: usize) -> usize {
        parallel::items_per_task(len / self.cols, 3 * self.cols)
    }

    #[inline(always)]
    fn measure<T: Real, S: Simd>(&self, s: S, x: &[T]) -> RowStatistics<T> {
        let per_column = T::from_f64(1. / self.cols as f64);
        let mean = if self.remove_mean { sum_row(s, x) * per_column } else { T::zero() };
        let mut squares = Vector::zero(s);
        spans!(s, T, x.len(), |at| {
            let deviation = at.pad(at.load(x) - Vector::splat(s, mean), 0.);
            squares = deviation.mul_add(deviation, squares);
        });
        RowStatistics {
            mean,
            inverse_std: (squares.sum() * per_column + T::from_f64(self.eps)).sqrt().recip(),
        }
    }

    pub fn forward<T: Real>(
        &self,
        x: &[T],
        gain: &[T],
        shift: Option<&[T]>,
    ) -> (Vec<T>, Vec<RowStatistics<T>>) {
        let cols = self.cols;
        let rows = self.rows_per_task(x.len());
        let mut y = unfilled(x.len());
        let mut statistics =
            vec![RowStatistics { mean: T::zero(), inverse_std: T::zero() }; x.len() / cols];
        let outputs = y.chunks_mut(rows * cols).zip(statistics.chunks_mut(rows));
        parallel::for_each_part(x.chunks(rows * cols).zip(outputs), |(x, (y, statistics))| {
            simd!(T, |s| for ((x, y), row) in
                x.chunks_exact(cols).zip(y.chunks_exact_mut(cols)).zip(&mut *statistics)
            {
                *row = self.measure(s, x);
                let mean = Vector::splat(s, row.mean);
                let inverse_std = Vector::splat(s, row.inverse_std);
                spans!(s, T, cols, |at| {
                    let scaled = (at.load(x) - mean) * inverse_std * at.load(gain);
                    at.store(
                        y,
                        if let Some(shift) = shift { scaled + at.load(shift) } else { scaled },
                    );
                });
            });
        });
        (y, statistics)
    }

    /// Turns `dy` into the input's gradient, and returns the gain's followed by the shift's.
    pub fn backward<T: Real>(
        &self,
        x: &[T],
        statistics: &[RowStatistics<T>],
        gain: &[T],
        dy: &mut [T],
    ) -> Vec<T> {
        // Parameter gradients are summed in runs, so that their error does not grow with the rows.
        const RUN_ROWS: usize = 256;
        let cols = self.cols;
        let rows = self.rows_per_task(x.len());
        let runs = parallel::map_parts(dy.chunks_mut(rows * cols).enumerate(), |(task, dy)| {
            let mut runs = vec![T::zero(); (dy.len() / cols).div_ceil(RUN_ROWS) * 2 * cols];
            simd!(T, |s| for (i, dy) in dy.chunks_exact_mut(cols).enumerate() {
                let row = task * rows + i;
                let sums = &mut runs[i / RUN_ROWS * 2 * cols..][..2 * cols];
                self.backward_row(s, (&x[row * cols..][..cols], statistics[row]), gain, dy, sums);
            });
            runs
        });
        columns::sums(&runs.concat(), 2 * cols)
    }

    #[inline(always)]
    fn backward_row<T: Real, S: Simd>(
        &self,
        s: S,
        (x, row): (&[T], RowStatistics<T>),
        gain: &[T],
        dy: &mut [T],
        sums: &mut [T],
    ) {
        let mean = Vector::splat(s, row.mean);
        let inverse_std = Vector::splat(s, row.inverse_std);
        let mut total = Vector::zero(s);
        let mut moment = Vector::zero(s);
        spans!(s, T, x.len(), |at| {
            let normalised = (at.load(x) - mean) * inverse_std;
            let dy = at.load(dy);
            at.add_to(sums, dy * normalised);
            at.shift(x.len()).add_to(sums, dy);
            total = dy.mul_add(at.load(gain), total);
            moment = (dy * at.load(gain)).mul_add(normalised, moment);
        });
        let per_column = T::from_f64(1. / self.cols as f64);
        let total =
            Vector::splat(s, if self.remove_mean { total.sum() * per_column } else { T::zero() });
        let moment = Vector::splat(s, moment.sum() * per_column) * inverse_std;
        spans!(s, T, x.len(), |at| {
            let through_statistics = (at.load(x) - mean).mul_add(moment, total);
            at.store(dy, (at.load(dy) * at.load(gain) - through_statistics) * inverse_std);
        });
    }
}
