//! A trained tensor, and what is known about it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use candle_core::{Shape, TensorId, Var};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::request::Layout;
use super::sharding::Shard;
use crate::runtime::context::{Frozen, lease};

/// A named tensor that training changes. Clones share the values and the trainable flag.
#[derive(Clone, Debug)]
pub struct Parameter(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: String,
    values: Var,
    is_trainable: AtomicBool,
    train_bn: AtomicBool,
    provenance: Provenance,
    is_table: AtomicBool,
    is_sparse: AtomicBool,
    was_cut_off: AtomicBool,
    has_tracked_statistics: AtomicBool,
    /// One for each replica that does not share `values`.
    further_copies: Mutex<Vec<Var>>,
    shards: OnceLock<Vec<Shard>>,
}

/// How a model asked for a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Provenance {
    LinearLayer,
    Factor(Layout),
    /// By itself, as zeros and with nothing to load.
    BareZeros,
    Other,
}

impl Parameter {
    pub(super) fn new(name: &str, values: Var, provenance: Provenance) -> Self {
        Self(Arc::new(Shared {
            name: name.to_owned(),
            values,
            is_trainable: AtomicBool::new(true),
            train_bn: AtomicBool::new(true),
            provenance,
            is_table: AtomicBool::new(provenance == Provenance::Factor(Layout::Embedding)),
            is_sparse: AtomicBool::new(false),
            was_cut_off: AtomicBool::new(false),
            has_tracked_statistics: AtomicBool::new(false),
            further_copies: Mutex::default(),
            shards: OnceLock::new(),
        }))
    }

    /// The dotted name, such as `conv1.weight`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The values. In a step or a hook, this gathers those of a sharded parameter.
    pub fn tensor(&self) -> &Var {
        // If they cannot be had, their use fails and says why.
        let _ = lease::need([self.variable().as_tensor()]);
        self.variable()
    }

    /// The variable that the model has, without asking for its values.
    pub fn variable(&self) -> &Var {
        &self.0.values
    }

    /// That of the whole parameter.
    pub fn shape(&self) -> &Shape {
        self.variable().shape()
    }

    /// The model's variable, followed by those of the replicas that do not share it.
    pub fn copies(&self) -> Vec<Var> {
        let further = self.0.further_copies.lock();
        std::iter::once(self.variable()).chain(further.iter()).cloned().collect()
    }

    /// What each device of this process keeps of a sharded parameter. It is empty if every copy is whole.
    pub fn shards(&self) -> &[Shard] {
        self.0.shards.get().map_or(&[], Vec::as_slice)
    }

    pub(super) fn set_shards(&self, shards: Vec<Shard>) {
        self.0.shards.get_or_init(|| shards);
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

    /// Whether an embedding layer that was built with the model looks rows up in it.
    pub fn is_table(&self) -> bool {
        self.0.is_table.load(Ordering::Relaxed)
    }

    pub(super) fn note_table(&self) {
        let has_rows = self.shape().rank() == 2 && self.shape().elem_count() > 0;
        self.0.is_table.store(has_rows, Ordering::Relaxed);
    }

    /// Whether [`Gradients`](crate::Gradients) keeps only those of its rows that have been looked up.
    pub fn is_sparse(&self) -> bool {
        self.0.is_sparse.load(Ordering::Relaxed)
    }

    /// Makes the gradient of a [table](Self::is_table) sparse or dense. The Trainer does so before each update, as suits the
    /// optimizer.
    pub fn set_sparse(&self, is_sparse: bool) {
        self.0.is_sparse.store(is_sparse && self.is_table(), Ordering::Relaxed);
    }

    pub(super) fn add_copy(&self, copy: Var) {
        self.0.further_copies.lock().push(copy);
    }

    /// That of its layer, if it is a factor of an adapter.
    pub(crate) fn layout(&self) -> Option<Layout> {
        match self.0.provenance {
            Provenance::Factor(layout) => Some(layout),
            _ => None,
        }
    }

    pub(crate) fn note_cut_off(&self) {
        self.0.was_cut_off.store(true, Ordering::Relaxed);
    }
}

/// What the Trainer's guards know of a parameter.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Whether it belongs to a linear layer, or to the adapter of one.
    pub is_of_linear_layer: bool,
    /// Whether it started as the zeros that `vb.get` makes where there are no weights.
    pub started_as_bare_zeros: bool,
    /// Whether one of our layers has used it in a checked step, whose backward pass then did not reach it.
    pub was_cut_off: bool,
    /// Whether it is the weight of a batch norm of ours that a training step has run in training mode.
    pub has_tracked_statistics: bool,
}

impl Usage {
    /// As it is now.
    pub fn of(Parameter(shared): &Parameter) -> Self {
        let origin = shared.provenance;
        Self {
            is_of_linear_layer: matches!(origin, Provenance::LinearLayer | Provenance::Factor(_)),
            started_as_bare_zeros: origin == Provenance::BareZeros,
            was_cut_off: shared.was_cut_off.load(Ordering::Relaxed),
            has_tracked_statistics: shared.has_tracked_statistics.load(Ordering::Relaxed),
        }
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
