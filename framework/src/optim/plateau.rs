//! A schedule that follows a metric instead of the time.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Schedule, Timeline, check_decay_rate, check_non_negative};
use crate::json::{self, Float};
use crate::metrics::Goal;
use crate::{Result, settings};

settings! {
    /// PyTorch's `ReduceLROnPlateau`. Its type is `plateau`.
    pub struct ReduceOnPlateau {
        /// The metric to watch; `val_loss` by default.
        monitor: String => impl Into<String> = "val_loss".into(),
        /// Which way is better, if [the metric does not say](crate::Logged::goal).
        mode: Option<Goal> => Goal = None,
        /// What each reduction multiplies by; 0.1 by default.
        factor: f64 = 0.1,
        /// The checks without improvement that are let pass; 10 by default.
        patience: usize = 10,
        /// The relative change that counts as an improvement; 1e-4 by default.
        threshold: f64 = 1e-4,
        /// The checks that are not counted after a reduction.
        cooldown: usize = 0,
        /// The lowest that all reductions together may reach.
        min_factor: f64 = 0.,
        ;
        history: History,
    }
}

/// What the checks so far have shown. Checkpoints hold it under these field names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct History {
    /// The best value of the metric.
    best: Option<Float>,
    /// The checks without improvement that count against the patience.
    bad_checks: usize,
    /// The checks that are left of the cooldown.
    cooling: usize,
    /// How often the rate has been reduced.
    reductions: i32,
    /// What `best` is a value of. `None` until the metric has been logged.
    criterion: Option<(String, Goal)>,
}

impl ReduceOnPlateau {
    /// Reduces when the metric called `monitor` stops improving.
    pub fn new(monitor: impl Into<String>) -> Self {
        Self::default().monitor(monitor)
    }

    fn is_improvement(&self, value: f64) -> bool {
        let learnt = self.history.criterion.as_ref().map(|(_, goal)| *goal);
        let goal = self.mode.or(learnt).unwrap_or_default();
        match self.history.best {
            Some(Float(best)) => goal.improves(value, best, self.threshold * best.abs()),
            None => value.is_finite(),
        }
    }
}

#[typetag::serde(name = "plateau")]
impl Schedule for ReduceOnPlateau {
    fn factor(&self, _: &Timeline) -> Result<f64> {
        check_decay_rate("scheduler.factor", self.factor)?;
        check_non_negative("scheduler.threshold", self.threshold)?;
        check_non_negative("scheduler.min_factor", self.min_factor)?;
        Ok(self.factor.powi(self.history.reductions).max(self.min_factor))
    }

    fn watches(&self) -> Option<&str> {
        Some(&self.monitor)
    }

    fn aim(&mut self, goal: Option<Goal>) -> Result<()> {
        let criterion = (self.monitor.clone(), Goal::of_monitor(&self.monitor, goal, self.mode)?);
        if self.history.criterion.as_ref().is_some_and(|earlier| *earlier != criterion) {
            self.forget_scores();
        }
        self.history.criterion = Some(criterion);
        Ok(())
    }

    fn observe(&mut self, value: f64) {
        let is_improvement = self.is_improvement(value);
        let history = &mut self.history;
        if is_improvement {
            history.best = Some(Float(value));
            history.bad_checks = 0;
        } else {
            history.bad_checks += 1;
        }
        if history.cooling > 0 {
            history.cooling -= 1;
            history.bad_checks = 0;
        }
        if history.bad_checks > self.patience {
            history.reductions += 1;
            history.cooling = self.cooldown;
            history.bad_checks = 0;
        }
    }

    fn forget_scores(&mut self) {
        self.history = History { reductions: self.history.reductions, ..History::default() };
    }

    fn state(&self) -> Result<Value> {
        json::to_value(&self.history)
    }

    fn load_state(&mut self, state: &Value) -> Result<()> {
        self.history = json::from_value(state)?;
        let is_own = |(monitor, goal): &(String, Goal)| {
            *monitor == self.monitor && self.mode.is_none_or(|mode| mode == *goal)
        };
        if !self.history.criterion.as_ref().is_none_or(is_own) {
            self.forget_scores();
        }
        Ok(())
    }
}
