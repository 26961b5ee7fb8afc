use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::data::loader::Position;

/// Where a run stands. It says exactly what comes next, so a checkpoint can be taken at any hook
/// between updates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub epoch: usize,
    pub phase: Phase,
    /// Micro batches trained on in this epoch.
    pub batches: usize,
    /// Updates made in this epoch.
    pub epoch_steps: usize,
    pub global_step: usize,
    pub samples: usize,
    pub calls: usize,
    /// The updates left in the current call.
    pub call_steps_left: usize,
    /// The step whose rates are in use; under `strict`, the first of the call.
    pub rates_step: usize,
    /// A rate that a callback has mixed into those, and its share.
    pub rates_blend: Option<(f64, f64)>,
    pub skipped_updates: usize,
    /// Where automatic scaling has brought each optimizer's.
    #[serde(default)]
    pub loss_scales: BTreeMap<usize, f64>,
    pub is_validation_due: bool,
    /// The global step of the last validation, and of the last that was not a closing one.
    pub validated_at: [Option<usize>; 2],
    /// The global step at which training last ended.
    pub closed_at: Option<usize>,
    /// Evaluation batches so far: the step of what they log with `on_step`.
    pub eval_batches: usize,
    /// The length of the run when it was first started.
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

impl Progress {
    pub fn completed_epochs(&self) -> usize {
        self.epoch + usize::from(self.phase == Phase::Ended)
    }

    pub fn data_position(&self) -> Position {
        match self.phase {
            Phase::NotStarted | Phase::Training => {
                Position { epoch: self.epoch, batch: self.batches }
            }
            Phase::Exhausted | Phase::Ended => Position { epoch: self.epoch + 1, batch: 0 },
        }
    }

    pub fn count_update(&mut self, batches: usize) {
        self.batches += batches;
        self.epoch_steps += 1;
        self.global_step += 1;
        self.call_steps_left -= 1;
    }

    pub fn start_epoch(&mut self) {
        self.epoch = self.completed_epochs();
        (self.phase, self.batches, self.epoch_steps, self.call_steps_left) =
            (Phase::Training, 0, 0, 0);
    }
}
