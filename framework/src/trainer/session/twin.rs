//! Finding out what a module's fields do to its steps.
//!
//! Fields can be neither read nor copied. But a second module on the same parameters and buffers, which no hook has
//! run on, differs from the model in nothing else. So throwaway steps on it show whether they matter.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::error::catch;
use crate::module::{AnyModule, LightningModule};
use crate::nn::ParamStore;
use crate::run::Hook;
use crate::strategy::Task;
use crate::tensors::SavedBuffers;
use crate::{Result, console, ensure_config};

pub struct Twin {
    pub module: Arc<dyn AnyModule>,
    /// The optimizers whose step has been tried for whether it changes fields.
    tried: Mutex<BTreeSet<usize>>,
    steps_change_fields: AtomicBool,
}

impl Twin {
    pub fn new<M: LightningModule>(hparams: &M::Config, store: &ParamStore) -> Result<Self> {
        // A constructor may set the tensors that it gets.
        let weights = SavedBuffers::of(store.named_tensors())?;
        let module = store.build_twin(|vb| catch(|| M::new(hparams, vb)));
        weights.restore()?;
        Ok(Self {
            module: Arc::new(module?),
            tried: Mutex::default(),
            steps_change_fields: false.into(),
        })
    }

    /// Whether a step leaves something in the fields that changes the next. Each optimizer's first task decides.
    pub fn steps_change_fields(&self, task: &Task) -> bool {
        let fingerprint = || task.fingerprint(self.module.clone());
        // A step that fails here needs what a hook provides, or is about to fail on the model too.
        if self.tried.lock().insert(task.place.optimizer_idx)
            && let Ok(first) = fingerprint()
            && fingerprint().is_ok_and(|second| second != first)
        {
            self.steps_change_fields.store(true, Ordering::Relaxed);
        }
        self.steps_change_fields.load(Ordering::Relaxed)
    }

    /// The twin stands for the modules on other GPUs, which `hook` has not reached either. This refuses a
    /// task on the first GPU that they would compute differently.
    pub fn require_same_step(
        &self,
        task: &Task,
        model: Arc<dyn AnyModule>,
        hook: Hook,
    ) -> Result<()> {
        let expected = task.fingerprint(model)?;
        ensure_config!(
            task.fingerprint(self.module.clone()).is_ok_and(|found| found == expected),
            "each GPU of this process has a copy of the module, and hooks run only on the first. After {hook:?}, a step \
             gives another result there than on a copy. Copy the fields that hooks change in LightningModule::follow, or \
             start one process for each GPU"
        );
        if hook.is_of_every_update() {
            console::warn_once(
                "on several GPUs, every update runs two more steps to see whether the module's hooks have changed its \
                 fields. To save that time, implement LightningModule::follow, which may be empty if they change none"
                    .into(),
            );
        }
        Ok(())
    }
}
