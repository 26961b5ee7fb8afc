//! A run's callbacks, and the order in which hooks are called.

use super::replicas::Replicas;
use crate::callbacks::{self, Callback, ModelCheckpoint, ModelSummary, is_checkpoint, of_type};
use crate::error::catch;
use crate::run::{Hook, Run};
use crate::tensors::unique_names;
use crate::trainer::config::TrainerBuilder;
use crate::{Result, console};

pub struct Callbacks {
    /// The ordinary ones, then the monitors. Checkpoints go last, to hold what the others have decided.
    all: Vec<Box<dyn Callback>>,
    may_have_changed_weights: bool,
    /// Whether a hook has been broken off by an error or a panic.
    has_failed: bool,
    has_warned_of_lone_hook: bool,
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
        Ok(Self {
            all,
            may_have_changed_weights: true,
            has_failed: false,
            has_warned_of_lone_hook: false,
        })
    }

    pub fn all(&self) -> &[Box<dyn Callback>] {
        &self.all
    }

    /// Each with the name under which checkpoints hold its state.
    pub fn named_mut(&mut self) -> Vec<(String, &mut Box<dyn Callback>)> {
        let names = unique_names(self.all.iter().map(|callback| callback.typetag_name()));
        names.into_iter().zip(&mut self.all).collect()
    }

    pub fn saves(&self) -> bool {
        self.all.last().is_some_and(|callback| is_checkpoint(&**callback))
    }

    pub fn save_before_exit(&mut self, run: &mut Run) -> Result<()> {
        callbacks::save_before_exit(&mut self.all, run)
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Calls a hook on the ordinary callbacks, the module and the monitors, in that order.
    pub fn call(&mut self, hook: Hook, replicas: &Replicas, run: &mut Run) -> Result<()> {
        run.start_hook(hook, replicas.seed());
        let result = catch(|| self.call_all(hook, replicas, run));
        self.has_failed |= result.is_err();
        result
    }

    fn call_all(&mut self, hook: Hook, replicas: &Replicas, run: &mut Run) -> Result<()> {
        let first_monitor = self.all.partition_point(|callback| !callback.is_monitor());
        for index in 0..first_monitor {
            self.call_one(index, hook, run)?;
        }
        if replicas.model().hook(hook, run)? {
            self.may_have_changed_weights = true;
            if run.is_fitting() {
                let have_followed = replicas.follow_model()?;
                self.warn_once_of_lone_hook(hook, have_followed);
            }
        }
        for index in first_monitor..self.all.len() {
            self.call_one(index, hook, run)?;
        }
        Ok(())
    }

    /// Nothing shows whether a hook has changed the module, so those that usually do get a warning.
    fn warn_once_of_lone_hook(&mut self, hook: Hook, have_followed: bool) {
        let sets_up_steps = matches!(
            hook,
            Hook::on_train_start
                | Hook::on_train_epoch_start
                | Hook::on_train_batch_start
                | Hook::on_train_batch_end
                | Hook::on_train_epoch_end
        );
        if sets_up_steps
            && !have_followed
            && !std::mem::replace(&mut self.has_warned_of_lone_hook, true)
        {
            console::warn_on_first_rank(format_args!(
                "the module's {hook:?} runs on its first replica only. If it changes a field that steps read, copy \
                 that in LightningModule::follow; if not, an empty `follow` silences this"
            ));
        }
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
