//! The seeded store behind a model's `VarBuilder`.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Result, Shape, Tensor, TensorId, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::context::{self, Frozen, Scope, scoped};
use crate::device::moved;
use crate::random::Rng;
use crate::stored::{Role, Stored};
use crate::ties::{Ties, Uses};
use crate::{frozen, init, memory, narrow, op, resize, targets};

/// The role of a requested tensor, which decides how it is stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Request {
    Other,
    Buffer(BufferKind),
    /// A bias, or the trained rows of a weight.
    LinearPart,
    /// A factor of an adapter.
    Factor(Layout),
    /// This and the next may be narrow if they are frozen.
    LinearWeight,
    EmbeddingTable,
}

/// The kind of an adapted layer. Its adapter's factors are stored the way round that its weight is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// A weight of (outputs, inputs).
    Linear,
    /// A weight of (inputs, outputs).
    Transposed,
    /// A table of (ids, outputs).
    Embedding,
}

impl Layout {
    /// Whether the inputs come first.
    pub fn is_transposed(self) -> bool {
        self != Self::Linear
    }
}

/// How the replicas of a model hold a buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub enum BufferKind {
    /// One for all of them.
    Shared,
    /// One for all of them, which only a batch norm of ours moves.
    Statistic,
    /// One for each.
    PerReplica,
}

thread_local! {
    /// A `VarBuilder` has no other way to tell its backend.
    static REQUEST: Cell<Request> = const { Cell::new(Request::Other) };
    /// An `Init` cannot hold a tensor.
    static START: Cell<Option<Tensor>> = const { Cell::new(None) };
}

/// Runs `get`, whose tensor starts from these `values` unless it is loaded.
pub(crate) fn starting_from<R>(values: Tensor, get: impl FnOnce() -> R) -> R {
    scoped(&START, Some(values), get)
}

impl Request {
    pub fn make(self, get: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        scoped(&REQUEST, self, get)
    }

    /// The `stored` values, turned or resized if that is how they are to get this `shape`.
    fn fit(self, stored: &Stored, shape: &Shape) -> Result<Tensor> {
        let values = stored.read()?;
        match (self, stored.role()) {
            (Self::Factor(layout), Role::Factor { is_transposed })
                if layout.is_transposed() != is_transposed =>
            {
                values.t()?.contiguous()
            }
            (Self::LinearWeight | Self::EmbeddingTable, _) => resize::resized(values, shape.dims()),
            _ => Ok(values),
        }
    }
}

/// Gets a *buffer* from `vb`: state that is saved with the model but not trained, such as running
/// statistics. Read it with [`snapshot`], and change it with `set`.
///
/// All replicas share it. If steps change it, they do so in the order of the data: on one device they run one
/// after another, and on several the run is refused.
pub fn buffer(vb: &VarBuilder, shape: impl Into<Shape>, name: &str, init: Init) -> Result<Var> {
    buffer_of_kind(BufferKind::Shared, vb, shape, name, init)
}

/// A [`buffer`] of which each replica has its own, such as a queue of its past batches. The model then depends on
/// the number of replicas. Hooks, evaluation and exports have the first replica's.
pub fn replica_buffer(
    vb: &VarBuilder,
    shape: impl Into<Shape>,
    name: &str,
    init: Init,
) -> Result<Var> {
    buffer_of_kind(BufferKind::PerReplica, vb, shape, name, init)
}

pub(crate) fn buffer_of_kind(
    kind: BufferKind,
    vb: &VarBuilder,
    shape: impl Into<Shape>,
    name: &str,
    init: Init,
) -> Result<Var> {
    let tensor = Request::Buffer(kind).make(|| vb.get_with_hints(shape, name, init))?;
    Var::from_tensor(&tensor)
}

/// The present values of a [`buffer`], as a constant that a later `set` leaves alone.
///
/// `detach()` is not enough for state that a step reads and then sets, such as a recurrent layer's
/// carried state: it shares the buffer's memory, and the backward pass would read the new values.
pub fn snapshot(buffer: &Var) -> Result<Tensor> {
    buffer.detach().copy()
}

