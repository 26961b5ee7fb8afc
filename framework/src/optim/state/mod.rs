//! What an optimizer remembers of each parameter, and the update that uses it.

mod fused;
mod in_place;
mod slot;
mod storage;
mod whole;
mod with_tensors;

use std::collections::BTreeMap;
use std::ops::Range;

use in_place::Job;
use slot::{Slot, join};
pub(crate) use storage::{ShardKeepers, Sharding, Storage, Sums, add_sums};
use whole::WholeSlots;

use super::{ScheduledOptimizer, has_kernel};
use crate::Result;
use crate::nn::internal::device::Norm;
use crate::nn::internal::gradients;
use crate::nn::{Gradients, Parameter};
use crate::tensors::{Tensors, put_group, take_group};

/// The updates that each parameter has had, by name.
pub(crate) type Counts = BTreeMap<String, u64>;

/// One optimizer's state, for copies of the weights that always stay equal.
pub(crate) struct OptimizerState {
    /// By parameter; `None` for those of other optimizers, and for those that are updated whole.
    slots: Vec<Option<Slot>>,
    /// By parameter, what its rule keeps for each weight.
    state_names: Vec<Vec<&'static str>>,
    whole: WholeSlots,
    storage: Storage,
}

/// An [`OptimizerState`], whole.
#[derive(Clone, Default)]
pub(crate) struct SavedState {
    pub counts: Counts,
    /// Named `PARAMETER/STATE`.
    pub tensors: Tensors,
}

impl OptimizerState {
    /// The state for updating these [copies](Parameter::copies) of each parameter.
    pub fn new(
        optimizer: &ScheduledOptimizer,
        parameters: &[Parameter],
        copies: Range<usize>,
        storage: Storage,
    ) -> Self {
        let sharding = storage.sharding.as_ref();
        let whole = WholeSlots::new(optimizer, parameters, copies.clone(), sharding);
        let mut slots = Vec::new();
        let mut state_names = Vec::new();
        for (position, parameter) in parameters.iter().enumerate() {
            let weights = &parameter.copies()[copies.clone()];
            let rule = optimizer.rule_of(position).filter(|_| !whole.contains(position));
            slots.push(rule.map(|_| Slot::new(parameter, weights, sharding)));
            state_names.push(rule.map_or_else(Vec::new, |rule| rule.state_names_for(parameter)));
        }
        Self { slots, state_names, whole, storage }
    }

    /// Whether any parameter is updated whole, which a GPU cannot hold back by itself.
    pub fn has_whole_tensors(&self) -> bool {
        !self.whole.is_empty()
    }

    /// Updates its parameters at these `positions`, which rise, if they have a gradient. As in PyTorch,
    /// the others and their state stay as they are. On the CPU each copy needs a set of `gradients`.
    /// On CUDA, nothing changes if an `unchecked_norm` is not finite.
    pub fn update(
        &mut self,
        optimizer: &ScheduledOptimizer,
        positions: &[usize],
        gradients: &mut [Gradients],
        unchecked_norm: Option<&Norm>,
        global_step: usize,
    ) -> Result<()> {
        let first_stream = (global_step * self.slots.len()) as u64;
        self.whole.update(optimizer, positions, &gradients[0], &self.storage, first_stream)?;
        let mut jobs = Vec::with_capacity(positions.len());
        let mut positions = positions.iter().peekable();
        for (position, slot) in self.slots.iter_mut().enumerate() {
            if positions.next_if_eq(&&position).is_none() || !gradients[0].has(position) {
                continue;
            }
            let Some(slot) = slot else { continue };
            let Some(rule) = optimizer.rule_of(position) else { continue };
            let Some(step) = optimizer.step(position, slot.count + 1) else { continue };
            slot.advance(&self.state_names[position])?;
            let is_fused = gradients::is_on_cuda(&gradients[0]) && has_kernel(rule);
            if gradients[0].is_on_device() && !is_fused {
                let device = slot.parameter.tensor().device();
                if let Some(gradient) = gradients[0].tensor(position, device)? {
                    with_tensors::update(slot, rule, &step, &gradient, &self.storage)?;
                }
            }
            let rounding_stream = first_stream + position as u64;
            jobs.push(Job { position, slot, rule, step, rounding_stream });
        }
        if gradients::is_on_cuda(&gradients[0]) {
            fused::update(&jobs, &mut gradients[0], unchecked_norm, &self.storage)?;
        } else if !gradients[0].is_on_device() {
            in_place::update(&jobs, gradients, &self.storage)?;
        }
        match &self.storage.sharding {
            Some(sharding) => share_shards(&jobs, sharding),
            None => Ok(()),
        }
    }

    /// Everyone who keeps shards must call it, and only the first of them gets those whole.
    pub fn save(&self) -> Result<SavedState> {
        let mut saved = SavedState::default();
        for slot in self.slots.iter().flatten() {
            let mut state = slot.own_state()?;
            if let Some(sharding) = self.storage.sharding.as_ref().filter(|_| slot.is_sharded) {
                let by_keeper = sharding.keepers.gather(state)?;
                if sharding.own.start > 0 {
                    continue;
                }
                state = join_by_name(&by_keeper)?;
            }
            for tensor in state.values_mut() {
                *tensor = tensor.reshape(slot.parameter.tensor().shape())?;
            }
            saved.counts.insert(slot.parameter.name().to_owned(), slot.count);
            put_group(&mut saved.tensors, slot.parameter.name(), state);
        }
        self.whole.save(self.storage.sharding.as_ref(), &mut saved)?;
        Ok(saved)
    }

    pub fn load(&mut self, mut saved: SavedState) -> Result<()> {
        for slot in self.slots.iter_mut().flatten() {
            let name = slot.parameter.name();
            let state = take_group(&mut saved.tensors, name);
            slot.count = saved.counts.get(name).copied().unwrap_or(0);
            slot.load(&state)?;
        }
        self.whole.load(&mut saved)
    }
}

/// Gives every copy of a parameter the shards that were updated in the others, in one exchange.
fn share_shards(jobs: &[Job], sharding: &Sharding) -> Result<()> {
    let is_spread = |job: &&Job| {
        job.slot.is_sharded && (job.slot.copies.len() > 1 || sharding.has_shards_elsewhere())
    };
    let mut own = Tensors::new();
    for job in jobs.iter().filter(is_spread) {
        own.insert(job.position.to_string(), job.slot.own_shards()?);
    }
    if own.is_empty() {
        return Ok(());
    }
    let by_keeper = sharding.keepers.gather(own)?;
    for job in jobs.iter().filter(is_spread) {
        job.slot.set_weights(&join_one(&by_keeper, &job.position.to_string())?)?;
    }
    Ok(())
}

fn join_one(by_keeper: &[Tensors], name: &str) -> Result<candle_core::Tensor> {
    join(&by_keeper.iter().map(|shards| shards[name].clone()).collect::<Vec<_>>())
}

fn join_by_name(by_keeper: &[Tensors]) -> Result<Tensors> {
    by_keeper[0].keys().map(|name| Ok((name.clone(), join_one(by_keeper, name)?))).collect()
}
