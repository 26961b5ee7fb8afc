//! Loading tables of tokens into a model that has more tokens, or fewer.

use candle_core::{DType, Result, Tensor};

use super::building::Building;

#[derive(Clone, Copy)]
pub(super) struct Resize {
    from: usize,
    to: usize,
}

/// Runs `build`, in which an embedding or a linear layer of `to` rows may load a weight of `from` rows. It keeps
/// the first of those, and any new ones start as their mean: `resize_token_embeddings` in `transformers`.
pub fn resizing_vocabulary<R>(from: usize, to: usize, build: impl FnOnce() -> R) -> R {
    Building::with(|building| &mut building.resize, Some(Resize { from, to }), build)
}

/// The stored `table` with the `wanted` rows, if it is to be resized to those.
pub(crate) fn resized(table: Tensor, wanted: &[usize]) -> Result<Tensor> {
    // This bounds the copy in f32.
    const ROWS_AT_A_TIME: usize = 1024;
    let resize = Building::access(|building| building.resize);
    let (Some(Resize { from, to }), &[rows, width]) = (resize, table.dims()) else {
        return Ok(table);
    };
    if rows != from || wanted != [to, width] {
        return Ok(table);
    }
    if to <= from {
        return table.narrow(0, 0, to)?.force_contiguous();
    }
    let sum_from = |first: usize| {
        table.narrow(0, first, ROWS_AT_A_TIME.min(rows - first))?.to_dtype(DType::F32)?.sum(0)
    };
    let sums = (0..rows).step_by(ROWS_AT_A_TIME).map(sum_from).collect::<Result<Vec<_>>>()?;
    let mean = (Tensor::stack(&sums, 0)?.sum(0)? / rows as f64)?.to_dtype(table.dtype())?;
    Tensor::cat(&[&table, &mean.broadcast_as((to - from, width))?.contiguous()?], 0)
}
