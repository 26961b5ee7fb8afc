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
        let mut candidates = Vec::new();
        for (positions, row) in run.chunks_exact_mut(k).zip(rows[first * len..].chunks_exact(len)) {
            choose(row, k, &mut candidates);
            positions.iter_mut().zip(&candidates).for_each(|(own, chosen)| *own = chosen.1);
        }
    });
    Ok(positions)
}

/// Leaves the `k` largest of a `row` in order at the start of the `candidates`, each with its position.
fn choose<T: WithDType>(row: &[T], k: usize, candidates: &mut Vec<(T, u32)>) {
    /// How many are compared with the least candidate at a time. Most such runs have none that is larger.
    const RUN: usize = 16;
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    let order = |(a, first): &(T, u32), (b, second): &(T, u32)| {
        b.partial_cmp(a).unwrap_or_else(|| is_nan(b).cmp(&is_nan(a))).then(first.cmp(second))
    };
    candidates.clear();
    candidates.extend(row.iter().copied().zip(0..).take(k));
    let mut least = candidates.select_nth_unstable_by(k - 1, order).1.0;
    for (run, start) in row[k..].chunks(RUN).zip((k as u32..).step_by(RUN)) {
        let may_win = |value: &T| value.partial_cmp(&least).is_none_or(Ordering::is_gt);
        if run.iter().fold(false, |any, value| any | may_win(value)) {
            candidates.extend(run.iter().copied().zip(start..).filter(|(value, _)| may_win(value)));
        }
        if candidates.len() >= 2 * k {
            least = candidates.select_nth_unstable_by(k - 1, order).1.0;
            candidates.truncate(k);
        }
    }
    candidates.sort_unstable_by(order);
}
