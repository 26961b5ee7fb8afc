//! A run's callbacks, and the order in which hooks are called.

use crate::Result;
use crate::callbacks::{self, Callback, ModelCheckpoint, ModelSummary, is_checkpoint, of_type};
use crate::module::AnyModule;
use crate::run::{Hook, Run};
use crate::tensors::unique_names;
use crate::trainer::config::TrainerBuilder;

pub struct Callbacks {
    /// The ordinary ones, then the monitors. Checkpoints go last, to hold what the others have decided.
    all: Vec<Box<dyn Callback>>,
    may_have_changed_weights: bool,
}

impl Callbacks {
    /// The configured ones and the default ones, with those that save only if `saves`.
    pub fn new(config: &TrainerBuilder, saves: bool) -> Result<Self> {
        let settings = &config.trainer;
        let mut all = settings.callbacks.clone();
        if settings.enable_model_summary && of_type::<ModelSummary>(&all).next().is_none() {
            all.push(Box::new(ModelSummary::new()));
        }
        let has_checkpoint = of_type::<ModelCheckpoint>(&all).next().is_some();
        if settings.enable_checkpointing && (!has_checkpoint || config.has_custom_checkpoint()?) {
            all.push(Box::new(config.checkpoint.clone()));
        }
        if settings.is_trial() {
            all.retain(|callback| !callback.is_monitor());
        }
        if !saves {
            all.retain(|callback| !is_checkpoint(&**callback));
        }
        all.sort_by_key(|callback| (callback.is_monitor(), is_checkpoint(&**callback)));
        // Loading and rounding come before the first update, and reach only the first copy.
        Ok(Self { all, may_have_changed_weights: true })
    }

    pub fn all(&self) -> &[Box<dyn Callback>] {
        &self.all
    }

    /// Each with the name under which checkpoints hold its state.
    pub fn named_mut(&mut self) -> Vec<(String, &mut Box<dyn Callback>)> {
        let names = unique_names(self.all.iter().map(|callback| callback.typetag_name()));
        names.into_iter().zip(&mut self.all).collect()
    }

    /// Calls a hook on the ordinary callbacks, the module and the monitors, in that order.
    pub fn call(&mut self, hook: Hook, module: &dyn AnyModule, run: &mut Run) -> Result<()> {
        let first_monitor = self.all.partition_point(|callback| !callback.is_monitor());
        for index in 0..first_monitor {
            self.call_one(index, hook, run)?;
        }
        self.may_have_changed_weights |= module.hook(hook, run)?;
        for index in first_monitor..self.all.len() {
            self.call_one(index, hook, run)?;
        }
        Ok(())
    }

    fn call_one(&mut self, index: usize, hook: Hook, run: &mut Run) -> Result<()> {
        let callback = &mut *self.all[index];
        let is_implemented = callbacks::call_hook(callback, hook, run)?;
        self.may_have_changed_weights |= is_implemented && callback.changes_weights();
        Ok(())
    }

    /// Whether hooks may have changed the weights since it was last asked.
    pub fn take_weight_changes(&mut self) -> bool {
        std::mem::take(&mut self.may_have_changed_weights)
    }
}
