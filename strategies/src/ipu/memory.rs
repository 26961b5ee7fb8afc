//! What a placement takes of each IPU's memory.

use candle_lightning::nn::block::Visit;
use candle_lightning::strategy::{DeviceMemory, MemoryPlan, Setup};
use candle_lightning::{Error, Result};

use super::Ipu;
use super::placement::Placement;

pub(super) fn plan(
    ipu: &Ipu,
    setup: &Setup,
    passes: &[Vec<Visit>],
    placement: &Placement,
) -> MemoryPlan {
    let mut devices = vec![DeviceMemory::default(); ipu.ipus()];
    for visits in passes {
        for (device, [stash, scratch]) in
            devices.iter_mut().zip(activations(ipu, setup, visits, placement))
        {
            (device.stash, device.scratch) = (device.stash.max(stash), device.scratch.max(scratch));
        }
        for Visit { block, .. } in &visits[1..] {
            let names = &mut devices[placement.stages[placement.stage_of_block[block]]].blocks;
            if !names.contains(block) {
                names.push(block.clone());
            }
        }
    }
    devices[0].weights = setup.buffer_bytes;
    for ((parameter, bytes), &own) in
        setup.parameters.iter().zip(&setup.footprints).zip(&placement.ipu_of_parameter)
    {
        let (len, device) = (parameter.tensor().elem_count(), &mut devices[own]);
        let shards = if ipu.shard_optimizer_state && len >= ipu.min_shard_elements {
            ipu.local_replicas() * setup.instances
        } else {
            1
        };
        let state = len.div_ceil(shards) * bytes.state;
        device.weights += len * bytes.weight;
        device.gradients += len * bytes.gradient;
        if ipu.optimizer_state_on_chip || len < 2 {
            device.optimizer_state += state;
        } else {
            // It streams in a tensor at a time, when no block is at work.
            device.scratch = device.scratch.max(state);
        }
    }

    let stages = placement.stages.len();
    let (batches, depth) = if setup.is_training {
        (ipu.gradient_accumulation, 2 * stages - 1)
    } else {
        (ipu.inference_iterations(), stages)
    };
    let mut plan = MemoryPlan::default();
    plan.utilisation = if ipu.is_pipelined(setup.is_training) {
        batches as f64 / (batches + depth - 1) as f64
    } else {
        1. / devices.len() as f64
    };
    (plan.devices, plan.stages) = (devices, stages);
    plan
}

/// The stash and the scratch of each IPU in one pass.
fn activations(
    ipu: &Ipu,
    setup: &Setup,
    visits: &[Visit],
    placement: &Placement,
) -> Vec<[usize; 2]> {
    let (mut devices, stages) = (vec![[0; 2]; ipu.ipus()], placement.stages.len());
    let in_precision = |f32_bytes: usize| f32_bytes / 4 * setup.activation_bytes;
    for visit in visits {
        let stage = placement.stage_of_block[&visit.block];
        let own = placement.stages[stage];
        let in_flight = if ipu.is_pipelined(true) { 2 * (stages - 1 - stage) + 1 } else { 1 };
        let (kept, again) = match setup.is_training && ipu.recomputes(stage, stages) {
            true => (visit.inputs, visit.kept_inside),
            false => (visit.kept_inside, 0),
        };
        let [stash, scratch] = &mut devices[own];
        *stash += in_flight * in_precision(kept + visit.kept_after);
        let kernels = in_precision(visit.scratch).min(ipu.scratch_limit(own));
        *scratch = (*scratch).max(in_precision(again + visit.largest_op) + kernels);
    }
    devices
}

/// Refuses a plan that does not fit, with the options that would shrink the IPU's larger parts.
pub(super) fn check(ipu: &Ipu, plan: &MemoryPlan) -> Result<()> {
    let Some((index, device)) =
        plan.devices.iter().enumerate().find(|(_, device)| device.total() > ipu.capacity())
    else {
        return Ok(());
    };
    let remedies = [
        (device.stash, ipu.recompute != Some(true), "strategy.recompute"),
        (device.stash, ipu.is_pipelined(true), "strategy.execution=sharded"),
        (device.stash + device.scratch, true, "a smaller data.batch_size"),
        (device.scratch, true, "a lower strategy.available_memory_proportion"),
        (
            device.optimizer_state,
            !ipu.shard_optimizer_state,
            "strategy.shard_optimizer_state with several replicas",
        ),
        (
            device.optimizer_state,
            ipu.optimizer_state_on_chip,
            "strategy.optimizer_state_on_chip=false",
        ),
        (device.total(), true, "trainer.precision=16.16"),
        (device.total(), true, "more strategy.ipus_per_replica"),
    ];
    let helpful: Vec<_> = remedies
        .iter()
        .filter(|&&(bytes, is_unused, _)| is_unused && 10 * bytes >= device.total())
        .map(|remedy| remedy.2)
        .collect();
    Err(Error::Config(format!(
        "IPU {index} needs {:.1} MB, but strategy.memory_mb is {}; try {}\n{plan}",
        device.total() as f64 / 1e6,
        ipu.memory_mb,
        helpful.join(", ")
    )))
}
