//! The state of parameters whose rule needs them whole, and their update.
//!
//! Such a tensor cannot be cut into shards. So sharding gives all of its state to one keeper, who updates
//! it and passes the weights on.

use std::cmp::Reverse;

use candle_core::{DType, Device, Tensor};

use super::slot::Part;
use super::storage::{Sharding, Storage};
use super::with_tensors::gradient_for;
use crate::distributed::Group;
use crate::error::catch;
use crate::nn::device::moved;
use crate::nn::flat::{self, Exchange};
use crate::nn::internal::precision::Rounding;
use crate::nn::{Gradients, Parameter, context};
use crate::optim::{Optimizer, ScheduledOptimizer, UpdateStep, WholeTensor};
use crate::tensors::{DeferredTensors, Tensors, name_of_piece, read_all};
use crate::{Error, Result};

pub(super) struct WholeSlot {
    pub position: usize,
    pub parameter: Parameter,
    /// The updates that it has had.
    pub count: u64,
    /// Without state, which the keeper has.
    parts: Vec<Part>,
    /// The copy on whose device it is updated. `None` if another process keeps it.
    keeper: Option<usize>,
    /// Set if only one of its members keeps it.
    group: Option<Group>,
    state: Tensors,
}

/// The slots for updating these `copies` of the parameters that `optimizer` needs whole. Members take them in turn, from the
/// largest down, so that neighbours in this list take as long and have different keepers.
pub(super) fn slots(
    optimizer: &ScheduledOptimizer,
    parameters: &[Parameter],
    copies: &[usize],
    sharding: Option<&Sharding>,
) -> Result<Vec<WholeSlot>> {
    let mut whole: Vec<_> = parameters.iter().enumerate().collect();
    whole.retain(|&(at, one)| optimizer.rule_of(at).is_some_and(|rule| rule.needs_whole(one)));
    whole.sort_by_key(|(_, parameter)| Reverse(parameter.shape().elem_count()));
    let mut slots = Vec::new();
    for (turn, (position, parameter)) in whole.into_iter().enumerate() {
        let sharding =
            sharding.filter(|sharding| parameter.shape().elem_count() >= sharding.min_elements);
        let group = sharding.map(|sharding| sharding.group.clone());
        let is_keeper =
            |local| group.as_ref().is_none_or(|all| all.member(local).index == turn % all.size());
        slots.push(WholeSlot {
            position,
            parameter: parameter.clone(),
            count: 0,
            parts: Part::of_each(parameter, copies, sharding)?,
            keeper: (0..copies.len()).find(|&local| is_keeper(local)),
            group,
            state: Tensors::new(),
        });
    }
    Ok(slots)
}

/// Updates the slots that are `due`. `first_stream` keys the stochastic rounding of the model's first parameter.
pub(super) fn update(
    mut due: Vec<&mut WholeSlot>,
    optimizer: &ScheduledOptimizer,
    sets: &[Gradients],
    storage: &Storage,
    first_stream: u64,
) -> Result<()> {
    // All keepers get their tensors before any computes, so that they compute at the same time.
    for together in due.chunks_mut(storage.sharding.as_ref().map_or(1, |one| one.group.size())) {
        let inputs = together.iter().map(|slot| slot.inputs(sets)).collect::<Result<Vec<_>>>()?;
        let mut results = Vec::new();
        for (slot, inputs) in together.iter_mut().zip(inputs) {
            slot.count += 1;
            let rule =
                optimizer.rule_of(slot.position).zip(optimizer.step(slot.position, slot.count));
            let update = |((rule, step), inputs)| {
                let weights = slot.updated(rule, &step, inputs)?;
                slot.round(weights, storage, first_stream + slot.position as u64)
            };
            results.push(rule.zip(inputs).map(update).transpose()?);
        }
        together.iter().zip(results).try_for_each(|(slot, weights)| slot.set_weights(weights))?;
    }
    Ok(())
}

/// A whole parameter and its gradient, in memory of their own.
struct Inputs {
    weights: Tensor,
    gradient: Tensor,
}

