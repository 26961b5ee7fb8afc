//! Building the replicas of a model on one store.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::buffer::BufferKind;
use super::building::Building;
use super::parameter::{Parameter, Provenance};
use super::pretrained::Stored;
use super::request::Request;
use super::sharding::Unclaimed;
use super::store::{Entries, ParamStore};
use super::ties::{Ties, Uses};
use super::{adapters, init};
use crate::backend::device::moved;
use crate::backend::{formats, variable};
use crate::runtime::{Rng, context, memory};

/// What the Trainer does with a store, beyond building one model on it.
pub struct Replicated<'a>(pub &'a ParamStore);

impl Replicated<'_> {
    /// [`ParamStore::with_pretrained`] for values that are read as the model asks for them.
    pub fn load(&self, stored: impl IntoIterator<Item = (String, Stored)>) {
        let mut entries = self.0.entries.lock();
        entries.pretrained = stored.into_iter().collect();
        entries.offered = entries.pretrained.keys().cloned().collect();
    }

    /// Builds one more replica on this `copy` of the parameters, which is on `device` or is made there.
    pub fn build_sharing<M, E>(
        &self,
        copy: usize,
        device: &Device,
        new: impl FnOnce(VarBuilder<'static>) -> std::result::Result<M, E>,
    ) -> std::result::Result<M, E> {
        let replica = self.0.entries.lock().start_replica();
        let (model, ties) = self.construct(replica, copy, device, new);
        let mut entries = self.0.entries.lock();
        entries.building = None;
        entries.ties.extend(ties);
        model
    }

    /// Builds the model once more, on the first replica's parameters and buffers.
    pub fn build_twin<M>(&self, new: impl FnOnce(VarBuilder<'static>) -> M) -> M {
        self.construct(0, 0, &self.0.device, new).0
    }

    fn construct<M>(
        &self,
        replica: usize,
        copy: usize,
        device: &Device,
        new: impl FnOnce(VarBuilder<'static>) -> M,
    ) -> (M, Ties) {
        let uses = Arc::<Uses>::default();
        let backend = ReplicaBackend { store: self.0.clone(), replica, copy, uses: uses.clone() };
        let vb = VarBuilder::from_backend(Box::new(backend), self.0.dtype, device.clone());
        let rng = Rng::keyed(self.0.seed, "build", [0, 0]);
        let unclaimed = self.0.sharder.as_ref().map(|_| Arc::new(Unclaimed::new(self.0)));
        let build = || uses.record(|| context::with_rng(rng, || new(vb)));
        let built = Building::with(|building| &mut building.unclaimed, unclaimed, build);
        let by_id = self.0.entries.lock().by_id.clone();
        uses.tables.lock().iter().filter_map(|id| by_id.get(id)).for_each(Parameter::note_table);
        built
    }

    /// Makes this `copy` of each parameter on `device`, unless it is there.
    pub fn make_copy(&self, copy: usize, device: &Device) -> Result<()> {
        let mut entries = self.0.entries.lock();
        (0..entries.parameters.len())
            .try_for_each(|position| entries.copy_of(position, copy, device).map(drop))
    }

    /// Adds a replica without a module, which has its own copies of these `buffers` of another. Returns those.
    pub fn add_replica(&self, buffers: &[(String, Var)]) -> Result<Vec<(String, Var)>> {
        let copy = |(name, buffer): &(String, Var)| {
            Ok((name.clone(), Var::from_tensor(&buffer.detach())?))
        };
        let copies = buffers.iter().map(copy).collect::<Result<Vec<_>>>()?;
        self.0.entries.lock().buffers.push(copies.clone());
        Ok(copies)
    }

    /// Those of a replica's [buffers](ParamStore::buffers) that are of this `kind`.
    pub fn buffers_of_kind(&self, replica: usize, kind: BufferKind) -> Vec<(String, Var)> {
        let mut buffers = self.0.buffers(replica);
        let entries = self.0.entries.lock();
        buffers.retain(|(name, _)| entries.buffer_kinds[name] == kind);
        buffers
    }

    /// Whether the store was given values for the tensor of this `name`.
    pub fn is_loaded(&self, name: &str) -> bool {
        self.0.entries.lock().offered.contains(name)
    }
}

/// What the `VarBuilder` of one replica gets its tensors from.
struct ReplicaBackend {
    store: ParamStore,
    replica: usize,
    /// Which of each parameter's copies the replica uses.
    copy: usize,
    uses: Arc<Uses>,
}

impl ReplicaBackend {
    /// The replica's tensor of this `name`, if the store has one. A parameter is copied to `device`
    /// when an unshared replica first asks for it.
    fn find(&self, entries: &mut Entries, name: &str, device: &Device) -> Result<Option<Tensor>> {
        let buffer = entries.buffers[self.replica].iter().find(|(known, _)| known == name);
        let buffer = buffer.map(|(_, buffer)| buffer.as_tensor().clone());
        Ok(entries.weight(name, self.copy, device)?.or(buffer))
    }

    fn initial_values(
        &self,
        name: &str,
        shape: &Shape,
        init: Init,
        pretrained: Option<&Stored>,
    ) -> Result<Tensor> {
        let dims = shape.dims();
        memory::check_size(name, dims)?;
        let bytes = shape.elem_count() * self.store.dtype.size_in_bytes();
        // The values are made, and then copied into their variable.
        if !memory::fits(2 * bytes) {
            bail!("{}", memory::refusal(format_args!("{name} of {dims:?}"), bytes))
        }
        let (request, start) =
            Building::access(|building| (building.request, building.start.take()));
        let is_buffer = matches!(request, Request::Buffer(_));
        let loaded = pretrained.map(|stored| request.fit(stored, shape)).transpose()?;
        match loaded.or(start) {
            Some(values)
                if values.dtype().is_int() && !is_buffer && !formats::is_quantized(&values) =>
            {
                bail!("{name} is {:?} in the weights; only floats can be trained", values.dtype())
            }
            Some(values) if formats::shape_of(&values) == *shape => Ok(values.detach()),
            Some(values) => {
                bail!("{name} is {:?} in the weights but {dims:?} in the model", values.dims())
            }
            None => init::draw(init, shape, &mut Rng::keyed(self.store.seed, name, [0, 0])),
        }
    }

    fn find_or_make(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let is_trained_in_full = adapters::is_trained_in_full(name);
        let mut entries = self.store.entries.lock();
        if let Some(tensor) = self.find(&mut entries, name, device)? {
            if formats::shape_of(&tensor) != shape {
                bail!("{name} was asked for as {:?} and again as {:?}", tensor.dims(), shape.dims())
            }
            return Ok(tensor);
        }
        if entries.building != Some(self.replica) {
            bail!(
                "{name} was asked for after the model was built; create every tensor in its constructor"
            )
        }
        let pretrained = entries.pretrained.get(name);
        let values = self.initial_values(name, &shape, init, pretrained)?;
        let (request, format) = Building::access(|building| (building.request, building.format));
        // candle-nn's own batch norm cannot say that these are buffers.
        let is_statistic = matches!(name.rsplit('.').next(), Some("running_mean" | "running_var"));
        let buffer_kind = match request {
            Request::Buffer(kind) => Some(kind),
            _ => is_statistic.then_some(BufferKind::Shared),
        };
        let provenance = match (request, init) {
            (Request::LinearWeight | Request::LinearPart, _) => Provenance::LinearLayer,
            (Request::Factor(layout), _) => Provenance::Factor(layout),
            (Request::Other, Init::Const(0.)) if pretrained.is_none() => Provenance::BareZeros,
            _ => Provenance::Other,
        };
        let may_freeze = pretrained.is_some_and(Stored::is_published) && !is_trained_in_full;
        if let Some(format) = format.filter(|_| may_freeze && buffer_kind.is_none()) {
            let held = match request {
                Request::LinearWeight => format.convert(name, values, dtype, device)?,
                Request::EmbeddingTable => {
                    format.for_embedding().convert(name, values, dtype, device)?
                }
                _ => values.to_dtype(dtype)?,
            };
            let held = moved(&held.contiguous()?, device)?;
            entries.pretrained.remove(name);
            entries.constants.insert(name.to_owned(), vec![held.clone()]);
            return Ok(held);
        }
        let var = variable(&moved(&formats::values_of(&values, dtype)?, device)?)?;
        if let Some(kind) = buffer_kind {
            entries.buffer_kinds.insert(name.to_owned(), kind);
            entries.buffers[self.replica].push((name.to_owned(), var.clone()));
        } else {
            entries.add_parameter(name, &var, provenance);
        }
        Ok(var.into_inner())
    }
}

impl SimpleBackend for ReplicaBackend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.find_or_make(shape, name, init, dtype, device)?;
        self.uses.add_handle(&tensor);
        let (request, unclaimed) =
            Building::access(|building| (building.request, building.unclaimed.clone()));
        if let Some(unclaimed) = unclaimed
            && !self.store.entries.lock().buffer_kinds.contains_key(name)
        {
            unclaimed.add(name, &tensor, request == Request::LinearWeight);
            // The constructor of a later replica may read what the first one's has sharded.
            context::lease::need([&tensor])?;
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let mut entries = self.store.entries.lock();
        let known = match self.find(&mut entries, name, device)? {
            None => entries.pretrained.get(name).map(Stored::read).transpose()?,
            found => found,
        };
        drop(entries);
        match known {
            Some(tensor) => self.get(formats::shape_of(&tensor), name, init::ZERO, dtype, device),
            None => bail!("{name} is not among the weights, so it needs a shape: use `get`"),
        }
    }

    /// Only pretrained tensors count, so that every replica gets the same answer.
    fn contains_tensor(&self, name: &str) -> bool {
        Replicated(&self.store).is_loaded(name)
    }
}
