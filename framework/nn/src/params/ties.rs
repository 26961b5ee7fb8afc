//! Noting which weights a model uses in more than one way, and which as tables.
//!
//! Most of that shows while it is built. A clone of a layer is the same use again, unless only one of the
//! two is given an adapter and the other is then applied. What the model does with a bare tensor cannot be seen,
//! so an adapted weight counts as tied once the model has had it in hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Tensor, TensorId};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::building::Building;

/// Whether a layer or one of its clones has used its weight in some way.
#[derive(Clone, Debug, Default)]
pub(crate) struct UseFlag(Arc<AtomicBool>);

/// The weights that are tied.
#[derive(Debug, Default)]
pub(crate) struct Ties {
    certain: FxHashSet<TensorId>,
    /// Adapted weights, each with a use that would pass over its adapter.
    possible: Vec<(TensorId, UseFlag)>,
}

/// The uses in one build of a model.
#[derive(Default)]
pub(crate) struct Uses {
    handed_out: Mutex<FxHashSet<TensorId>>,
    ties: Mutex<Ties>,
    /// The weights that layers look rows up in.
    pub(super) tables: Mutex<Vec<TensorId>>,
}

/// A layer will look rows up in this `table`. This does nothing unless a model is being built on this thread.
pub(crate) fn note_table(table: &Tensor) {
    if let Some(uses) = Building::access(|building| building.uses.clone()) {
        uses.tables.lock().push(table.id());
    }
}

/// A layer hands out its `weight`. This does nothing unless a model is being built on this thread.
pub(crate) fn note_handle(weight: &Tensor) {
    if let Some(uses) = Building::access(|building| building.uses.clone()) {
        uses.add_handle(weight);
    }
}

impl Uses {
    /// A weight that belongs to one layer is handed out once, to that layer.
    pub fn add_handle(&self, weight: &Tensor) {
        if !self.handed_out.lock().insert(weight.id()) {
            self.ties.lock().certain.insert(weight.id());
        }
    }

    /// Runs `build`, and returns the ties that it has made.
    pub fn record<M>(self: &Arc<Self>, build: impl FnOnce() -> M) -> (M, Ties) {
        let model = Building::with(|building| &mut building.uses, Some(self.clone()), build);
        (model, std::mem::take(&mut self.ties.lock()))
    }
}

impl UseFlag {
    pub fn note(&self) {
        // Replicas read it at every call, and a store would take its cache line from them.
        if !self.0.load(Ordering::Relaxed) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    /// This use, whether past or to come, ties `weight`.
    pub fn would_tie(self, weight: &Tensor) {
        if let Some(uses) = Building::access(|building| building.uses.clone()) {
            uses.ties.lock().possible.push((weight.id(), self));
        }
    }
}

impl Ties {
    pub fn extend(&mut self, other: Self) {
        self.certain.extend(other.certain);
        self.possible.extend(other.possible);
    }

    pub fn contains(&self, weight: TensorId) -> bool {
        let is_tie = |(id, flag): &(_, UseFlag)| *id == weight && flag.0.load(Ordering::Relaxed);
        self.certain.contains(&weight) || self.possible.iter().any(is_tie)
    }
}