impl WholeSlot {
    /// `None` unless the keeper is in this process. What is in shares is gathered.
    fn inputs(&self, sets: &[Gradients]) -> Result<Option<Inputs>> {
        let shape = self.parameter.shape();
        let gather = |is_in_shares: bool, share: &dyn Fn(usize) -> Result<Tensor>| {
            let Some(group) = self.group.as_ref().filter(|_| is_in_shares) else { return Ok(None) };
            let given = |local| share(local).map(Some);
            group.exchange_vector(Exchange::AllGather, shape.elem_count(), given).map(Some)
        };
        let is_sharded = !self.parameter.shards().is_empty();
        let weights = gather(is_sharded, &|local| Ok(self.parts[local].weights.clone()))?;
        let gradients = gather(sets[0].share().is_some(), &|local| {
            gradient_for(&self.parts[local], local, sets, self.position)
        })?;

        let Some(keeper) = self.keeper else { return Ok(None) };
        let copy = &self.parts[keeper].copy;
        let gradient = match gradients {
            Some(all) => all[keeper].reshape(shape)?,
            None => sets[0].tensor(self.position, copy.device())?.expect("it is due"),
        };
        let weights = match weights {
            Some(all) => all[keeper].reshape(shape)?,
            None => copy.detach().copy()?,
        };
        Ok(Some(Inputs { weights, gradient }))
    }

    /// Updates the state, and returns the new weights.
    fn updated(
        &mut self,
        rule: &dyn Optimizer,
        step: &UpdateStep,
        inputs: Inputs,
    ) -> Result<Tensor> {
        let Inputs { weights, gradient } = inputs;
        let name = self.parameter.name();
        for state_name in rule.state_names_for(&self.parameter) {
            if !self.state.contains_key(state_name) {
                self.state.insert(state_name.into(), weights.zeros_like()?);
            }
        }
        let mut whole = WholeTensor { name, weights, gradient, state: &mut self.state };
        catch(|| context::no_grad(|| rule.update_whole(step, &mut whole))).map_err(|error| {
            Error::Training(format!("{} cannot update {name}: {error}", rule.typetag_name()))
        })?;
        let dims = self.parameter.shape().dims();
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

    /// Gives every copy or shard the keeper's new `weights`.
    fn set_weights(&self, weights: Option<Tensor>) -> Result<()> {
        let is_sharded = !self.parameter.shards().is_empty();
        let by_copy = match &self.group {
            Some(group) => {
                // The others add zeros.
                let given = |local| Ok(weights.clone().filter(|_| self.keeper == Some(local)));
                let exchange =
                    if is_sharded { Exchange::ReduceScatter } else { Exchange::AllReduce };
                group.exchange_vector(exchange, self.parameter.shape().elem_count(), given)?
            }
            None => weights.into_iter().cycle().take(self.parts.len()).collect(),
        };
        for (part, weights) in self.parts.iter().zip(by_copy) {
            if is_sharded {
                flat::copy_all(&[(
                    flat::view(&weights, part.elements.clone())?,
                    part.weights.clone(),
                )])?;
            } else {
                part.copy.set(&moved(&weights, part.copy.device())?.reshape(part.copy.shape())?)?;
            }
        }
        Ok(())
    }

    pub fn is_sharded(&self) -> bool {
        self.group.is_some()
    }

    /// The state that is kept here, by name. If only one process has it, each tensor is its only piece.
    pub fn kept_state(&self) -> Result<Tensors> {
        if !self.is_sharded() {
            return Ok(self.state.clone());
        }
        let mut pieces = Tensors::new();
        for (name, tensor) in &self.state {
            let name = name_of_piece(name, &(0..tensor.elem_count()), tensor.shape());
            pieces.extend(name.zip(Some(tensor.flatten_all()?)));
        }
        Ok(pieces)
    }

    pub fn load(&mut self, state: &DeferredTensors) -> Result<()> {
        self.state.clear();
        let Some(keeper) = self.keeper else { return Ok(()) };
        for (name, tensor) in read_all(state)? {
            self.state.insert(name, moved(&tensor, self.parts[keeper].copy.device())?);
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
