//! One parameter under an optimizer, and where its state is kept.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Device, Tensor, Var};

use super::updater::Storage;
use crate::checkpoint::Tensors;
use crate::nn::Parameter;
use crate::strategy::Instances;
use crate::{Error, Result};

pub(super) struct Slot {
    pub parameter: Parameter,
    /// Which of the updater's optimizers it has.
    pub optimizer: usize,
    pub lr: f64,
    pub weight_decay: f64,
    pub count: u64,
    pub state_names: Vec<String>,
    /// One, unless replicas do not share their parameters.
    pub copies: Vec<Owner>,
    pub is_sharded: bool,
}

/// A copy of the weights, and the parts of it that its owner updates.
pub(super) struct Owner {
    pub weights: Var,
    pub parts: Vec<Part>,
}

pub(super) struct Part {
    pub range: Range<usize>,
    /// Flat. It is allocated at the first update, so frozen parameters have none.
    pub state: Vec<Tensor>,
}

impl Slot {
    pub fn new(parameter: &Parameter, (lr, weight_decay): (f64, f64), storage: &Storage) -> Self {
        let (len, copies, instances) =
            (parameter.tensor().elem_count(), parameter.copies(), &storage.instances);
        let local = storage.shards.filter(|&(_, least)| len >= least).map(|(replicas, _)| replicas);
        let (replicas, count) = (local.map_or(1, |local| local * instances.count()), copies.len());
        let (is_sharded, here) = (
            replicas > 1,
            local.map_or(0..1, |local| instances.rank() * local..(instances.rank() + 1) * local),
        );
        let part = |shard: usize| Part {
            range: shard * len / replicas..(shard + 1) * len / replicas,
            state: Vec::new(),
        };
        let copy = |(index, weights): (usize, Var)| {
            let own = here.clone().filter(|shard| !is_sharded || shard % count == index);
            Owner { weights, parts: own.map(part).collect() }
        };
        let copies = copies.into_iter().enumerate().map(copy).collect();
        Self {
            parameter: parameter.clone(),
            optimizer: 0,
            lr,
            weight_decay,
            count: 0,
            state_names: Vec::new(),
            copies,
            is_sharded,
        }
    }

    fn parts_mut(&mut self) -> impl Iterator<Item = (&Device, &mut Part)> {
        self.copies
            .iter_mut()
            .flat_map(|Owner { weights, parts }| std::iter::repeat(weights.device()).zip(parts))
    }

    /// In the order of their ranges.
    fn parts(&self) -> impl Iterator<Item = (&Var, &Part)> {
        let owners = if self.is_sharded { &self.copies[..] } else { &self.copies[..1] };
        owners.iter().flat_map(|owner| std::iter::repeat(&owner.weights).zip(&owner.parts))
    }

    /// Counts an update, and arranges the state in the order of `names`.
    pub fn advance(&mut self, names: &[&str]) -> Result<()> {
        self.count += 1;
        if self.state_names != names {
            let old_names = std::mem::replace(
                &mut self.state_names,
                names.iter().map(|&name| name.into()).collect(),
            );
            for (device, part) in self.parts_mut() {
                let mut old: BTreeMap<_, _> =
                    old_names.iter().map(String::as_str).zip(part.state.drain(..)).collect();
                for name in names {
                    part.state.push(
                        old.remove(name).map_or_else(
                            || Tensor::zeros(part.range.len(), DType::F32, device),
                            Ok,
                        )?,
                    );
                }
            }
        }
        Ok(())
    }

    /// Each copy's weights, followed by the state of its parts.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.copies.iter().flat_map(|copy| {
            std::iter::once(copy.weights.as_tensor())
                .chain(copy.parts.iter().flat_map(|part| &part.state))
        })
    }

    /// The weights that this instance has updated, unless all others have updated the same.
    pub fn updated_shards(&self, instances: &Instances) -> Result<Option<Tensor>> {
        if !self.is_sharded || self.copies.len() * instances.count() == 1 {
            return Ok(None);
        }
        let shard = |(weights, part): (&Var, &Part)| {
            weights.detach().flatten_all()?.narrow(0, part.range.start, part.range.len())
        };
        joined(self.parts().map(shard)).map(Some)
    }

    /// Gives every copy the weights that each instance has updated.
    pub fn set_shards<'a>(&self, by_instance: impl Iterator<Item = &'a Tensor>) -> Result<()> {
        let whole = joined(by_instance.cloned().map(Ok))?;
        let set = |Owner { weights, .. }: &Owner| {
            weights.set(&whole.reshape(weights.shape())?.to_device(weights.device())?)
        };
        Ok(self.copies.iter().try_for_each(set)?)
    }

    /// The whole state, by name; on the first instance only.
    pub fn save(&self, instances: &Instances) -> Result<Tensors> {
        let own = |(index, name): (usize, &String)| {
            Ok((name.clone(), joined(self.parts().map(|(_, part)| Ok(part.state[index].clone())))?))
        };
        let own = self.state_names.iter().enumerate().map(own).collect::<Result<_>>()?;
        let all = if self.is_sharded { instances.gather_tensors(own)? } else { vec![own] };
        let whole = |name: &String| {
            Ok((
                name.clone(),
                joined(all.iter().map(|own| Ok(own[name].clone())))?
                    .reshape(self.parameter.tensor().shape())?,
            ))
        };
        self.state_names.iter().filter(|_| instances.is_first()).map(whole).collect()
    }

    pub fn load(&mut self, state: Tensors) -> Result<()> {
        let weights = self.parameter.tensor().clone();
        if let Some((name, tensor)) =
            state.iter().find(|(_, tensor)| tensor.dims() != weights.dims())
        {
            return Err(Error::other(format!(
                "{name} of {} is {:?}, not {:?}",
                self.parameter.name(),
                tensor.dims(),
                weights.dims()
            )));
        }
        self.state_names = state.keys().cloned().collect();
        for (device, part) in self.parts_mut() {
            let own = |whole: &Tensor| {
                whole
                    .flatten_all()?
                    .narrow(0, part.range.start, part.range.len())?
                    .force_contiguous()?
                    .to_device(device)
            };
            part.state = state.values().map(own).collect::<Result<_, _>>()?;
        }
        Ok(())
    }
}

/// Flat tensors as one, on the CPU.
fn joined(parts: impl Iterator<Item = candle_core::Result<Tensor>>) -> Result<Tensor> {
    Ok(Tensor::cat(
        &parts.map(|part| part?.to_device(&Device::Cpu)).collect::<Result<Vec<_>, _>>()?,
        0,
    )?)
}
