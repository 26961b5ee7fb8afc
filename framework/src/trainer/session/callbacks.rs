//! A run's callbacks, and the order in which hooks are called.

use std::collections::BTreeSet;
use std::ops::Range;

use super::replicas::Replicas;
use crate::Result;
use crate::callbacks::{self, Callback, ModelCheckpoint, ModelSummary, is_checkpoint, of_type};
use crate::error::catch;
use crate::nn::sharding::Access;
use crate::run::{Hook, Run};
use crate::tensors::unique_names;
use crate::trainer::config::TrainerBuilder;

pub struct Callbacks {
    /// The ordinary ones, then the monitors. Checkpoints go last, to hold what the others have decided.
    all: Vec<Box<dyn Callback>>,
    may_have_changed_weights: bool,
    /// Whether a hook has been broken off by an error or a panic.
    has_failed: bool,
    /// By hook, whether it has turned out to have no implementation which deals with the weights.
    idle_hooks: [bool; Hook::COUNT],
    /// The latest hook of the module that its copies on other devices could not follow.
    unfollowed_hook: Option<Hook>,
    /// The optimizers that have asked about it.
    told_of_hook: BTreeSet<usize>,
    has_start_hooks: bool,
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
            idle_hooks: [false; Hook::COUNT],
            unfollowed_hook: None,
            told_of_hook: BTreeSet::new(),
            has_start_hooks: false,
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
        let mut has_weights = self.call_some(0..first_monitor, hook, run)?;
        let on_module =
            || with_weights(Access::Change, hook, run, |run| replicas.model().hook(hook, run));
        if self.may_use_weights(hook) && replicas.spreading_own_buffers(on_module)? {
            has_weights = true;
            self.has_start_hooks |=
                matches!(hook, Hook::setup | Hook::on_fit_start | Hook::on_train_start);
            if !replicas.follow_model()? {
                self.unfollowed_hook = Some(hook);
                self.told_of_hook.clear();
            }
        }
        has_weights |= self.call_some(first_monitor..self.all.len(), hook, run)?;
        self.may_have_changed_weights |= has_weights;
        if !has_weights {
            self.idle_hooks[hook as usize] = true;
        }
        Ok(())
    }

    /// Returns whether any of them implements the hook and may deal with the weights.
    fn call_some(&mut self, which: Range<usize>, hook: Hook, run: &mut Run) -> Result<bool> {
        let mut has_weights = false;
        for callback in &mut self.all[which] {
            if is_checkpoint(&**callback) {
                // Only the first process has it, and it only asks for saves.
                callbacks::call_hook(&mut **callback, hook, run)?;
                continue;
            }
            let access = if callback.changes_weights() { Access::Change } else { Access::Read };
            let call = |run: &mut Run| callbacks::call_hook(&mut **callback, hook, run);
            has_weights |= with_weights(access, hook, run, call)? && access == Access::Change;
        }
        Ok(has_weights)
    }

    /// Whether a hook before the first batch may be what fills the data.
    pub fn may_fill_data(&self) -> bool {
        self.has_start_hooks || self.may_use_weights(Hook::on_train_epoch_start)
    }

    /// Whether this hook may read or change the weights. Until it has run once, any may.
    pub fn may_use_weights(&self, hook: Hook) -> bool {
        !self.idle_hooks[hook as usize]
    }

    /// A hook that has not reached all GPUs, if one has run since this optimizer last asked.
    pub fn take_unfollowed_hook(&mut self, optimizer_idx: usize) -> Option<Hook> {
        self.unfollowed_hook.filter(|_| self.told_of_hook.insert(optimizer_idx))
    }

    /// Whether hooks may have changed the weights since it was last asked.
    pub fn take_weight_changes(&mut self) -> bool {
        std::mem::take(&mut self.may_have_changed_weights)
    }
}

/// Lends the weights to one `call` of a hook, which returns whether that is implemented.
fn with_weights(
    access: Access,
    hook: Hook,
    run: &mut Run,
    call: impl FnOnce(&mut Run) -> Result<bool>,
) -> Result<bool> {
    let store = run.store().clone();
    let is_implemented = store.leased(access, || call(run))??;
    // Another process may still be reading this one's shards, which the next hook or update would change under it.
    if is_implemented && store.sharder().is_some() && hook.is_of_all_processes() {
        run.instances().barrier()?;
    }
    Ok(is_implemented)
}
