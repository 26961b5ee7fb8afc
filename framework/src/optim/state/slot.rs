//! One parameter's optimizer state.

use std::ops::Range;

use candle_core::{DType, Tensor, Var};

use super::storage::Sharding;
use crate::nn::device::moved;
use crate::nn::internal::copy;
use crate::nn::internal::gradients::stored_elements;
use crate::nn::sharding::Member;
use crate::nn::{Gradients, Parameter, flat};
use crate::tensors::{DeferredTensors, Tensors, name_of_piece};
use crate::{Error, Result};

pub(super) struct Slot {
    pub parameter: Parameter,
    /// The updates that it has had.
    pub count: u64,
    pub state_names: Vec<String>,
    /// One for each copy of the weights.
    pub parts: Vec<Part>,
    pub is_sharded: bool,
}

/// The elements of a parameter that are updated in one copy of it: all, or a share.
pub(super) struct Part {
    /// The copy, whether or not it has its memory.
    pub copy: Var,
    pub elements: Range<usize>,
    /// A vector of those elements, in the copy or in the shard that takes its place.
    pub weights: Tensor,
    /// Vectors too, in the order of the state's names. Frozen parameters never get any.
    pub state: Vec<Tensor>,
}

impl Part {
    /// For each of these `copies` of a parameter, all of it or else its share under a `sharding`.
    pub fn of_each(
        parameter: &Parameter,
        copies: &[usize],
        sharding: Option<&Sharding>,
    ) -> Result<Vec<Self>> {
        let all = parameter.copies();
        let mut parts = Vec::new();
        for (local, copy) in copies.iter().map(|&copy| all[copy].clone()).enumerate() {
            let member = sharding.map_or(Member::SOLE, |sharding| sharding.group.member(local));
            let elements = member.share(copy.elem_count());
            let weights = match parameter.shards().get(local) {
                None => flat::view(&copy, elements.clone())?,
                Some(shard) if shard.elements == elements => shard.values.detach(),
                Some(_) => {
                    let name = parameter.name();
                    return Err(Error::other(format!(
                        "{name} and its state must have the same shards"
                    )));
                }
            };
            parts.push(Self { copy, elements, weights, state: Vec::new() });
        }
        Ok(parts)
    }

    /// The weights, and then the state.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        std::iter::once(&self.weights).chain(&self.state)
    }

    /// Where its elements are in the sum of the parameter at `position`.
    pub fn in_sum(&self, gradients: &Gradients, position: usize) -> Range<usize> {
        let start = self.elements.start - stored_elements(gradients, position).start;
        start..start + self.elements.len()
    }
}

impl Slot {
    /// The slot that updates these `copies` of a parameter.
    pub fn new(
        parameter: &Parameter,
        copies: &[usize],
        sharding: Option<&Sharding>,
    ) -> Result<Self> {
        let sharding =
            sharding.filter(|sharding| parameter.shape().elem_count() >= sharding.min_elements);
        Ok(Self {
            parameter: parameter.clone(),
            count: 0,
            state_names: Vec::new(),
            parts: Part::of_each(parameter, copies, sharding)?,
            is_sharded: sharding.is_some(),
        })
    }

    /// Whether each copy of the weights is whole, and must get the shares that the others have updated.
    pub fn is_updated_in_shares(&self) -> bool {
        self.is_sharded && self.parameter.shards().is_empty()
    }

    /// Counts an update, and arranges the state in the order of `names`. New state starts at zero.
    pub fn advance(&mut self, names: &[&str]) -> Result<()> {
        self.count += 1;
        if self.state_names == names {
            return Ok(());
        }
        for part in &mut self.parts {
            let (len, device) = (part.elements.len(), part.weights.device());
            let mut state = Vec::new();
            for name in names {
                state.push(match self.state_names.iter().position(|old| old == name) {
                    Some(index) => part.state[index].clone(),
                    None if len == 0 => part.weights.clone(),
                    None => Tensor::zeros(len, DType::F32, device)?,
                });
            }
            part.state = state;
        }
        self.state_names = names.iter().map(|&name| name.to_owned()).collect();
        Ok(())
    }

    /// The state that is kept here, by name: whole, or else in pieces.
    pub fn kept_state(&self) -> Result<Tensors> {
        let shape = self.parameter.shape();
        let mut state = Tensors::new();
        for (index, name) in self.state_names.iter().enumerate() {
            if !self.is_sharded {
                // Every copy has the same.
                state.insert(name.clone(), self.parts[0].state[index].reshape(shape)?);
                continue;
            }
            for part in &self.parts {
                let name = name_of_piece(name, &part.elements, shape);
                state.extend(name.map(|name| (name, part.state[index].clone())));
            }
        }
        Ok(state)
    }

    /// Takes its share of a parameter's whole `state`.
    pub fn load(&mut self, state: &DeferredTensors) -> Result<()> {
        let shape = self.parameter.shape();
        if let Some((name, other)) = state.iter().find(|(_, saved)| saved.shape != *shape) {
            return Err(Error::other(format!(
                "{name} of {} is {:?}, not {:?}",
                self.parameter.name(),
                other.shape.dims(),
                shape.dims()
            )));
        }
        self.state_names = state.keys().cloned().collect();
        for part in &mut self.parts {
            part.state.clear();
            for whole in state.values() {
                let own = copy(&whole.read_range(part.elements.clone())?)?;
                part.state.push(moved(&own, part.weights.device())?);
            }
        }
        Ok(())
    }
}
