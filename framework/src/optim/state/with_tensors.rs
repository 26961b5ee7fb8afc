//! An update on a device other than the CPU, with tensor ops.

use candle_core::{DType, Tensor};

use super::slot::{Part, Slot};
use super::storage::{Storage, Sums, add_sums};
use crate::Result;
use crate::nn::device::moved;
use crate::optim::{Optimizer, TensorShard, UpdateStep};

/// A part that has had its first pass.
struct Updated<'a> {
    /// The whole copy of the weights that it belongs to, flat.
    weights: Tensor,
    part: &'a mut Part,
    shard: TensorShard,
    sums: Option<Sums>,
}

/// Updates every copy in `slot` from the same `gradient`.
pub(super) fn update(
    slot: &mut Slot,
    rule: &dyn Optimizer,
    step: &UpdateStep,
    gradient: &Tensor,
    storage: &Storage,
) -> Result<()> {
    let mut parts = Vec::new();
    for copy in &mut slot.copies {
        let weights = copy.weights.detach().flatten_all()?;
        for part in &mut copy.parts {
            let mut shard = TensorShard {
                weights: part.slice(&weights)?.force_contiguous()?,
                gradient: moved(&part.slice(gradient)?, weights.device())?,
                state: part.state.clone(),
            };
            let sums = rule.update_tensors(step, &mut shard)?;
            parts.push(Updated { weights: weights.clone(), part, shard, sums });
        }
    }

    let mut over_shards = None;
    if let Some(sharding) = storage.sharding.as_ref().filter(|_| slot.is_sharded)
        && let Some(own) = parts.iter().filter_map(|part| part.sums).reduce(add_sums)
    {
        over_shards = sharding.keepers.add_up(vec![own])?.pop();
    }

    let format = storage.weight_rounding.map_or(DType::F32, |rounding| rounding.format.dtype());
    for Updated { weights, part, mut shard, sums } in parts {
        if let Some(totals) = over_shards.or(sums) {
            rule.finish_tensors(step, totals, &mut shard)?;
        }
        let rounded = shard.weights.to_dtype(format)?.to_dtype(DType::F32)?;
        weights.slice_set(&rounded, 0, part.elements.start)?;
        part.state = shard.state;
    }
    Ok(())
}
