//! The data that steps have made for themselves, for as long as updates train on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::tensors::{Tensors, put_group};

/// By the position of each micro batch in its update. Clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rollouts(Arc<Mutex<BTreeMap<usize, Tensors>>>);

/// Where one micro batch keeps its rollout.
#[derive(Clone, Debug, Default)]
pub(crate) struct RolloutSlot {
    rollouts: Rollouts,
    position: usize,
}

impl Rollouts {
    pub fn slot(&self, position: usize) -> RolloutSlot {
        RolloutSlot { rollouts: self.clone(), position }
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    /// All tensors, each under `POSITION/NAME`.
    pub fn save(&self) -> Tensors {
        let mut saved = Tensors::new();
        for (position, rollout) in &*self.0.lock() {
            put_group(&mut saved, &position.to_string(), rollout.clone());
        }
        saved
    }

    /// Takes back what all processes have saved, since a micro batch may now go to another.
    pub fn load(&self, saved: Tensors) {
        let mut rollouts = self.0.lock();
        rollouts.clear();
        for (name, tensor) in saved {
            if let Some((position, name)) = name.split_once('/')
                && let Ok(position) = position.parse()
            {
                rollouts.entry(position).or_default().insert(name.into(), tensor);
            }
        }
    }
}

impl RolloutSlot {
    pub fn get(&self) -> Option<Tensors> {
        self.rollouts.0.lock().get(&self.position).cloned()
    }

    pub fn set(&self, rollout: Tensors) {
        self.rollouts.0.lock().insert(self.position, rollout);
    }
}
