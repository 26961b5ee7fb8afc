//! Noting which weights a model uses in more than one way, while it is built.
//!
//! A clone of a layer is the same use of its weight again, and goes unnoted.

use std::cell::Cell;
use std::sync::Arc;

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

/// The uses in one build of a model.
#[derive(Default)]
pub(crate) struct Uses {
    seen: Mutex<FxHashSet<(TensorId, Use)>>,
    tied: Mutex<Vec<TensorId>>,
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
            self.tied.lock().push(weight.id());
        }
    }

    /// Runs `build`, and returns the weights that are tied by its end.
    pub fn record<M>(self: &Arc<Self>, build: impl FnOnce() -> M) -> (M, Vec<TensorId>) {
        let model = scoped(&USES, Some(self.clone()), build);
        (model, std::mem::take(&mut self.tied.lock()))
    }
}
