//! The few largest elements along an axis.

#[cfg(test)]
mod tests;

use std::cmp::Ordering;

use candle_core::WithDType;
use candle_core::shape::Dim;

use crate::backend::device::moved;
use crate::graph::traced;
use crate::ops::prelude::cpu::*;

/// What [`topk`] gives. Both have `k` in place of the axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopK {
    /// From the largest down.
    pub values: Tensor,
    /// Where those are along the axis, as u32.
    pub indices: Tensor,
}

/// The `k` largest elements along `dim`. A NaN is the largest, and the first of equals comes first. The host chooses them, so it
/// waits for a GPU.
pub fn topk(x: &Tensor, k: usize, dim: impl Dim) -> Result<TopK> {
    along(x, k, dim.to_index(x.shape(), "topk")?)
}

fn along(x: &Tensor, k: usize, dim: usize) -> Result<TopK> {
    if k > x.dims()[dim] {
        bail!("topk: axis {dim} of input {:?} has fewer than {k} elements", x.dims())
    }
    let (x, last) = (operand(x).contiguous()?, x.rank() - 1);
    let rows = moved(&x, &Device::Cpu)?.transpose(dim, last)?;
    let positions = match widened(x.dtype()) {
        DType::F32 => largest_of_rows::<f32>(&rows, k),
        DType::F64 => largest_of_rows::<f64>(&rows, k),
        _ => largest_of_rows::<i64>(&rows, k),
    }?;
    let indices = Tensor::from_vec(positions, [&rows.dims()[..last], &[k]].concat(), &Device::Cpu)?;
    let indices = moved(&indices.transpose(dim, last)?.contiguous()?, x.device())?;
    let values =
        if indices.elem_count() == 0 { x.narrow(dim, 0, k) } else { x.gather(&indices, dim) }?;
    Ok(TopK { values: traced(values)?, indices })
}

fn largest_of_rows<T: WithDType>(rows: &Tensor, k: usize) -> Result<Vec<u32>> {
    let (len, rows) = (rows.dim(D::Minus1)?, dense(rows, T::DTYPE)?);
    let rows = &*elements::<T>(&rows)?;
    let mut positions = vec![0; rows.len() / len.max(1) * k];
    for_row_runs(&mut positions, (k, 4 * len.div_ceil(k.max(1))), |first, run| {
        let (mut leaders, mut candidates) = (Vec::new(), Vec::new());
        simd!(|_s| for (positions, row) in
            run.chunks_exact_mut(k).zip(rows[first * len..].chunks_exact(len))
        {
            choose(row, k, lower_bound(row, k, &mut leaders), &mut candidates);
            positions.iter_mut().zip(&candidates).for_each(|(own, chosen)| *own = chosen.1);
        });
    });
    Ok(positions)
}

/// How many elements are compared at a time.
const RUN: usize = 16;

/// From the largest down, with NaN first.
fn descending<T: WithDType>(a: &T, b: &T) -> Ordering {
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    b.partial_cmp(a).unwrap_or_else(|| is_nan(b).cmp(&is_nan(a)))
}

/// A value that at least `k` elements of a `row` reach, and usually few more. The row is dealt into groups, which takes no branch,
/// and this is the `k`-th largest of their `leaders`.
#[inline(always)]
fn lower_bound<T: WithDType>(row: &[T], k: usize, leaders: &mut Vec<T>) -> T {
    let groups = (2 * k).next_multiple_of(RUN).min(row.len());
    leaders.clear();
    leaders.extend(&row[..groups]);
    for round in row[groups..].chunks_exact(groups) {
        for (leaders, run) in
            leaders.as_chunks_mut::<RUN>().0.iter_mut().zip(round.as_chunks::<RUN>().0)
        {
            *leaders =
                std::array::from_fn(|at| if run[at] > leaders[at] { run[at] } else { leaders[at] });
        }
    }
    *leaders.select_nth_unstable_by(k - 1, descending).1
}

/// Leaves the `k` largest of a `row` in order among the `candidates`, each with its position. None is below the `bound`.
#[inline(always)]
fn choose<T: WithDType>(row: &[T], k: usize, bound: T, candidates: &mut Vec<(T, u32)>) {
    let may_win = |value: &T| value.partial_cmp(&bound).is_none_or(Ordering::is_ge);
    candidates.clear();
    for (run, start) in row.chunks(u64::BITS as usize).zip((0u32..).step_by(u64::BITS as usize)) {
        let mut found = run
            .iter()
            .enumerate()
            .fold(0u64, |bits, (at, value)| bits | u64::from(may_win(value)) << at);
        while found != 0 {
            let at = found.trailing_zeros();
            candidates.push((run[at as usize], start + at));
            found &= found - 1;
        }
    }
    let order =
        |(a, first): &(T, u32), (b, second): &(T, u32)| descending(a, b).then(first.cmp(second));
    if candidates.len() > 2 * k {
        candidates.select_nth_unstable_by(k - 1, order);
        candidates.truncate(k);
    }
    candidates.sort_unstable_by(order);
}
