//! Softmax and its relatives, a row at a time.

use super::simd::{Real, Simd, Vector, spans};

/// The row's maximum, or zero if every element is masked out with -∞.
#[inline(always)]
fn offset<T: Real, S: Simd>(s: S, row: &[T]) -> T {
    let mut max = Vector::splat(s, T::neg_infinity());
    spans!(s, T, row.len(), |at| max = max.max(at.pad(at.load(row), f64::NEG_INFINITY)));
    if max.largest() == T::neg_infinity() { T::zero() } else { max.largest() }
}

/// Splits ln Σ eˣ into the row's maximum and the rest, which is small and so keeps its precision.
#[inline(always)]
pub(crate) fn log_sum_exp<T: Real, S: Simd>(s: S, row: &[T]) -> (T, T) {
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

/// Turns the gradient of a row of probabilities into that of its logits, times `scale`.
#[inline(always)]
pub(crate) fn softmax_backward<T: Real, S: Simd>(
    s: S,
    probabilities: &[T],
    dy: &mut [T],
    scale: T,
) {
    let mut dot = Vector::zero(s);
    spans!(s, T, dy.len(), |at| dot = at.load(dy).mul_add(at.load(probabilities), dot));
    let dot = Vector::splat(s, dot.sum());
    let scale = Vector::splat(s, scale);
    spans!(s, T, dy.len(), |at| at.store(dy, (at.load(dy) - dot) * at.load(probabilities) * scale));
}

/// In place.
#[inline(always)]
pub(crate) fn log_softmax<T: Real, S: Simd>(s: S, row: &mut [T]) {
    let (max, rest) = log_sum_exp(s, row);
    let max = Vector::splat(s, max);
    let rest = Vector::splat(s, rest);
    spans!(s, T, row.len(), |at| at.store(row, at.load(row) - max - rest));
}

/// Turns the gradient of a row of log probabilities into that of its logits.
#[inline(always)]
pub(crate) fn log_softmax_backward<T: Real, S: Simd>(s: S, log_probabilities: &[T], dy: &mut [T]) {
    let total = Vector::splat(s, super::elementwise::sum_row(s, dy));
    spans!(s, T, dy.len(), |at| {
        at.store(dy, at.load(dy) - at.load(log_probabilities).exp_of_negative() * total);
    });
}
