//! One parameter's optimizer state.

use std::ops::Range;

use candle_core::{DType, Device, Tensor, Var};

use super::storage::Sharding;
use crate::nn::Parameter;
use crate::tensors::Tensors;
use crate::{Error, Result};

pub(super) struct Slot {
    pub parameter: Parameter,
    /// The updates that it has had.
    pub count: u64,
    pub state_names: Vec<String>,
    /// One, unless replicas do not share their parameters.
    pub copies: Vec<WeightCopy>,
    pub is_sharded: bool,
}

/// A copy of the weights, and the parts of it that are updated in that copy.
pub(super) struct WeightCopy {
    pub weights: Var,
    pub parts: Vec<Part>,
}

/// All of a parameter's elements, or one shard of them.
pub(super) struct Part {
    pub elements: Range<usize>,
    /// Flat tensors, in the order of the state's names. Frozen parameters never get any.
    pub state: Vec<Tensor>,
}

impl Part {
    fn new(elements: Range<usize>) -> Self {
        Self { elements, state: Vec::new() }
    }

    /// Its elements of `whole`.
    pub fn slice(&self, whole: &Tensor) -> Result<Tensor> {
        Ok(whole.detach().flatten_all()?.narrow(0, self.elements.start, self.elements.len())?)
    }
}

impl Slot {
    /// The slot that updates these `copies` of a parameter.
    pub fn new(parameter: &Parameter, copies: &[Var], sharding: Option<&Sharding>) -> Self {
        let len = parameter.tensor().elem_count();
        let sharding = sharding.filter(|shards| shards.count > 1 && len >= shards.min_elements);
        let mut copies: Vec<_> = copies
            .iter()
            .map(|weights| WeightCopy { weights: weights.clone(), parts: Vec::new() })
            .collect();
        if let Some(Sharding { count, own, .. }) = sharding {
            for shard in own.clone() {
                // Each copy keeps consecutive shards, so that going through the copies gives them in order.
                let keeper = (shard - own.start) * copies.len() / own.len();
                let elements = shard * len / count..(shard + 1) * len / count;
                copies[keeper].parts.push(Part::new(elements));
            }
        } else {
            for copy in &mut copies {
                copy.parts.push(Part::new(0..len));
            }
        }
        Self {
            parameter: parameter.clone(),
            count: 0,
            state_names: Vec::new(),
            copies,
            is_sharded: sharding.is_some(),
        }
    }

    /// Counts an update, and arranges the state in the order of `names`. New state starts at zero.
    pub fn advance(&mut self, names: &[&str]) -> Result<()> {
        self.count += 1;
        if self.state_names == names {
            return Ok(());
        }
        for copy in &mut self.copies {
            for part in &mut copy.parts {
                let mut state = Vec::new();
                for name in names {
                    state.push(match self.state_names.iter().position(|old| old == name) {
                        Some(index) => part.state[index].clone(),
                        None => {
                            Tensor::zeros(part.elements.len(), DType::F32, copy.weights.device())?
                        }
                    });
                }
                part.state = state;
            }
        }
        self.state_names = names.iter().map(|&name| name.to_owned()).collect();
        Ok(())
    }

    /// The weights of the shards that are kept here, as one flat tensor.
    pub fn own_shards(&self) -> Result<Tensor> {
        let mut shards = Vec::new();
        for copy in &self.copies {
            for part in &copy.parts {
                shards.push(part.slice(&copy.weights)?);
            }
        }
        join(&shards)
    }

    /// Gives every copy these flat `weights`.
    pub fn set_weights(&self, weights: &Tensor) -> Result<()> {
        for copy in &self.copies {
            let shaped = weights.reshape(copy.weights.shape())?;
            copy.weights.set(&shaped.to_device(copy.weights.device())?)?;
        }
        Ok(())
    }

    /// The state that is kept here, flat and by name.
    pub fn own_state(&self) -> Result<Tensors> {
        // Without shards every copy has the same state.
        let copies = if self.is_sharded { &self.copies[..] } else { &self.copies[..1] };
        let mut state = Tensors::new();
        for (index, name) in self.state_names.iter().enumerate() {
            let parts = copies.iter().flat_map(|copy| &copy.parts);
            let parts: Vec<_> = parts.map(|part| part.state[index].clone()).collect();
            state.insert(name.clone(), join(&parts)?);
        }
        Ok(state)
    }

    /// Takes its share of a parameter's whole `state`.
    pub fn load(&mut self, state: &Tensors) -> Result<()> {
        let dims = self.parameter.tensor().dims();
        for (name, tensor) in state {
            if tensor.dims() != dims {
                return Err(Error::other(format!(
                    "{name} of {} is {:?}, not {dims:?}",
                    self.parameter.name(),
                    tensor.dims()
                )));
            }
        }
        self.state_names = state.keys().cloned().collect();
        for copy in &mut self.copies {
            for part in &mut copy.parts {
                part.state.clear();
                for whole in state.values() {
                    let own = part.slice(whole)?.force_contiguous()?;
                    part.state.push(own.to_device(copy.weights.device())?);
                }
            }
        }
        Ok(())
    }
}

/// Flat tensors as one, on the CPU.
pub(super) fn join(parts: &[Tensor]) -> Result<Tensor> {
    let on_cpu = parts.iter().map(|part| part.to_device(&Device::Cpu));
    Ok(Tensor::cat(&on_cpu.collect::<Result<Vec<_>, _>>()?, 0)?)
}
