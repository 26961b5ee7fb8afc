//! An update on a device other than the CPU, with tensor ops.

use candle_core::{DType, Tensor};

use super::slot::{Part, Slot};
use super::storage::{Storage, add_sums};
use crate::Result;
use crate::nn::internal::gradients;
use crate::nn::{Gradients, flat};
use crate::optim::{Optimizer, TensorShard, UpdateStep};

/// The gradient of a `part` of the parameter at `position`, in the copy with the number `local`. If there are fewer `sets`
/// than copies, those take them in turn.
pub(super) fn gradient_for(
    part: &Part,
    local: usize,
    sets: &[Gradients],
    position: usize,
) -> Result<Tensor> {
    let set = &sets[local % sets.len()];
    let sum = gradients::reduced_on(set, position, part.weights.device())?;
    Ok(flat::view(&sum.expect("only a gradient leads to an update"), part.in_sum(set, position))?)
}

/// Updates every part of the `slot` of the parameter at `position`.
pub(super) fn update(
    (position, slot): (usize, &mut Slot),
    rule: &dyn Optimizer,
    step: &UpdateStep,
    sets: &[Gradients],
    storage: &Storage,
) -> Result<()> {
    let mut updated = Vec::new();
    for (local, part) in slot.parts.iter_mut().enumerate() {
        if part.elements.is_empty() {
            continue;
        }
        let mut shard = TensorShard {
            weights: part.weights.force_contiguous()?,
            gradient: gradient_for(part, local, sets, position)?,
            state: part.state.clone(),
        };
        let sums = rule.update_tensors(step, &mut shard)?;
        updated.push((part, shard, sums));
    }

    let mut over_shards = None;
    if let Some(sharding) = storage.sharding.as_ref().filter(|_| slot.is_sharded) {
        let own = updated.iter().filter_map(|(.., sums)| *sums).fold([0.; 2], add_sums);
        over_shards = sharding.add_up(vec![own])?.pop();
    }

    let format = storage.weight_rounding.map_or(DType::F32, |rounding| rounding.format.dtype());
    for (part, mut shard, sums) in updated {
        if let Some(sums) = sums {
            rule.finish_tensors(step, over_shards.unwrap_or(sums), &mut shard)?;
        }
        part.weights.slice_set(&shard.weights.to_dtype(format)?.to_dtype(DType::F32)?, 0, 0)?;
        part.state = shard.state;
    }
    Ok(())
}
