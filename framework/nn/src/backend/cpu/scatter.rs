//! Adding gradients back to the places that an index picked. Each task owns a part of the sums, so
//! repeated positions add up in a fixed order.

use super::elementwise::for_row_runs;
use super::simd::{Real, simd, spans};
use crate::runtime::parallel;

/// An array as (outer, `len`, `inner`), from whose middle axis `picked` positions were taken.
#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    pub len: usize,
    pub picked: usize,
    pub inner: usize,
}

/// Adds row (o, p) of `terms` to row (o, `positions[p]`) of `sums`. Without `accumulate`, the sums
/// start at zero. A position beyond the axis is skipped.
pub(crate) fn add_rows<T: Real>(
    sums: &mut [T],
    Lanes { len, picked, inner }: Lanes,
    positions: &[usize],
    terms: &[T],
    accumulate: bool,
) {
    for_row_runs(sums, (inner, 1), |first, run| {
        if !accumulate {
            run.fill(T::zero());
        }
        let own = first..first + run.len() / inner;
        simd!(T, |s| for outer in own.start / len..own.end.div_ceil(len) {
            let rows = terms[outer * picked * inner..].chunks_exact(inner);
            for (row, &position) in rows.zip(positions) {
                if position < len && own.contains(&(outer * len + position)) {
                    let sum = &mut run[(outer * len + position - first) * inner..][..inner];
                    spans!(s, T, inner, |at| at.add_to(sum, at.load(row)));
                }
            }
        });
    });
}

/// [`add_rows`] with a position for each element of `terms`.
pub(crate) fn add_elements<T: Real>(
    sums: &mut [T],
    Lanes { len, picked, inner }: Lanes,
    positions: &[usize],
    terms: &[T],
    accumulate: bool,
) {
    for_row_runs(sums, (len * inner, 1), |first, run| {
        if !accumulate {
            run.fill(T::zero());
        }
        for (outer, sums) in (first..).zip(run.chunks_exact_mut(len * inner)) {
            let own = outer * picked * inner..(outer + 1) * picked * inner;
            let pairs = positions[own.clone()].iter().zip(&terms[own]);
            for (lane, (&position, &term)) in (0..inner).cycle().zip(pairs) {
                if position < len {
                    sums[position * inner + lane] += term;
                }
            }
        }
    });
}

/// For each (outer, inner), the first position at which `values` has the `wanted` one, or else the last.
pub(crate) fn find<T: Real>(values: &[T], lanes: Lanes, wanted: &[T]) -> Vec<usize> {
    let Lanes { len, inner, .. } = lanes;
    let mut positions = vec![0; wanted.len()];
    let chunk = parallel::items_per_task(wanted.len(), len);
    parallel::for_each_part(positions.chunks_mut(chunk).enumerate(), |(task, positions)| {
        for (at, position) in (task * chunk..).zip(positions) {
            let lane = values[at / inner * len * inner + at % inner..].iter().step_by(inner);
            *position = lane.take(len).position(|&value| value == wanted[at]).unwrap_or(len - 1);
        }
    });
    positions
}
