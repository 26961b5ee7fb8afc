//! What an optimizer remembers of each parameter, and the update that uses it.

mod excerpt;
mod fused;
mod in_place;
mod slot;
mod storage;
mod whole;
mod with_tensors;

use std::collections::BTreeMap;

use candle_core::Device;
use excerpt::Excerpt;
use in_place::Job;
use slot::Slot;
pub(crate) use storage::{Sharding, Storage};
use whole::WholeSlot;

use super::{ScheduledOptimizer, has_kernel};
use crate::Result;
use crate::distributed::{Bucket, Group};
use crate::nn::internal::device::has_cuda_kernels;
use crate::nn::internal::flat::{self, Norm};
use crate::nn::internal::gradients::rows_of;
use crate::nn::{Gradients, Parameter};
use crate::tensors::{
    DeferredTensors, Tensors, defer_all, join_pieces, put_group, read_all, take_group,
};

/// The updates that each parameter has had, by name.
pub(crate) type Counts = BTreeMap<String, u64>;

/// One optimizer's state, for copies of the weights that always stay equal.
pub(crate) struct OptimizerState {
    /// By parameter; `None` for those of other optimizers, and for those that are updated whole.
    slots: Vec<Option<Slot>>,
    /// By parameter, what its rule keeps for each weight.
    state_names: Vec<Vec<&'static str>>,
    whole: Vec<WholeSlot>,
    storage: Storage,
}

/// An [`OptimizerState`] in a checkpoint.
#[derive(Clone, Default)]
pub(crate) struct SavedState<T> {
    pub counts: Counts,
    /// Named `PARAMETER/STATE`.
    pub tensors: T,
}

impl OptimizerState {
    /// The state for updating these [copies](Parameter::copies) of each parameter.
    pub fn new(
        optimizer: &ScheduledOptimizer,
        parameters: &[Parameter],
        copies: &[usize],
        storage: Storage,
    ) -> Result<Self> {
        let sharding = storage.sharding.as_ref();
        let whole = whole::slots(optimizer, parameters, copies, sharding)?;
        let mut slots = Vec::new();
        let mut state_names = Vec::new();
        for (position, parameter) in parameters.iter().enumerate() {
            let rule = optimizer.rule_of(position).filter(|rule| !rule.needs_whole(parameter));
            slots.push(rule.map(|_| Slot::new(parameter, copies, sharding)).transpose()?);
            state_names.push(rule.map_or_else(Vec::new, |rule| rule.state_names_for(parameter)));
        }
        Ok(Self { slots, state_names, whole, storage })
    }

    /// Whether any parameter is updated whole, which a GPU cannot hold back by itself.
    pub fn has_whole_tensors(&self) -> bool {
        !self.whole.is_empty()
    }

