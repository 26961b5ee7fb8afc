//! One parameter under an optimizer, and where its state is kept.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{DType, Tensor, Var};

use crate::checkpoint::Tensors;
use crate::nn::{self, Parameter};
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
    /// `shards` is the number of replicas that divide the state, and the smallest size that they divide.
    pub fn new(
        parameter: &Parameter,
        (lr, weight_decay): (f64, f64),
        shards: Option<(usize, usize)>,
    ) -> Self {
        let (len, copies) = (parameter.tensor().elem_count(), parameter.copies());
        let replicas =
            shards.filter(|&(_, least)| len >= least).map_or(1, |(replicas, _)| replicas);
        let (is_sharded, count) = (replicas > 1, copies.len());
        let part = |shard: usize| Part {
            range: shard * len / replicas..(shard + 1) * len / replicas,
            state: Vec::new(),
        };
        let copy = |(index, weights): (usize, Var)| {
            let own = (0..replicas).filter(|shard| !is_sharded || shard % count == index);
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

    fn parts_mut(&mut self) -> impl Iterator<Item = &mut Part> {
        self.copies.iter_mut().flat_map(|copy| &mut copy.parts)
    }

    /// Counts an update, and arranges the state in the order of `names`.
    pub fn advance(&mut self, names: &[&str]) -> Result<()> {
        self.count += 1;
        if self.state_names != names {
            let old_names = std::mem::replace(
                &mut self.state_names,
                names.iter().map(|&name| name.into()).collect(),
            );
            let device = self.parameter.tensor().device().clone();
            for part in self.parts_mut() {
                let mut old: BTreeMap<_, _> =
                    old_names.iter().map(String::as_str).zip(part.state.drain(..)).collect();
                for name in names {
                    part.state.push(old.remove(name).map_or_else(
                        || Tensor::zeros(part.range.len(), DType::F32, &device),
                        Ok,
                    )?);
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

    /// Gives every copy the shards that the others have updated.
    pub fn share_shards(&self) -> Result<()> {
        if !self.is_sharded || self.copies.len() == 1 {
            return Ok(());
        }
        let tensors: Vec<_> = self.copies.iter().map(|copy| copy.weights.as_tensor()).collect();
        Ok(nn::with_slices_mut(&tensors, |mut weights| {
            for (owner, copy) in self.copies.iter().enumerate() {
                let own = std::mem::take(&mut weights[owner]);
                for (Part { range, .. }, other) in copy
                    .parts
                    .iter()
                    .flat_map(|part| (0..tensors.len()).map(move |other| (part, other)))
                {
                    if other != owner {
                        weights[other][range.clone()].copy_from_slice(&own[range.clone()]);
                    }
                }
                weights[owner] = own;
            }
        })?)
    }

    /// The whole state, by name.
    pub fn save(&self) -> Result<Tensors> {
        let owners = if self.is_sharded { &self.copies[..] } else { &self.copies[..1] };
        let whole = |(index, name): (usize, &String)| {
            let parts: Vec<_> =
                owners.iter().flat_map(|copy| &copy.parts).map(|part| &part.state[index]).collect();
            Ok((name.clone(), Tensor::cat(&parts, 0)?.reshape(self.parameter.tensor().shape())?))
        };
        self.state_names.iter().enumerate().map(whole).collect()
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
        for part in self.parts_mut() {
            let own = |whole: &Tensor| {
                whole
                    .flatten_all()?
                    .narrow(0, part.range.start, part.range.len())?
                    .force_contiguous()?
                    .to_device(weights.device())
            };
            part.state = state.values().map(own).collect::<Result<_, _>>()?;
        }
        Ok(())
    }
}
