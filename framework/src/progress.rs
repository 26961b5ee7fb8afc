//! Where a run stands.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// It says exactly what comes next, so a checkpoint can be taken between any two updates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub epoch: usize,
    pub phase: Phase,
    /// The micro batches trained on in this epoch.
    pub batches: usize,
    /// The updates made in this epoch.
    pub epoch_steps: usize,
    pub global_step: usize,
    pub samples: usize,
    pub calls: usize,
    /// The updates left in the current call.
    pub call_steps_left: usize,
    /// The step whose rates are in use; under `strict`, the first of the call.
    pub rates_step: usize,
    /// What a callback has mixed into those rates.
    pub rates_blend: Option<Blend>,
    pub skipped_updates: usize,
    /// The current automatic loss scale, by optimizer index.
    pub loss_scales: BTreeMap<usize, f64>,
    /// Whether steps have been seen to depend on the one before, so that replicas run them one after another.
    #[serde(default)]
    pub are_steps_chained: bool,
    /// Whether a hook had asked for the run to end here, as early stopping does.
    #[serde(default)]
    pub has_stopped_early: bool,
    pub is_validation_due: bool,
    pub validated_at: Validations,
    /// The global step at which training last ended.
    pub closed_at: Option<usize>,
    /// The evaluation batches so far: the step of what they log with `on_step`.
    pub eval_batches: usize,
    /// The length of the run when it was first started, or to which its schedule has been stretched since.
    pub total_steps: Option<usize>,
    pub elapsed_seconds: f64,
}

/// How far the current epoch has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    #[default]
    NotStarted,
    Training,
    /// Its data is used up, and its hooks are still to come.
    Exhausted,
    Ended,
}

/// Moves every learning rate a `share` of the way to `target`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Blend {
    pub target: f64,
    pub share: f64,
}

/// The global steps of the latest validations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Validations {
    pub last: Option<usize>,
    /// Leaves out the closing validation, which a run that had gone on would not have made.
    pub last_scheduled: Option<usize>,
}

/// A point in a run. Two checkpoints taken at the same one hold the same training state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Milestone {
    epoch: usize,
    phase: Phase,
    global_step: usize,
    validated_at: Validations,
    closed_within_epoch_at: Option<usize>,
}

impl Progress {
    pub fn completed_epochs(&self) -> usize {
        self.epoch + usize::from(self.phase == Phase::Ended)
    }

    /// Whether the run had come to its end here, and was not stopped by an error, a signal or a kill.
    pub fn is_at_planned_end(&self) -> bool {
        [self.closed_at, self.total_steps].contains(&Some(self.global_step))
    }

    pub fn milestone(&self) -> Milestone {
        Milestone {
            epoch: self.epoch,
            phase: self.phase,
            global_step: self.global_step,
            validated_at: self.validated_at,
            // Closing reports the metrics of an unfinished epoch, and else changes nothing.
            closed_within_epoch_at: self.closed_at.filter(|_| self.phase == Phase::Training),
        }
    }

    /// Whether the validation at an earlier `step` was made only because the run then ended.
    pub fn has_validated_only_to_close(&self, step: usize) -> bool {
        self.validated_at.last == Some(step)
            && self.validated_at.last_scheduled != Some(step)
            && step < self.global_step
    }

    pub fn start_epoch(&mut self) {
        self.epoch = self.completed_epochs();
        self.phase = Phase::Training;
        self.batches = 0;
        self.epoch_steps = 0;
        self.call_steps_left = 0;
    }

    /// Starts a call of this many updates, unless one is under way. Returns whether it did.
    pub fn enter_call(&mut self, device_iterations: usize) -> bool {
        let starts_call = self.call_steps_left == 0;
        if starts_call {
            self.calls += 1;
            self.call_steps_left = device_iterations;
        }
        starts_call
    }

    pub fn count_update(&mut self, batches: usize) {
        self.batches += batches;
        self.epoch_steps += 1;
        self.global_step += 1;
        self.call_steps_left -= 1;
    }

    pub fn count_validation(&mut self, is_closing: bool) {
        self.validated_at.last = Some(self.global_step);
        if !is_closing {
            self.validated_at.last_scheduled = Some(self.global_step);
        }
        self.is_validation_due = false;
    }
}