/// A named tensor that training changes. Clones share the values and the trainable flag.
#[derive(Clone, Debug)]
pub struct Parameter(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: String,
    values: Var,
    is_trainable: AtomicBool,
    train_bn: AtomicBool,
    origin: Origin,
    was_cut_off: AtomicBool,
    has_tracked_statistics: AtomicBool,
    /// One for each replica that does not share `values`.
    further_copies: Mutex<Vec<Var>>,
}

/// How a model asked for a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Origin {
    LinearLayer,
    Factor(Layout),
    /// By itself, as zeros and with nothing to load.
    BareZeros,
    Other,
}

impl Parameter {
    fn new(name: &str, values: Var, origin: Origin) -> Self {
        Self(Arc::new(Shared {
            name: name.to_owned(),
            values,
            is_trainable: AtomicBool::new(true),
            train_bn: AtomicBool::new(true),
            origin,
            was_cut_off: AtomicBool::new(false),
            has_tracked_statistics: AtomicBool::new(false),
            further_copies: Mutex::default(),
        }))
    }

    /// The dotted name, such as `conv1.weight`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The values.
    pub fn tensor(&self) -> &Var {
        &self.0.values
    }

    /// The values, followed by those of each replica that does not share them.
    pub fn copies(&self) -> Vec<Var> {
        std::iter::once(self.tensor()).chain(self.0.further_copies.lock().iter()).cloned().collect()
    }

    /// False while the parameter is frozen.
    pub fn is_trainable(&self) -> bool {
        self.0.is_trainable.load(Ordering::Relaxed)
    }

    /// Freezes or thaws the parameter. Call it between updates.
    pub fn set_trainable(&self, trainable: bool) {
        self.0.is_trainable.store(trainable, Ordering::Relaxed);
    }

    /// False if the batch norm that has this weight keeps its statistics.
    pub fn train_bn(&self) -> bool {
        self.0.train_bn.load(Ordering::Relaxed)
    }

    /// With false, a batch norm that has this weight stays in evaluation mode in training steps. Call it
    /// between updates.
    pub fn set_train_bn(&self, train_bn: bool) {
        self.0.train_bn.store(train_bn, Ordering::Relaxed);
    }
}

/// What the Trainer's guards go by.
#[doc(hidden)]
impl Parameter {
    pub fn is_of_linear_layer(&self) -> bool {
        matches!(self.0.origin, Origin::LinearLayer | Origin::Factor(_))
    }

    /// That of its layer, if it is a factor of an adapter.
    pub(crate) fn layout(&self) -> Option<Layout> {
        match self.0.origin {
            Origin::Factor(layout) => Some(layout),
            _ => None,
        }
    }

    /// Whether it started as the zeros that `vb.get` makes where there are no weights.
    pub fn started_as_bare_zeros(&self) -> bool {
        self.0.origin == Origin::BareZeros
    }

    /// Whether one of our layers has used it in a checked step, whose backward pass then did not reach it.
    pub fn was_cut_off(&self) -> bool {
        self.0.was_cut_off.load(Ordering::Relaxed)
    }

    pub(crate) fn note_cut_off(&self) {
        self.0.was_cut_off.store(true, Ordering::Relaxed);
    }

    /// Whether it is the weight of a batch norm of ours that a training step has run in training mode.
    pub fn has_tracked_statistics(&self) -> bool {
        self.0.has_tracked_statistics.load(Ordering::Relaxed)
    }
}

impl Frozen for FxHashMap<TensorId, Parameter> {
    fn is_frozen(&self, variable: TensorId) -> bool {
        self.get(&variable).is_some_and(|parameter| !parameter.is_trainable())
    }

    fn keeps_statistics(&self, weight: TensorId) -> bool {
        self.get(&weight).is_some_and(|parameter| !parameter.train_bn())
    }

