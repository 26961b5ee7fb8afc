//! Callbacks that log how training goes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use indexmap::IndexMap;

use super::Callback;
use crate::nn::internal::update::sum_of_squares;
use crate::values::Time;
use crate::{Result, Run, settings};

/// Logs each optimizer's rate as `lr-adam`, and a group's own as `lr-adam/pg1`. Its type is
/// `lr_monitor`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LearningRateMonitor {}

impl LearningRateMonitor {
    /// Logs as often as the Trainer does.
    pub fn new() -> Self {
        Self {}
    }
}

#[typetag::serde(name = "lr_monitor")]
impl Callback for LearningRateMonitor {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        run.learning_rates()
            .into_iter()
            .try_for_each(|(name, lr)| run.log(&format!("lr-{name}"), lr))
    }
}

settings! {
    /// Logs the Euclidean norm of the gradient, before clipping, as `grad_norm`. Its type is
    /// `gradient_norms`.
    pub struct GradientNorms {
        /// Whether to log each parameter's as well, as `grad_norm/NAME`.
        per_parameter: bool = false,
    }
}

impl GradientNorms {
    /// Logs the norm over all parameters.
    pub fn new() -> Self {
        Self::default()
    }
}

#[typetag::serde(name = "gradient_norms")]
impl Callback for GradientNorms {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_before_optimizer_step(&mut self, run: &mut Run) -> Result<()> {
        if !run.is_logging_step() {
            return Ok(());
        }
        let total = match run.optimizer_idx() {
            0 => "grad_norm".to_owned(),
            later => format!("grad_norm-{later}"),
        };
        let sharers =
            if run.has_gradient_shares() { run.instances().clone() } else { Default::default() };
        let known = run.known_gradient_norm().filter(|_| !self.per_parameter);
        if let ([false], Some(norm)) = (sharers.any([known.is_none()])?, known) {
            return run.log(&total, norm);
        }
        let own =
            run.gradient_shares().map(|one| (one.name.to_owned(), sum_of_squares(one.values)));
        let mut squares = IndexMap::<String, f64>::new();
        for (name, square) in sharers.gather_packed(Vec::from_iter(own))?.into_iter().flatten() {
            *squares.entry(name).or_default() += square;
        }
        run.log(&total, squares.values().sum::<f64>().sqrt())?;
        let mut each = squares.iter().filter(|_| self.per_parameter);
        each.try_for_each(|(name, square)| run.log(&format!("grad_norm/{name}"), square.sqrt()))
    }
}

settings! {
    /// Logs the run's time, resumes included, as `elapsed_s` after each epoch. Its type is `timer`.
    pub struct Timer {
        /// Also stops at the end of the first epoch that finishes after this long. To stop at once,
        /// use the Trainer's `max_time`.
        duration: Option<Time> => Duration = None,
    }
}

impl Timer {
    /// Only logs.
    pub fn new() -> Self {
        Self::default()
    }

    fn stop_if_late(&self, run: &mut Run) {
        if self.duration.is_some_and(|duration| run.elapsed() >= duration.0)
            && run.is_at_epoch_end()
        {
            run.stop();
        }
    }
}

#[typetag::serde(name = "timer")]
impl Callback for Timer {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_train_start(&mut self, run: &mut Run) -> Result<()> {
        self.stop_if_late(run);
        Ok(())
    }

    fn on_train_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        self.stop_if_late(run);
        run.log("elapsed_s", run.elapsed().as_secs_f64())
    }
}
