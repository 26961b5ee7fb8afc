//! Arithmetic on whole slices.

use super::simd::{Real, Simd, Vector, simd, spans};
use super::unfilled;
use crate::parallel;

/// `to += from`, on this thread.
pub(crate) fn add_serial<T: Real>(to: &mut [T], from: &[T]) {
    simd!(T, |s| spans!(s, T, to.len(), |at| at.store(to, at.stream(to) + at.stream(from))));
}

/// `to += from`.
pub(crate) fn add<T: Real>(to: &mut [T], from: &[T]) {
    assert_eq!(to.len(), from.len());
    let chunk = parallel::items_per_task(to.len(), 1);
    parallel::for_each(to.chunks_mut(chunk).zip(from.chunks(chunk)), |(to, from)| {
        add_serial(to, from);
    });
}

/// `to = from`.
pub(crate) fn assign<T: Real>(to: &mut [T], from: &[T]) {
    assert_eq!(to.len(), from.len());
    let chunk = parallel::items_per_task(to.len(), 1);
    parallel::for_each(to.chunks_mut(chunk).zip(from.chunks(chunk)), |(to, from)| {
        to.copy_from_slice(from);
    });
}

pub(crate) fn copy<T: Real>(from: &[T]) -> Vec<T> {
    let mut to = unfilled(from.len());
    assign(&mut to, from);
    to
}

pub(crate) fn add_or_assign<T: Real>(to: &mut [T], from: &[T], accumulate: bool) {
    if accumulate { add(to, from) } else { assign(to, from) }
}

/// Adds `row` to each row of `matrix`.
pub(crate) fn add_to_rows<T: Real>(matrix: &mut [T], row: &[T]) {
    let cols = row.len().max(1);
    for_row_runs(matrix, (cols, 1), |_, matrix| {
        simd!(T, |s| for to in matrix.chunks_exact_mut(cols) {
            spans!(s, T, cols, |at| at.add_to(to, at.load(row)));
        });
    });
}

/// `a + b`, where `b` is as long as `a` or repeats along it.
pub(crate) fn sum_of<T: Real>(a: &[T], b: &[T]) -> Vec<T> {
    if a.len() != b.len() {
        let mut sum = copy(a);
        add_to_rows(&mut sum, b);
        return sum;
    }
    let (mut sum, chunk) = (unfilled(a.len()), parallel::items_per_task(a.len(), 1));
    parallel::for_each(
        sum.chunks_mut(chunk).zip(a.chunks(chunk).zip(b.chunks(chunk))),
        |(sum, (a, b))| {
            simd!(T, |s| spans!(s, T, a.len(), |at| at.store(sum, at.stream(a) + at.stream(b))));
        },
    );
    sum
}

/// Short runs are summed in `T` and those sums in f64, so the error does not grow with the length.
#[inline(always)]
pub(crate) fn sum_row<T: Real, S: Simd>(s: S, row: &[T]) -> T {
    let mut total = 0.;
    for run in row.chunks(512) {
        let mut sum = Vector::zero(s);
        spans!(s, T, run.len(), |at| sum = sum + at.load(run));
        total += sum.sum().to_f64();
    }
    T::from_f64(total)
}

/// Cuts a matrix into a run of rows for each task, and gives `f` each with its first row's number.
pub(crate) fn for_row_runs<T: Send>(
    matrix: &mut [T],
    (cols, cost_per_element): (usize, usize),
    f: impl Fn(usize, &mut [T]) + Sync,
) {
    let cols = cols.max(1);
    let rows = parallel::items_per_task(matrix.len() / cols, cols * cost_per_element);
    parallel::for_each(matrix.chunks_mut(rows * cols).enumerate(), |(task, run)| {
        f(task * rows, run)
    });
}
