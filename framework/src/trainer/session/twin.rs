//! Finding out whether a hook has changed fields that a module's steps read.
//!
//! Fields can be neither read nor copied. But a second module on the same parameters and buffers, which no hook has
//! run on, differs from the model in nothing else. So throwaway steps on it show whether they matter.

use std::sync::Arc;

use crate::error::catch;
use crate::module::{AnyModule, LightningModule};
use crate::nn::ParamStore;
use crate::nn::internal::Replicated;
use crate::nn::sharding::Access;
use crate::run::Hook;
use crate::strategy::Task;
use crate::tensors::{SavedBuffers, kept_weights};
use crate::{Result, console, ensure_config};

pub struct Twin {
    pub module: Arc<dyn AnyModule>,
}

impl Twin {
    pub fn new<M: LightningModule>(hparams: &M::Config, store: &ParamStore) -> Result<Self> {
        // A constructor may set the tensors that it gets.
        let weights = SavedBuffers::of(kept_weights(store))?;
        let build = || Replicated(store).build_twin(|vb| catch(|| M::new(hparams, vb)));
        let module = store.leased(Access::Read, build)?;
        weights.restore()?;
        Ok(Self { module: Arc::new(module?) })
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
