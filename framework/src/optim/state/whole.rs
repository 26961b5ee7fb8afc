//! The state of parameters whose rule needs them whole, and their update.
//!
//! Such a tensor cannot be cut into shards. So sharding gives all of its state to one keeper, who updates
//! it and passes the weights on.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Device, Tensor, Var};

use super::SavedState;
use super::storage::{Sharding, Storage};
use crate::error::catch;
use crate::nn::device::moved;
use crate::nn::internal::precision::Rounding;
use crate::nn::{Gradients, Parameter, context};
use crate::optim::{Optimizer, ScheduledOptimizer, UpdateStep, WholeTensor};
use crate::tensors::{Tensors, put_group, take_group};
use crate::{Error, Result};

pub(super) struct WholeSlots {
    /// By the position of the parameter.
    slots: BTreeMap<usize, WholeSlot>,
}

struct WholeSlot {
    parameter: Parameter,
    /// The updates that it has had.
    count: u64,
    copies: Vec<Var>,
    /// The copy that is updated, and on whose device the state is. `None` if another process keeps it.
    keeper: Option<usize>,
    /// Whether only one of several processes keeps it.
    is_spread: bool,
    state: Tensors,
}

impl WholeSlots {
    /// Those for updating these `copies` of the parameters that `optimizer` needs whole.
    pub fn new(
        optimizer: &ScheduledOptimizer,
        parameters: &[Parameter],
        copies: Range<usize>,
        sharding: Option<&Sharding>,
    ) -> Self {
        let mut loads = vec![0; sharding.map_or(0, |sharding| sharding.count)];
        let mut slots = BTreeMap::new();
        for (position, parameter) in parameters.iter().enumerate() {
            if !optimizer.rule_of(position).is_some_and(|rule| rule.needs_whole(parameter)) {
                continue;
            }
            let mut slot = WholeSlot {
                parameter: parameter.clone(),
                count: 0,
                copies: parameter.copies()[copies.clone()].to_vec(),
                keeper: Some(0),
                is_spread: false,
                state: Tensors::new(),
            };
            let len = parameter.tensor().elem_count();
            if let Some(sharding) = sharding.filter(|sharding| len >= sharding.min_elements) {
                let lightest = (0..loads.len()).min_by_key(|&shard| loads[shard]).unwrap_or(0);
                loads[lightest] += len;
                let own = sharding.own.clone().position(|shard| shard == lightest);
                slot.keeper = own.map(|replica| replica % copies.len());
                slot.is_spread = sharding.has_shards_elsewhere();
            }
            slots.insert(position, slot);
        }
        Self { slots }
    }