    /// Updates its parameters at these `positions`, which rise, if they have a gradient. As in PyTorch,
    /// the others and their state stay as they are. On the host each copy needs one of the `sets`.
    /// On CUDA, nothing changes if an `unchecked_norm` is not finite.
    pub fn update(
        &mut self,
        optimizer: &ScheduledOptimizer,
        positions: &[usize],
        sets: &mut [Gradients],
        unchecked_norm: Option<&Norm>,
        global_step: usize,
    ) -> Result<()> {
        let Self { slots, state_names, whole, storage } = self;
        let first_stream = (global_step * slots.len()) as u64;
        let is_due = |position| positions.binary_search(&position).is_ok() && sets[0].has(position);
        let due = whole.iter_mut().filter(|slot| is_due(slot.position)).collect();
        whole::update(due, optimizer, sets, storage, first_stream)?;

        let mut due = Vec::with_capacity(positions.len());
        for (position, slot) in slots.iter_mut().enumerate().filter(|(at, _)| is_due(*at)) {
            let Some(slot) = slot else { continue };
            slot.advance(&state_names[position])?;
            let excerpt = rows_of(&sets[0], position).map(|rows| Excerpt::of(slot, rows));
            due.push((position, slot, excerpt.transpose()?));
        }
        let mut jobs = Vec::with_capacity(due.len());
        for &mut (position, ref mut whole, ref mut excerpt) in &mut due {
            let slot = excerpt.as_mut().map_or(&mut **whole, |excerpt| &mut excerpt.slot);
            let Some(rule) = optimizer.rule_of(position) else { continue };
            let Some(step) = optimizer.step(position, slot.count) else { continue };
            let is_fused = has_cuda_kernels(slot.parts[0].weights.device()) && has_kernel(rule);
            if sets[0].is_on_device() && !is_fused {
                with_tensors::update((position, slot), rule, &step, sets, storage)?;
            }
            let rounding_stream = first_stream + position as u64;
            jobs.push(Job { position, slot, rule, step, rounding_stream });
        }
        if !sets[0].is_on_device() {
            in_place::update(&jobs, sets, storage)?;
        } else if jobs.iter().any(|job| has_cuda_kernels(job.slot.parts[0].weights.device())) {
            fused::update(&jobs, sets, unchecked_norm, storage)?;
        }

        let mut dense = Vec::new();
        for (_, slot, excerpt) in due {
            match excerpt {
                Some(excerpt) => excerpt.put_back(slot, storage.sharding.as_ref())?,
                None => dense.extend(slot.is_updated_in_shares().then_some(&*slot)),
            }
        }
        storage.sharding.as_ref().map_or(Ok(()), |sharding| share_updates(&dense, &sharding.group))
    }

    /// State that is sharded comes in this process's pieces, unless it `must_be_whole`. Then all processes must call it, and
    /// only the first gets those tensors.
    pub fn save(&self, must_be_whole: bool) -> Result<SavedState<Tensors>> {
        let mut saved = SavedState::default();
        let mut add =
            |parameter: &Parameter, count, is_sharded: bool, mut state: Tensors| -> Result<()> {
                if let Some(sharding) =
                    self.storage.sharding.as_ref().filter(|_| is_sharded && must_be_whole)
                {
                    let processes = sharding.group.processes();
                    let all = processes.gather_tensors(state)?.into_iter().flatten();
                    let pieces = all
                        .filter(|_| processes.is_first())
                        .map(|(name, piece)| Ok((name, piece.to_device(&Device::Cpu)?)));
                    state = read_all(&join_pieces(defer_all(pieces.collect::<Result<_>>()?))?)?;
                }
                saved.counts.insert(parameter.name().to_owned(), count);
                put_group(&mut saved.tensors, parameter.name(), state);
                Ok(())
            };
        for slot in self.slots.iter().flatten() {
            add(&slot.parameter, slot.count, slot.is_sharded, slot.kept_state()?)?;
        }
        for slot in &self.whole {
            add(&slot.parameter, slot.count, slot.is_sharded(), slot.kept_state()?)?;
        }
        Ok(saved)
    }

    pub fn load(&mut self, mut saved: SavedState<DeferredTensors>) -> Result<()> {
        let mut take = |parameter: &Parameter| {
            let count = saved.counts.get(parameter.name()).copied().unwrap_or(0);
            (count, take_group(&mut saved.tensors, parameter.name()))
        };
        for slot in self.slots.iter_mut().flatten() {
            let (count, state) = take(&slot.parameter);
            slot.count = count;
            slot.load(&state)?;
        }
        for slot in &mut self.whole {
            let (count, state) = take(&slot.parameter);
            slot.count = count;
            slot.load(&state)?;
        }
        Ok(())
    }
}

/// Gives every whole copy of a parameter the shares that were updated in the others.
fn share_updates(slots: &[&Slot], group: &Group) -> Result<()> {
    let copy = |local: usize, slot: usize| slots[slot].parts[local].copy.as_tensor();
    for bucket in Bucket::of_shares((0..slots.len()).map(|slot| (slot, copy(0, slot))), group) {
        let pending = bucket.start_gathering(group, |local, piece| {
            Ok(flat::view(copy(local, piece.position), piece.elements.clone())?)
        })?;
        bucket.finish_gathering(pending, copy)?;
    }
    Ok(())
}