    fn note_tracking(&self, weight: TensorId) {
        if let Some(parameter) = self.get(&weight) {
            parameter.0.has_tracked_statistics.store(true, Ordering::Relaxed);
        }
    }
}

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
    seed: u64,
    dtype: DType,
    device: Device,
    entries: Arc<Mutex<Entries>>,
}

#[derive(Debug, Default)]
struct Entries {
    /// The entry of a parameter or a constant is removed once that is made, to free the memory.
    pretrained: HashMap<String, Stored>,
    /// The names that `pretrained` had at first.
    offered: HashSet<String>,
    /// The frozen weights that are no parameters, with a copy for each device.
    constants: BTreeMap<String, Vec<Tensor>>,
    parameters: Vec<Parameter>,
    /// Each parameter's position in `parameters`, by its name.
    positions: HashMap<String, usize>,
    /// The parameters by the ids of all their copies.
    by_id: Arc<FxHashMap<TensorId, Parameter>>,
    /// The named buffers of each replica.
    buffers: Vec<Vec<(String, Var)>>,
    buffer_kinds: HashMap<String, BufferKind>,
    ties: Ties,
    /// The replica under construction.
    building: Option<usize>,
}

impl Entries {
    /// Starts the construction of one more replica, and returns its index.
    fn start_replica(&mut self) -> usize {
        let replica = self.buffers.len();
        self.buffers.push(Vec::new());
        self.building = Some(replica);
        replica
    }

    fn add_parameter(&mut self, name: &str, values: &Var, origin: Origin) {
        let parameter = Parameter::new(name, values.clone(), origin);
        self.pretrained.remove(name);
        self.positions.insert(name.to_owned(), self.parameters.len());
        Arc::make_mut(&mut self.by_id).insert(values.id(), parameter.clone());
        self.parameters.push(parameter);
    }

    /// This `copy` of the parameter at `position`. One that is not there yet is made on `device`.
    fn copy_of(&mut self, position: usize, copy: usize, device: &Device) -> Result<Var> {
        let parameter = &self.parameters[position];
        while parameter.copies().len() <= copy {
            let copy = Var::from_tensor(&moved(parameter.tensor(), device)?)?;
            Arc::make_mut(&mut self.by_id).insert(copy.id(), parameter.clone());
            parameter.0.further_copies.lock().push(copy);
        }
        Ok(parameter.copies().swap_remove(copy))
    }
}

impl ParamStore {
    /// An empty store of f32 tensors on the CPU.
    pub fn new(seed: u64) -> Self {
        Self { seed, dtype: DType::F32, device: Device::Cpu, entries: Arc::default() }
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
        self.with_stored(pretrained.into_iter().map(|(name, values)| (name, values.into())))
    }

    /// [`Self::with_pretrained`] for values that are read as the model asks for them.
    #[doc(hidden)]
    pub fn with_stored(self, stored: impl IntoIterator<Item = (String, Stored)>) -> Self {
        let mut entries = self.entries.lock();
        entries.pretrained = stored.into_iter().collect();
        entries.offered = entries.pretrained.keys().cloned().collect();
        drop(entries);
        self
    }