    pub fn contains(&self, position: usize) -> bool {
        self.slots.contains_key(&position)
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Updates those of the parameters at `positions` that have a gradient. `first_stream` keys the
    /// stochastic rounding of the model's first parameter.
    pub fn update(
        &mut self,
        optimizer: &ScheduledOptimizer,
        positions: &[usize],
        gradients: &Gradients,
        storage: &Storage,
        first_stream: u64,
    ) -> Result<()> {
        let mut for_others = Tensors::new();
        let mut must_exchange = false;
        for (&position, slot) in &mut self.slots {
            if positions.binary_search(&position).is_err() || !gradients.has(position) {
                continue;
            }
            slot.count += 1;
            must_exchange |= slot.is_spread;
            let Some(keeper) = slot.keeper else { continue };
            let Some(rule) = optimizer.rule_of(position) else { continue };
            let Some(step) = optimizer.step(position, slot.count) else { continue };
            let device = slot.copies[keeper].device();
            let Some(gradient) = gradients.tensor(position, device)? else { continue };
            let weights = slot.updated(keeper, rule, &step, gradient)?;
            let weights = slot.round(weights, storage, first_stream + position as u64)?;
            slot.set_weights(&weights)?;
            if slot.is_spread {
                for_others.insert(position.to_string(), weights);
            }
        }
        let Some(sharding) = storage.sharding.as_ref().filter(|_| must_exchange) else {
            return Ok(());
        };
        let updated: Tensors = sharding.keepers.gather(for_others)?.into_iter().flatten().collect();
        for (position, slot) in self.slots.iter().filter(|(_, slot)| slot.keeper.is_none()) {
            if let Some(weights) = updated.get(&position.to_string()) {
                slot.set_weights(weights)?;
            }
        }
        Ok(())
    }

    /// Everyone who keeps shards must call it, and only the first of them gets all.
    pub fn save(&self, sharding: Option<&Sharding>, saved: &mut SavedState) -> Result<()> {
        for slot in self.slots.values() {
            let mut state = slot.state.clone();
            if let Some(sharding) = sharding.filter(|_| slot.is_spread) {
                state = sharding.keepers.gather(state)?.into_iter().flatten().collect();
                if sharding.own.start > 0 {
                    continue;
                }
            }
            saved.counts.insert(slot.parameter.name().to_owned(), slot.count);
            put_group(&mut saved.tensors, slot.parameter.name(), state);
        }
        Ok(())
    }

    pub fn load(&mut self, saved: &mut SavedState) -> Result<()> {
        for slot in self.slots.values_mut() {
            let name = slot.parameter.name();
            slot.count = saved.counts.get(name).copied().unwrap_or(0);
            slot.state.clear();
            let Some(keeper) = slot.keeper else { continue };
            for (name, tensor) in take_group(&mut saved.tensors, name) {
                slot.state.insert(name, moved(&tensor, slot.copies[keeper].device())?);
            }
        }
        Ok(())
    }
}

impl WholeSlot {
    /// Updates the state, and returns the new weights.
    fn updated(
        &mut self,
        keeper: usize,
        rule: &dyn Optimizer,
        step: &UpdateStep,
        gradient: Tensor,
    ) -> Result<Tensor> {
        let name = self.parameter.name();
        // A copy, since a rule may keep the weights that it is given among its state.
        let weights = self.copies[keeper].detach().copy()?;
        for state_name in rule.state_names_for(&self.parameter) {
            if !self.state.contains_key(state_name) {
                self.state.insert(state_name.into(), weights.zeros_like()?);
            }
        }
        let mut whole = WholeTensor { name, weights, gradient, state: &mut self.state };
        catch(|| context::no_grad(|| rule.update_whole(step, &mut whole))).map_err(|error| {
            Error::Training(format!("{} cannot update {name}: {error}", rule.typetag_name()))
        })?;
        let dims = self.parameter.tensor().dims();
        if whole.weights.dims() != dims {
            return Err(Error::Training(format!(
                "{} has given {name} of {dims:?} weights of {:?}",
                rule.typetag_name(),
                whole.weights.dims()
            )));
        }
        Ok(whole.weights)
    }

    /// Rounds what is kept in 16 bits, and returns the weights.
    fn round(&mut self, weights: Tensor, storage: &Storage, stream: u64) -> Result<Tensor> {
        for (index, (name, state)) in self.state.iter_mut().enumerate() {
            if storage.half_state.contains(name) {
                *state =
                    rounded(state, storage.state_rounding.forked(stream).forked(index as u64))?;
            }
        }
        match storage.weight_rounding {
            Some(rounding) => rounded(&weights, rounding.forked(stream)),
            None => Ok(weights),
        }
    }

    fn set_weights(&self, weights: &Tensor) -> Result<()> {
        for copy in &self.copies {
            copy.set(&moved(weights, copy.device())?)?;
        }
        Ok(())
    }
}

fn rounded(tensor: &Tensor, rounding: Rounding) -> Result<Tensor> {
    if !tensor.device().is_cpu() {
        return Ok(tensor.to_dtype(rounding.format.dtype())?.to_dtype(DType::F32)?);
    }
    let mut values = tensor.flatten_all()?.to_vec1()?;
    rounding.apply(&mut values);
    Ok(Tensor::from_vec(values, tensor.shape(), &Device::Cpu)?)
}
