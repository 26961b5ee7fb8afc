//! Softmax and its relatives, a row at a time.

use super::Softmax;
use crate::backend::cpu::elementwise::sum_row;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Softmax {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        call.keep_output();
        let cols = call.inputs[0].dim(D::Minus1)?;
        let mut y = elementwise::copy(&call.read(0)?);
        for_row_runs(&mut y, (cols, 4), |_, run| {
            simd!(T, |s| for row in run.chunks_exact_mut(cols) {
                if self.log { log_softmax(s, row) } else { softmax(s, row, T::nan()) }
            });
        });
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let cols = back.output().dim(D::Minus1)?;
        let y = &*elements::<T>(back.output())?;
        let mut dy = dy.into_vec::<T>()?;
        for_row_runs(&mut dy, (cols, 2), |first, run| {
            let rows = y[first * cols..].chunks_exact(cols).zip(run.chunks_exact_mut(cols));
            simd!(T, |s| for (y, dy) in rows {
                if self.log {
                    log_softmax_backward(s, y, dy)
                } else {
                    softmax_backward(s, y, dy, T::one())
                }
            });
        });
        back.give(0, || dy)
    }
}

/// The row's maximum, or zero if every element is masked out with -∞.
#[inline(always)]
fn offset<T: Real, S: Simd>(s: S, row: &[impl Element<Sum = T>]) -> T {
    let mut max = Vector::splat(s, T::neg_infinity());
    spans!(s, T, row.len(), |at| max = max.max(at.pad(at.load(row), f64::NEG_INFINITY)));
    if max.largest() == T::neg_infinity() { T::zero() } else { max.largest() }
}

/// Splits ln Σ eˣ into the row's maximum and the rest, which is small and so keeps its precision.
#[inline(always)]
pub(crate) fn log_sum_exp<T: Real, S: Simd>(s: S, row: &[impl Element<Sum = T>]) -> (T, T) {
    let max = offset(s, row);
    let mut sum = Vector::zero(s);
    spans!(s, T, row.len(), |at| {
        sum = sum + at.pad((at.load(row) - Vector::splat(s, max)).exp_of_negative(), 0.);
    });
    (max, sum.sum().ln())
}

/// In place. A row that is all -∞ becomes `if_all_masked`.
#[inline(always)]
pub(crate) fn softmax<T: Real, S: Simd>(s: S, row: &mut [T], if_all_masked: T) {
    let max = Vector::splat(s, offset(s, row));
    let mut sum = Vector::zero(s);
    spans!(s, T, row.len(), |at| {
        let exponential = (at.load(row) - max).exp_of_negative();
        at.store(row, exponential);
        sum = sum + at.pad(exponential, 0.);
    });
    if sum.sum() == T::zero() {
        return row.fill(if_all_masked);
    }
    let scale = Vector::splat(s, sum.sum().recip());
    spans!(s, T, row.len(), |at| at.store(row, at.load(row) * scale));
}

/// Turns the gradient of a row of probabilities `y` into that of its logits, times `scale`.
#[inline(always)]
pub(crate) fn softmax_backward<T: Real, S: Simd>(s: S, y: &[T], dy: &mut [T], scale: T) {
    let mut dot = Vector::zero(s);
    spans!(s, T, dy.len(), |at| dot = at.load(dy).mul_add(at.load(y), dot));
    let dot = Vector::splat(s, dot.sum());
    let scale = Vector::splat(s, scale);
    spans!(s, T, dy.len(), |at| at.store(dy, (at.load(dy) - dot) * at.load(y) * scale));
}

/// In place.
#[inline(always)]
fn log_softmax<T: Real, S: Simd>(s: S, row: &mut [T]) {
    let (max, rest) = log_sum_exp(s, row);
    let max = Vector::splat(s, max);
    let rest = Vector::splat(s, rest);
    spans!(s, T, row.len(), |at| at.store(row, at.load(row) - max - rest));
}

/// Turns the gradient of a row of log probabilities into that of its logits.
#[inline(always)]
fn log_softmax_backward<T: Real, S: Simd>(s: S, log_probabilities: &[T], dy: &mut [T]) {
    let total = Vector::splat(s, sum_row(s, dy));
    spans!(s, T, dy.len(), |at| {
        at.store(dy, at.load(dy) - at.load(log_probabilities).exp_of_negative() * total);
    });
}
