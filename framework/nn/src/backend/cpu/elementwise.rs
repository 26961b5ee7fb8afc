//! Arithmetic on whole slices.

use super::buffer::unfilled;
use super::element::Element;
use super::simd::{Real, Vector, simd};
use super::{Simd, spans};
use crate::runtime::parallel;

/// `to += from`, on this thread.
pub(crate) fn add_serial<T: Real>(to: &mut [T], from: &[T]) {
    simd!(T, |s| spans!(s, T, to.len(), |at| at.store(to, at.stream(to) + at.stream(from))));
}

/// `to += from`.
pub(crate) fn add<T: Real>(to: &mut [T], from: &[T]) {
    assert_eq!(to.len(), from.len());
    for_row_runs(to, (1, 1), |first, to| add_serial(to, &from[first..]));
}

/// `to = from`, on this thread.
#[inline(always)]
pub(crate) fn assign_serial<T: Real, E: Element<Sum = T>>(to: &mut [T], from: &[E]) {
    match E::as_sums(from) {
        Some(from) => to.copy_from_slice(from),
        None => to.iter_mut().zip(from).for_each(|(to, from)| *to = from.widen()),
    }
}

/// `to = from`.
pub(crate) fn assign<T: Real>(to: &mut [T], from: &[impl Element<Sum = T>]) {
    assert_eq!(to.len(), from.len());
    for_row_runs(to, (1, 1), |first, to| assign_serial(to, &from[first..][..to.len()]));
}

pub(crate) fn copy<T: Real>(from: &[impl Element<Sum = T>]) -> Vec<T> {
    let mut to = unfilled(from.len());
    assign(&mut to, from);
    to
}

/// The nearest values of another type.
pub(crate) fn convert<E: Element>(from: &[impl Element<Sum = E::Sum>]) -> Vec<E> {
    let mut to = unfilled(from.len());
    for_row_runs(&mut to, (1, 1), |first, to| convert_serial(to, &from[first..]));
    to
}

/// [`convert`] on this thread, of as many values as `to` takes.
pub(crate) fn convert_serial<E: Element>(to: &mut [E], from: &[impl Element<Sum = E::Sum>]) {
    simd!(E::Sum, |_s| for (to, from) in to.iter_mut().zip(from) {
        *to = E::nearest(from.widen());
    });
}

pub(crate) fn add_or_assign<T: Real>(to: &mut [T], from: &[T], accumulate: bool) {
    if accumulate { add(to, from) } else { assign(to, from) }
}

/// Replaces each of `values` by `f` of it. This and the next are for functions so cheap that
/// memory is the limit, which need no chosen instruction set.
pub(crate) fn transform<T: Real>(values: &mut [T], f: impl Fn(T) -> T + Sync) {
    for_row_runs(values, (1, 1), |_, run| {
        for value in run {
            *value = f(*value);
        }
    });
}

/// Replaces each of `values` by `f` of it and of its counterpart in `other`.
pub(crate) fn combine<T: Real, U: Copy + Sync>(
    values: &mut [T],
    other: &[U],
    f: impl Fn(T, U) -> T + Sync,
) {
    assert_eq!(values.len(), other.len());
    for_row_runs(values, (1, 1), |first, run| {
        for (value, &other) in run.iter_mut().zip(&other[first..]) {
            *value = f(*value, other);
        }
    });
}

/// Adds `row` to each row of `matrix`.
pub(crate) fn add_to_rows<T: Real>(matrix: &mut [T], row: &[impl Element<Sum = T>]) {
    let cols = row.len().max(1);
    for_row_runs(matrix, (cols, 1), |_, matrix| {
        simd!(T, |s| for to in matrix.chunks_exact_mut(cols) {
            spans!(s, T, cols, |at| at.add_to(to, at.load(row)));
        });
    });
}

/// Short runs are summed in `T` and those sums in f64, so the error does not grow with the length.
#[inline(always)]
pub(crate) fn sum_row<T: Real, S: Simd>(s: S, row: &[impl Element<Sum = T>]) -> T {
    const RUN: usize = 512;
    if row.len() <= RUN {
        return sum_run(s, row);
    }
    let mut total = 0.;
    for run in row.chunks(RUN) {
        total += sum_run(s, run).to_f64();
    }
    T::from_f64(total)
}

#[inline(always)]
fn sum_run<T: Real, S: Simd>(s: S, run: &[impl Element<Sum = T>]) -> T {
    let mut sum = Vector::zero(s);
    spans!(s, T, run.len(), |at| sum = sum + at.load(run));
    sum.sum()
}

pub(crate) fn has_nan<T: Real>(values: &[T]) -> bool {
    // Without an early exit the loop is vectorised.
    let scan = |part: &[T]| simd!(T, |_s| part.iter().fold(false, |any, x| any | x.is_nan()));
    // A part must be long to be worth another thread, since it is only read.
    let chunk = parallel::items_per_task(values.len().div_ceil(8), 1) * 8;
    parallel::map_parts(values.chunks(chunk), scan).contains(&true)
}

/// Cuts a matrix into a run of rows for each task, and gives `f` each with its first row's number.
pub(crate) fn for_row_runs<T: Send>(
    matrix: &mut [T],
    (cols, cost_per_element): (usize, usize),
    f: impl Fn(usize, &mut [T]) + Sync,
) {
    let cols = cols.max(1);
    let rows = parallel::items_per_task(matrix.len() / cols, cols * cost_per_element);
    parallel::for_each_part(matrix.chunks_mut(rows * cols).enumerate(), |(task, run)| {
        f(task * rows, run)
    });
}