    /// Builds one more replica of the model.
    pub fn build<M, E>(
        &self,
        new: impl FnOnce(VarBuilder<'static>) -> std::result::Result<M, E>,
    ) -> std::result::Result<M, E> {
        self.build_sharing(0, &self.device, new)
    }

    /// Builds one more replica on this `copy` of the parameters, which is on `device` or is made there.
    #[doc(hidden)]
    pub fn build_sharing<M, E>(
        &self,
        copy: usize,
        device: &Device,
        new: impl FnOnce(VarBuilder<'static>) -> std::result::Result<M, E>,
    ) -> std::result::Result<M, E> {
        let replica = self.entries.lock().start_replica();
        let (model, ties) = self.construct(replica, copy, device, new);
        let mut entries = self.entries.lock();
        entries.building = None;
        entries.ties.extend(ties);
        model
    }

    /// Builds the model once more, on the first replica's parameters and buffers.
    #[doc(hidden)]
    pub fn build_twin<M>(&self, new: impl FnOnce(VarBuilder<'static>) -> M) -> M {
        self.construct(0, 0, &self.device, new).0
    }

    fn construct<M>(
        &self,
        replica: usize,
        copy: usize,
        device: &Device,
        new: impl FnOnce(VarBuilder<'static>) -> M,
    ) -> (M, Ties) {
        let uses = Arc::<Uses>::default();
        let backend = ReplicaBackend { store: self.clone(), replica, copy, uses: uses.clone() };
        let vb = VarBuilder::from_backend(Box::new(backend), self.dtype, device.clone());
        let rng = Rng::keyed(self.seed, "build", [0, 0]);
        uses.record(|| context::with_rng(rng, || new(vb)))
    }

    /// Makes this `copy` of each parameter on `device`, unless it is there.
    #[doc(hidden)]
    pub fn make_copy(&self, copy: usize, device: &Device) -> Result<()> {
        let mut entries = self.entries.lock();
        (0..entries.parameters.len())
            .try_for_each(|position| entries.copy_of(position, copy, device).map(drop))
    }

    /// Adds a replica without a module, which has its own copies of these `buffers` of another. Returns those.
    #[doc(hidden)]
    pub fn add_replica(&self, buffers: &[(String, Var)]) -> Result<Vec<(String, Var)>> {
        let copy = |(name, buffer): &(String, Var)| {
            Ok((name.clone(), Var::from_tensor(&buffer.detach())?))
        };
        let copies = buffers.iter().map(copy).collect::<Result<Vec<_>>>()?;
        self.entries.lock().buffers.push(copies.clone());
        Ok(copies)
    }

    /// The parameters, frozen ones included.
    pub fn parameters(&self) -> Vec<Parameter> {
        self.entries.lock().parameters.clone()
    }

    /// The buffers of one replica. One that runs on the module of another has only those that it does not share.
    pub fn buffers(&self, replica: usize) -> Vec<(String, Var)> {
        self.entries.lock().buffers.get(replica).cloned().unwrap_or_default()
    }

    /// Those of a replica's [buffers](Self::buffers) that are of this `kind`.
    #[doc(hidden)]
    pub fn buffers_of_kind(&self, replica: usize, kind: BufferKind) -> Vec<(String, Var)> {
        let mut buffers = self.buffers(replica);
        let entries = self.entries.lock();
        buffers.retain(|(name, _)| entries.buffer_kinds[name] == kind);
        buffers
    }

    /// The parameters and the first replica's buffers: PyTorch's `state_dict`.
    pub fn named_tensors(&self) -> Vec<(String, Var)> {
        let mut tensors = Vec::new();
        for parameter in self.parameters() {
            tensors.push((parameter.name().to_owned(), parameter.tensor().clone()));
        }
        tensors.extend(self.buffers(0));
        tensors
    }

    /// The weights that are [held](frozen::hold) as constants, in their formats. They are not parameters.
    pub fn constants(&self) -> Vec<(String, Tensor)> {
        let entries = self.entries.lock();
        entries.constants.iter().map(|(name, copies)| (name.clone(), copies[0].clone())).collect()
    }

    /// Whether there is a parameter or a constant of this `name` that is tied to nothing.
    pub(crate) fn has_sole_use(&self, name: &str) -> bool {
        let entries = self.entries.lock();
        let parameter = entries.positions.get(name).map(|&at| entries.parameters[at].tensor().id());
        let constant = entries.constants.get(name).map(|copies| copies[0].id());
        parameter.or(constant).is_some_and(|id| !entries.ties.contains(id))
    }

    /// Whether the store was given values for the tensor of this `name`.
    #[doc(hidden)]
    pub fn is_loaded(&self, name: &str) -> bool {
        self.entries.lock().offered.contains(name)
    }

    /// Runs a forward pass in which layers record nothing for this store's frozen parameters.
    pub fn skipping_frozen<R>(&self, forward: impl FnOnce() -> R) -> R {
        let by_id = self.entries.lock().by_id.clone();
        Scope { frozen: Some(by_id), ..Scope::current() }.run(forward)
    }

    fn initial_values(
        &self,
        name: &str,
        shape: &Shape,
        init: Init,
        pretrained: Option<&Stored>,
    ) -> Result<Tensor> {
        op::check_size(name, shape.dims())?;
        let bytes = shape.elem_count() * self.dtype.size_in_bytes();
        // The values are made, and then copied into their variable.
        if !memory::fits(2 * bytes) {
            bail!("{}", memory::refusal(format_args!("{name} of {:?}", shape.dims()), bytes))
        }
        let request = REQUEST.get();
        let is_buffer = matches!(request, Request::Buffer(_));
        let loaded = pretrained.map(|stored| request.fit(stored, shape)).transpose()?;
        match loaded.or_else(|| START.take()) {
            Some(values)
                if values.dtype().is_int() && !is_buffer && !narrow::is_quantized(&values) =>
            {
                bail!("{name} is {:?} in the weights; only floats can be trained", values.dtype())
            }
            Some(values) if narrow::shape_of(&values) == *shape => Ok(values.detach()),
            Some(values) => {
                bail!(
                    "{name} is {:?} in the weights but {:?} in the model",
                    values.dims(),
                    shape.dims()
                )
            }
            None => init::draw(init, shape, &mut Rng::keyed(self.seed, name, [0, 0])),
        }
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
        if let Some(copies) = entries.constants.get_mut(name) {
            if let Some(copy) = copies.iter().find(|copy| copy.device().same_device(device)) {
                return Ok(Some(copy.clone()));
            }
            copies.push(moved(&copies[0], device)?);
            return Ok(copies.last().cloned());
        }
        let Some(&position) = entries.positions.get(name) else {
            let buffer = entries.buffers[self.replica].iter().find(|(known, _)| known == name);
            return Ok(buffer.map(|(_, buffer)| buffer.as_tensor().clone()));
        };
        Ok(Some(entries.copy_of(position, self.copy, device)?.into_inner()))
    }

    fn find_or_make(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let is_trained_in_full = targets::is_trained_in_full(name);
        let mut entries = self.store.entries.lock();
        if let Some(tensor) = self.find(&mut entries, name, device)? {
            if narrow::shape_of(&tensor) != shape {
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
        let values = self.store.initial_values(name, &shape, init, pretrained)?;
        let request = REQUEST.get();
        // candle-nn's own batch norm cannot say that these are buffers.
        let is_statistic = matches!(name.rsplit('.').next(), Some("running_mean" | "running_var"));
        let buffer_kind = match request {
            Request::Buffer(kind) => Some(kind),
            _ => is_statistic.then_some(BufferKind::Shared),
        };
        let origin = match (request, init) {
            (Request::LinearWeight | Request::LinearPart, _) => Origin::LinearLayer,
            (Request::Factor(layout), _) => Origin::Factor(layout),
            (Request::Other, Init::Const(0.)) if pretrained.is_none() => Origin::BareZeros,
            _ => Origin::Other,
        };
        let may_freeze = pretrained.is_some_and(Stored::is_published) && !is_trained_in_full;
        if let Some(format) = frozen::current().filter(|_| may_freeze && buffer_kind.is_none()) {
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
        let var = Var::from_tensor(&moved(&narrow::values_of(&values, dtype)?, device)?)?;
        if let Some(kind) = buffer_kind {
            entries.buffer_kinds.insert(name.to_owned(), kind);
            entries.buffers[self.replica].push((name.to_owned(), var.clone()));
        } else {
            entries.add_parameter(name, &var, origin);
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
            Some(tensor) => self.get(narrow::shape_of(&tensor), name, init::ZERO, dtype, device),
            None => bail!("{name} is not among the weights, so it needs a shape: use `get`"),
        }
    }

    /// Only pretrained tensors count, so that every replica gets the same answer.
    fn contains_tensor(&self, name: &str) -> bool {
        self.store.is_loaded(name)
    }
}
