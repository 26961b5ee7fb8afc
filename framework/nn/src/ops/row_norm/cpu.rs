use super::{GAIN, RowNorm, SHIFT, X};
use crate::backend::cpu::elementwise::sum_row;
use crate::ops::prelude::cpu::*;

/// What normalises a row: `(x - mean) * inverse_std`.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowStatistics<T> {
    pub mean: T,
    pub inverse_std: T,
}

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for RowNorm {
    type Saved = Vec<RowStatistics<T>>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Self::Saved)> {
        let (x, gain, shift) = (call.read(X)?, call.read_wide(GAIN)?, call.read_optional(SHIFT)?);
        let (gain, shift) = (&*gain, shift.as_deref());
        let cols = self.cols;
        let rows = self.rows_per_task(x.len());
        let mut y = unfilled(x.len());
        let mut statistics =
            vec![RowStatistics { mean: T::zero(), inverse_std: T::zero() }; x.len() / cols];
        let outputs = y.chunks_mut(rows * cols).zip(statistics.chunks_mut(rows));
        parallel::for_each_part(x.chunks(rows * cols).zip(outputs), |(x, (y, statistics))| {
            let rows = x.chunks_exact(cols).zip(y.chunks_exact_mut(cols)).zip(statistics);
            simd!(T, |s| for ((x, y), row) in rows {
                *row = self.measure(s, x);
                let mean = Vector::splat(s, row.mean);
                let inverse_std = Vector::splat(s, row.inverse_std);
                spans!(s, T, cols, |at| {
                    let scaled = (at.load(x) - mean) * inverse_std * at.load(gain);
                    let shifted = if let Some(by) = shift { scaled + at.load(by) } else { scaled };
                    at.store(y, shifted);
                });
            });
        });
        Ok((y, statistics))
    }

    fn backward(
        &self,
        statistics: &Self::Saved,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let (x, gain) = (&*back.read(X)?, &*back.read_wide(GAIN)?);
        let mut dy = dy.into_vec::<T>()?;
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
        let mut d_gain = columns::sums(&runs.concat(), 2 * cols);
        back.give(SHIFT, || d_gain[cols..].to_vec())?;
        d_gain.truncate(cols);
        back.give(GAIN, || d_gain)?;
        back.give(X, || dy)
    }
}

impl RowNorm {
    pub(super) fn rows_per_task(&self, len: usize) -> usize {
        parallel::items_per_task(len / self.cols, 3 * self.cols)
    }

    #[inline(always)]
    pub(super) fn measure<T: Real, S: Simd>(
        &self,
        s: S,
        x: &[impl Element<Sum = T>],
    ) -> RowStatistics<T> {
        let per_column = T::from_f64(1. / self.cols as f64);
        let mean = if self.remove_mean { sum_row(s, x) * per_column } else { T::zero() };
        let mut squares = Vector::zero(s);
        spans!(s, T, x.len(), |at| {
            let deviation = at.pad(at.load(x) - Vector::splat(s, mean), 0.);
            squares = deviation.mul_add(deviation, squares);
        });
        let variance = squares.sum() * per_column;
        RowStatistics { mean, inverse_std: (variance + T::from_f64(self.eps)).sqrt().recip() }
    }

    /// Turns `dy` into the input's gradient, and adds to the `sums` of the gain's followed by the shift's.
    #[inline(always)]
    fn backward_row<T: Real, S: Simd>(
        &self,
        s: S,
        (x, row): (&[impl Element<Sum = T>], RowStatistics<T>),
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
