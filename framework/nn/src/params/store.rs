//! The store of a model's parameters and buffers.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, TensorId, Var, bail};
use candle_nn::VarBuilder;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::buffer::BufferKind;
use super::parameter::{Parameter, Provenance};
use super::pretrained::Stored;
use super::replicas::Replicated;
use super::sharding::{Shard, Sharder};
use super::ties::Ties;
use crate::backend::device::moved;
use crate::runtime::context::Context;

/// A model's parameters and buffers, in the order in which the model asked for them.
///
/// Initial values depend on the seed and the name alone. Each call of [`Self::build`] makes a
/// replica, which shares the parameters and has buffers of its own.
///
/// ```
/// use candle_lightning_nn::{self as nn, ParamStore};
///
/// let store = ParamStore::new(0);
/// let layer = store.build(|vb| nn::linear(4, 2, vb.pp("fc")))?;
/// assert_eq!(store.parameters()[1].name(), "fc.bias");
/// # Ok::<(), nn::candle::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ParamStore {
    pub(super) seed: u64,
    pub(super) dtype: DType,
    pub(super) device: Device,
    pub(super) sharder: Option<Arc<dyn Sharder>>,
    pub(super) entries: Arc<Mutex<Entries>>,
}

#[derive(Debug, Default)]
pub(super) struct Entries {
    /// The entry of a parameter or a constant is removed once that is made, to free the memory.
    pub pretrained: HashMap<String, Stored>,
    /// The names that `pretrained` had at first.
    pub offered: HashSet<String>,
    /// The frozen weights that are no parameters, with a copy for each device.
    pub constants: BTreeMap<String, Vec<Tensor>>,
    pub parameters: Vec<Parameter>,
    /// Each parameter's position in `parameters`, by its name.
    pub positions: HashMap<String, usize>,
    /// The parameters by the ids of all their copies.
    pub by_id: Arc<FxHashMap<TensorId, Parameter>>,
    /// The named buffers of each replica.
    pub buffers: Vec<Vec<(String, Var)>>,
    pub buffer_kinds: HashMap<String, BufferKind>,
    /// Of the parameters and constants that are sharded, by name.
    pub shards: HashMap<String, Vec<Shard>>,
    pub ties: Ties,
    /// The replica under construction.
    pub building: Option<usize>,
}

impl Entries {
    /// Starts the construction of one more replica, and returns its index.
    pub fn start_replica(&mut self) -> usize {
        let replica = self.buffers.len();
        self.buffers.push(Vec::new());
        self.building = Some(replica);
        replica
    }

    pub fn add_parameter(&mut self, name: &str, values: &Var, provenance: Provenance) {
        let parameter = Parameter::new(name, values.clone(), provenance);
        self.pretrained.remove(name);
        self.positions.insert(name.to_owned(), self.parameters.len());
        Arc::make_mut(&mut self.by_id).insert(values.id(), parameter.clone());
        self.parameters.push(parameter);
    }

    /// This `copy` of the parameter of this `name`, or the constant's on `device`. One that is not there yet is made.
    pub fn weight(&mut self, name: &str, copy: usize, device: &Device) -> Result<Option<Tensor>> {
        if let Some(copies) = self.constants.get_mut(name) {
            if let Some(copy) = copies.iter().find(|copy| copy.device().same_device(device)) {
                return Ok(Some(copy.clone()));
            }
            copies.push(moved(&copies[0], device)?);
            return Ok(copies.last().cloned());
        }
        let Some(&position) = self.positions.get(name) else { return Ok(None) };
        Ok(Some(self.copy_of(position, copy, device)?.into_inner()))
    }

    /// This `copy` of the parameter at `position`. One that is not there yet is made on `device`.
    pub fn copy_of(&mut self, position: usize, copy: usize, device: &Device) -> Result<Var> {
        let parameter = &self.parameters[position];
        while parameter.copies().len() <= copy {
            let copy = Var::from_tensor(&moved(parameter.variable(), device)?)?;
            Arc::make_mut(&mut self.by_id).insert(copy.id(), parameter.clone());
            parameter.add_copy(copy);
        }
        Ok(parameter.copies().swap_remove(copy))
    }
}

impl ParamStore {
    /// An empty store of f32 tensors on the CPU.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            dtype: DType::F32,
            device: Device::Cpu,
            sharder: None,
            entries: Arc::default(),
        }
    }

    /// Builds models in `dtype`; f64 suits gradient checks.
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Builds models on `device`.
    pub fn with_device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Where the first replica is.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Starts the tensors named in `pretrained` from copies of those values.
    pub fn with_pretrained(self, pretrained: HashMap<String, Tensor>) -> Self {
        Replicated(&self).load(pretrained.into_iter().map(|(name, values)| (name, values.into())));
        self
    }

    /// Builds one more replica of the model.
    pub fn build<M, E>(
        &self,
        new: impl FnOnce(VarBuilder<'static>) -> std::result::Result<M, E>,
    ) -> std::result::Result<M, E> {
        Replicated(self).build_sharing(0, &self.device, new)
    }

    /// The parameters, frozen ones included.
    pub fn parameters(&self) -> Vec<Parameter> {
        self.entries.lock().parameters.clone()
    }

    /// The parameter of this dotted `name`.
    pub fn parameter(&self, name: &str) -> Result<Parameter> {
        let entries = self.entries.lock();
        match entries.positions.get(name) {
            Some(&position) => Ok(entries.parameters[position].clone()),
            None => {
                bail!("the model has no parameter {name:?}; `parameters` lists those that it has")
            }
        }
    }

    /// The buffers of one replica. One that runs on the module of another has only those that it does not share.
    pub fn buffers(&self, replica: usize) -> Vec<(String, Var)> {
        self.entries.lock().buffers.get(replica).cloned().unwrap_or_default()
    }

    /// The parameters and the first replica's buffers: PyTorch's `state_dict`. A sharded one has values only
    /// after [`Parameter::tensor`] has asked for them.
    pub fn named_tensors(&self) -> Vec<(String, Var)> {
        let mut tensors = Vec::new();
        for parameter in self.parameters() {
            tensors.push((parameter.name().to_owned(), parameter.variable().clone()));
        }
        tensors.extend(self.buffers(0));
        tensors
    }

    /// The weights that are [held](super::frozen::hold) as constants, in their formats. They are not parameters.
    pub fn constants(&self) -> Vec<(String, Tensor)> {
        let entries = self.entries.lock();
        entries.constants.iter().map(|(name, copies)| (name.clone(), copies[0].clone())).collect()
    }

    /// Whether there is a parameter or a constant of this `name` that is tied to nothing.
    pub(crate) fn has_sole_use(&self, name: &str) -> bool {
        let entries = self.entries.lock();
        let parameter =
            entries.positions.get(name).map(|&at| entries.parameters[at].variable().id());
        let constant = entries.constants.get(name).map(|copies| copies[0].id());
        parameter.or(constant).is_some_and(|id| !entries.ties.contains(id))
    }

    /// Runs a forward pass in which layers record nothing for this store's frozen parameters.
    pub fn skipping_frozen<R>(&self, forward: impl FnOnce() -> R) -> R {
        let by_id = self.entries.lock().by_id.clone();
        Context::with(|context| &mut context.step.frozen, Some(by_id as _), forward)
    }
}
