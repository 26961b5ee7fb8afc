//! Noting which weights a model uses in more than one way.
//!
//! Most of that shows while it is built. A clone of a layer is the same use again, unless only one of the
//! two is given an adapter and the other is then applied.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Tensor, TensorId};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::context::{peek, scoped};

/// What happens once to a weight that belongs to one layer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Use {
    /// It is handed out, by a `VarBuilder` or by the layer that has it.
    Handle,
    /// A layer is made of it.
    Layer,
}

/// Whether a layer or one of its clones has been applied.
#[derive(Clone, Debug, Default)]
pub(crate) struct Applied(Arc<AtomicBool>);

/// The weights that are tied.
#[derive(Debug, Default)]
pub(crate) struct Ties {
    certain: FxHashSet<TensorId>,
    /// Adapted weights, each with the clones of its layer that have no adapter.
    possible: Vec<(TensorId, Applied)>,
}

/// The uses in one build of a model.
#[derive(Default)]
pub(crate) struct Uses {
    seen: Mutex<FxHashSet<(TensorId, Use)>>,
    ties: Mutex<Ties>,
}

thread_local! {
    /// Layers are made without a `VarBuilder` too.
    static USES: Cell<Option<Arc<Uses>>> = const { Cell::new(None) };
}

impl Use {
    /// Does nothing unless a model is being built on this thread.
    pub fn note(self, weight: &Tensor) {
        if let Some(uses) = peek(&USES, |uses| uses.clone()) {
            uses.add(self, weight);
        }
    }
}

impl Uses {
    pub fn add(&self, kind: Use, weight: &Tensor) {
        if !self.seen.lock().insert((weight.id(), kind)) {
            self.ties.lock().certain.insert(weight.id());
        }
    }

    /// Runs `build`, and returns the ties that it has made.
    pub fn record<M>(self: &Arc<Self>, build: impl FnOnce() -> M) -> (M, Ties) {
        let model = scoped(&USES, Some(self.clone()), build);
        (model, std::mem::take(&mut self.ties.lock()))
    }
}

impl Applied {
    pub fn note(&self) {
        // Replicas read it at every call, and a store would take its cache line from them.
        if !self.0.load(Ordering::Relaxed) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    /// From now on, applying one of these layers ties `weight`.
    pub fn would_tie(self, weight: &Tensor) {
        if let Some(uses) = peek(&USES, |uses| uses.clone()) {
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
        let is_tie =
            |(id, applied): &(_, Applied)| *id == weight && applied.0.load(Ordering::Relaxed);
        self.certain.contains(&weight) || self.possible.iter().any(is_tie)
    }
}
