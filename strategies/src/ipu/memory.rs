//! What a placement takes of each IPU's memory.

use candle_lightning::nn::block::Visit;
use candle_lightning::strategy::{DeviceMemory, MemoryPlan, Setup};
use candle_lightning::{Error, Result};

use super::Ipu;
use super::placement::Placement;

/// The bytes that one pass takes of an IPU.
#[derive(Clone, Copy, Default)]
struct Activations {
    /// Kept from the forward pass to the backward pass, for all the micro batches in flight.
    stash: usize,
    /// The most that the work on one block takes meanwhile.
    scratch: usize,
}

/// Adds up what each IPU holds. There is a pass for each optimizer.
pub(super) fn plan(
    settings: &Ipu,
    setup: &Setup,
    passes: &[Vec<Visit>],
    placement: &Placement,
) -> MemoryPlan {
    let mut devices = vec![DeviceMemory::default(); settings.ipus()];
    for visits in passes {
        // The passes run one after another, so an IPU needs room only for the largest.
        let of_pass = activations(settings, setup, visits, placement);
        for (device, needed) in devices.iter_mut().zip(of_pass) {
            device.stash = device.stash.max(needed.stash);
            device.scratch = device.scratch.max(needed.scratch);
        }
        list_blocks(visits, placement, &mut devices);
    }
    // The survey does not say which block uses a buffer, so they all count on the first IPU.
    devices[0].weights = setup.buffer_bytes;
    add_parameters(settings, setup, placement, &mut devices);

    let mut plan = MemoryPlan::default();
    plan.devices = devices;
    plan.stages = placement.stages.len();
    plan.utilisation = utilisation(settings, plan.stages, setup.is_training);
    plan
}

/// What one pass takes of each IPU.
fn activations(
    settings: &Ipu,
    setup: &Setup,
    visits: &[Visit],
    placement: &Placement,
) -> Vec<Activations> {
    let stages = placement.stages.len();
    // The survey runs in f32.
    let in_precision = |f32_bytes: usize| f32_bytes / 4 * setup.activation_bytes;

    let mut by_ipu = vec![Activations::default(); settings.ipus()];
    for visit in visits {
        let stage = placement.stage_of_block[&visit.block];
        let ipu = placement.stages[stage];
        let needed = &mut by_ipu[ipu];

        // A recomputed block stashes only its inputs. What it would have kept is scratch instead.
        let is_recomputed = setup.is_training && settings.recomputes(stage, stages);
        let stashed = if is_recomputed { visit.inputs } else { visit.kept_inside };
        let recomputed = if is_recomputed { visit.kept_inside } else { 0 };

        let stash_per_batch = in_precision(stashed + visit.kept_after);
        needed.stash += batches_in_flight(settings, stage, stages) * stash_per_batch;

        let tensors = in_precision(recomputed + visit.largest_op);
        let kernel = in_precision(visit.scratch).min(settings.scratch_limit(ipu));
        needed.scratch = needed.scratch.max(tensors + kernel);
    }
    by_ipu
}

/// The most micro batches that are between their forward and their backward pass through `stage`.
fn batches_in_flight(settings: &Ipu, stage: usize, stages: usize) -> usize {
    if !settings.is_pipelined(true) {
        return 1;
    }
    // Another arrives in each cycle, while one goes through the later stages and back.
    let later_stages = stages - 1 - stage;
    2 * later_stages + 1
}

/// Adds the names of a pass's blocks to their IPUs.
fn list_blocks(visits: &[Visit], placement: &Placement, devices: &mut [DeviceMemory]) {
    // The first visit is the code before any block, and has no name.
    for visit in &visits[1..] {
        let stage = placement.stage_of_block[&visit.block];
        let names = &mut devices[placement.stages[stage]].blocks;
        if !names.contains(&visit.block) {
            names.push(visit.block.clone());
        }
    }
}

/// Adds each parameter, with its gradient and its optimizer state, to its IPU.
fn add_parameters(
    settings: &Ipu,
    setup: &Setup,
    placement: &Placement,
    devices: &mut [DeviceMemory],
) {
    for (index, parameter) in setup.parameters.iter().enumerate() {
        let elements = parameter.tensor().elem_count();
        let footprint = setup.footprints[index];
        let device = &mut devices[placement.ipu_of_parameter[index]];
        device.weights += elements * footprint.weight;
        device.gradients += elements * footprint.gradient;

        let is_sharded = settings.shard_optimizer_state && elements >= settings.min_shard_elements;
        let shards = if is_sharded { settings.local_replicas() * setup.instances } else { 1 };
        let state = elements.div_ceil(shards) * footprint.state;
        if settings.optimizer_state_on_chip || elements < 2 {
            device.optimizer_state += state;
        } else {
            // Off-chip state streams in a tensor at a time, when no block is at work.
            device.scratch = device.scratch.max(state);
        }
    }
}

/// The share of the time that an IPU is busy, if the stages take equally long.
fn utilisation(settings: &Ipu, stages: usize, is_training: bool) -> f64 {
    if !settings.is_pipelined(is_training) {
        return 1. / settings.ipus() as f64;
    }
    // The pipeline fills and drains in every update, or in every call of inference.
    let batches =
        if is_training { settings.gradient_accumulation } else { settings.inference_iterations() };
    let slots = if is_training { 2 * stages - 1 } else { stages };
    let cycles = batches + slots - 1;
    batches as f64 / cycles as f64
}

/// Refuses a plan that does not fit, and says what might make it fit.
pub(super) fn check(settings: &Ipu, plan: &MemoryPlan) -> Result<()> {
    for (ipu, device) in plan.devices.iter().enumerate() {
        if device.total() > settings.capacity() {
            return Err(Error::Config(format!(
                "IPU {ipu} needs {:.1} MB, but strategy.memory_mb is {}; try {}\n{plan}",
                device.total() as f64 / 1e6,
                settings.memory_mb,
                remedies(settings, device).join(", ")
            )));
        }
    }
    Ok(())
}

/// The options that are not in use yet, and that shrink a part which is a tenth of `device` or more.
fn remedies(settings: &Ipu, device: &DeviceMemory) -> Vec<&'static str> {
    let is_large = |bytes: usize| 10 * bytes >= device.total();
    let mut remedies = Vec::new();
    if is_large(device.stash) && settings.recompute != Some(true) {
        remedies.push("strategy.recompute");
    }
    if is_large(device.stash) && settings.is_pipelined(true) {
        remedies.push("strategy.execution=sharded");
    }
    if is_large(device.stash + device.scratch) {
        remedies.push("a smaller data.batch_size");
    }
    if is_large(device.scratch) {
        remedies.push("a lower strategy.available_memory_proportion");
    }
    if is_large(device.optimizer_state) && !settings.shard_optimizer_state {
        remedies.push("strategy.shard_optimizer_state with several replicas");
    }
    if is_large(device.optimizer_state) && settings.optimizer_state_on_chip {
        remedies.push("strategy.optimizer_state_on_chip=false");
    }
    remedies.push("trainer.precision=16.16");
    remedies.push("more strategy.ipus_per_replica");
    remedies
}
