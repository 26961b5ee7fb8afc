//! Row norms with one gain and one shift for a whole row: weight norm, and instance norm with the channels first.

use super::cpu::RowStatistics;
use super::{GAIN, RowNorm, SHIFT, X, standardise};
use crate::ops::prelude::cpu::*;

/// Its input is any number of samples, each with a row for each channel. It may lack the shift, or that and the gain.
pub(in crate::ops) struct ScaledRows {
    rows: RowNorm,
    channels: usize,
    /// Multiplies every gain.
    factor: f64,
}

impl ScaledRows {
    /// Gives each row a mean of 0 and a variance of 1 before its gain.
    pub fn standardising(channels: usize, cols: usize, eps: f64) -> Self {
        Self { rows: RowNorm { cols, eps, remove_mean: true }, channels, factor: 1. }
    }

    /// Gives each row a Euclidean norm of 1 before its gain.
    pub fn to_unit_length(channels: usize, cols: usize) -> Self {
        let rows = RowNorm { cols, eps: 0., remove_mean: false };
        Self { rows, channels, factor: (cols as f64).sqrt().recip() }
    }

    fn gain_of<T: Real>(&self, row: usize, gains: Option<&[T]>) -> T {
        gains.map_or(T::one(), |gains| gains[row % self.channels]) * T::from_f64(self.factor)
    }
}

impl Op for ScaledRows {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let RowNorm { cols, eps, remove_mean } = self.rows;
        let samples = inputs[X].elem_count() / (self.channels * cols);
        let rows = inputs[X].reshape((samples, self.channels, cols))?;
        let mut y = (standardise(&rows, remove_mean, eps)? * self.factor)?;
        if let Some(gain) = inputs.get(GAIN) {
            y = y.broadcast_mul(&gain.reshape((self.channels, 1))?)?;
        }
        if let Some(shift) = inputs.get(SHIFT) {
            y = y.broadcast_add(&shift.reshape((self.channels, 1))?)?;
        }
        y.reshape(inputs[X].shape())
    }

    fn keeps(&self, input: usize, _: &Wanted) -> bool {
        input != SHIFT
    }
}

impl ComposedOnCuda for ScaledRows {}

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for ScaledRows {
    type Saved = Vec<RowStatistics<T>>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Self::Saved)> {
        let (x, gains, shifts) =
            (call.read(X)?, call.read_optional(GAIN)?, call.read_optional(SHIFT)?);
        let (gains, shifts) = (gains.as_deref(), shifts.as_deref());
        let (cols, rows) = (self.rows.cols, self.rows.rows_per_task(x.len()));
        let mut y = unfilled(x.len());
        let parts = x.chunks(rows * cols).zip(y.chunks_mut(rows * cols)).enumerate();
        let statistics = parallel::map_parts(parts, |(task, (x, y))| {
            let mut statistics = Vec::with_capacity(rows);
            let rows = (task * rows..).zip(x.chunks_exact(cols).zip(y.chunks_exact_mut(cols)));
            simd!(T, |s| for (row, (x, y)) in rows {
                let measured = self.rows.measure(s, x);
                let mean = Vector::splat(s, measured.mean);
                let scale = Vector::splat(s, measured.inverse_std * self.gain_of(row, gains));
                let shift =
                    Vector::splat(s, shifts.map_or(T::zero(), |all| all[row % self.channels]));
                spans!(s, T, cols, |at| at.store(y, (at.load(x) - mean).mul_add(scale, shift)));
                statistics.push(measured);
            });
            statistics
        });
        Ok((y, statistics.concat()))
    }

    fn backward(
        &self,
        statistics: &Self::Saved,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let (x, gains) = (back.read(X)?, back.optional(GAIN).map(elements::<T>).transpose()?);
        let gains = gains.as_deref();
        let (cols, rows) = (self.rows.cols, self.rows.rows_per_task(x.len()));
        let mut dy = dy.into_vec::<T>()?;
        let parts = x.chunks(rows * cols).zip(dy.chunks_mut(rows * cols)).enumerate();
        let sums = parallel::map_parts(parts, |(task, (x, dy))| {
            let mut sums = Vec::with_capacity(rows);
            let rows = (task * rows..).zip(x.chunks_exact(cols).zip(dy.chunks_exact_mut(cols)));
            simd!(T, |s| for (row, (x, dy)) in rows {
                sums.push(self.backward_row(s, x, statistics[row], self.gain_of(row, gains), dy));
            });
            sums
        });
        let (d_gains, d_shifts): (Vec<_>, Vec<_>) = sums.into_iter().flatten().unzip();
        back.give(SHIFT, || columns::sums(&d_shifts, self.channels))?;
        back.give(GAIN, || columns::sums(&d_gains, self.channels))?;
        back.give(X, || dy)
    }
}

impl ScaledRows {
    /// Turns `dy` into the gradient of the row `x`, and returns its terms in those of the gain and the shift.
    #[inline(always)]
    fn backward_row<T: Real, S: Simd>(
        &self,
        s: S,
        x: &[impl Element<Sum = T>],
        RowStatistics { mean, inverse_std }: RowStatistics<T>,
        gain: T,
        dy: &mut [T],
    ) -> (T, T) {
        let mean = Vector::splat(s, mean);
        let mut total = Vector::zero(s);
        let mut moment = Vector::zero(s);
        spans!(s, T, x.len(), |at| {
            let dy = at.load(dy);
            total = total + dy;
            moment = dy.mul_add(at.load(x) - mean, moment);
        });
        let (total, moment) = (total.sum(), moment.sum() * inverse_std);
        let per_column = T::from_f64(1. / x.len() as f64);
        let offset = if self.rows.remove_mean { total * per_column } else { T::zero() };
        let offset = Vector::splat(s, offset);
        let slope = Vector::splat(s, moment * inverse_std * per_column);
        let scale = Vector::splat(s, gain * inverse_std);
        spans!(s, T, x.len(), |at| {
            let through_statistics = (at.load(x) - mean).mul_add(slope, offset);
            at.store(dy, (at.load(dy) - through_statistics) * scale);
        });
        (moment * T::from_f64(self.factor), total)
    }
}
