use serde::{Deserialize, Serialize};

use super::{Callback, CallbackState};
use crate::json::Float;
use crate::metrics::Goal;
use crate::settings;
use crate::{Result, Run, console, ensure_config};

settings! {
    /// Stops training when a metric no longer improves. Its type is `early_stopping`.
    ///
    /// Each new value of the metric is a check. The best weights are not reloaded.
    pub struct EarlyStopping {
        /// The metric to watch; `val_loss` by default.
        monitor: String => impl Into<String> = "val_loss".into(),
        /// Which way is better, if [the metric does not say](crate::Logged::goal).
        mode: Option<Goal> => Goal = None,
        /// What an improvement must exceed.
        min_delta: f64 = 0.,
        /// The checks in a row without improvement that end the run; 3 by default.
        patience: usize = 3,
        /// Whether a metric that is never logged is an error, as by default.
        strict: bool = true,
        /// Whether to stop at a value that is not finite, as by default.
        check_finite: bool = true,
        /// Stops at a value better than this.
        stopping_threshold: Option<f64> => f64 = None,
        /// Stops at a value worse than this.
        divergence_threshold: Option<f64> => f64 = None,
        ;
        seen: Checks,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Checks {
    best: Option<Float>,
    /// The last value, and its step.
    last: Option<(Float, usize)>,
    bad_checks: usize,
    /// The value and the bad checks at which the stop was asked for.
    stopped_at: Option<(Float, usize)>,
    /// What these are values of. `None` until the metric has been logged.
    criterion: Option<(String, Goal)>,
}

impl EarlyStopping {
    /// Stops when the metric called `monitor` no longer improves.
    pub fn new(monitor: impl Into<String>) -> Self {
        Self::default().monitor(monitor)
    }

    /// What has been seen of another metric, or with another goal, does not count.
    fn learn_goal(&mut self, run: &Run) -> Result<()> {
        if let Some(goal) = run.goal(&self.monitor, self.mode)? {
            let criterion = (self.monitor.clone(), goal);
            if self.seen.criterion.as_ref().is_some_and(|earlier| *earlier != criterion) {
                self.seen = Checks::default();
            }
            self.seen.criterion = Some(criterion);
        }
        Ok(())
    }

    fn goal(&self) -> Goal {
        self.seen.criterion.as_ref().map(|(_, goal)| *goal).unwrap_or_default()
    }

    fn check(&mut self, run: &mut Run) -> Result<()> {
        if !run.is_fitting() {
            return Ok(());
        }
        self.learn_goal(run)?;
        // A resumed run would not have made the closing validation, so it must not count.
        if run.is_sanity_checking() || run.is_closing() {
            return Ok(());
        }
        let found = run
            .monitored(&self.monitor)
            .or_else(|error| if self.strict { Err(error) } else { Ok(None) })?;
        let Some((value, step)) =
            found.filter(|(_, step)| self.seen.last.is_none_or(|last| last.1 != *step))
        else {
            return Ok(());
        };
        self.seen.last = Some((Float(value), step));
        if self
            .seen
            .best
            .map_or(!value.is_nan(), |best| self.goal().improves(value, best.0, self.min_delta))
        {
            (self.seen.best, self.seen.bad_checks) = (Some(Float(value)), 0);
        } else {
            self.seen.bad_checks += 1;
        }
        if self.seen.stopped_at.is_none() {
            self.judge(run, value, self.seen.bad_checks);
        }
        Ok(())
    }

    fn judge(&mut self, run: &mut Run, value: f64, bad_checks: usize) {
        let reason = if self.check_finite && !value.is_finite() {
            "is not finite".into()
        } else if self
            .stopping_threshold
            .is_some_and(|threshold| self.goal().improves(value, threshold, 0.))
        {
            "is good enough".into()
        } else if self
            .divergence_threshold
            .is_some_and(|threshold| self.goal().improves(threshold, value, 0.))
        {
            "has diverged".into()
        } else if bad_checks >= self.patience.max(1) {
            let record = if self.goal() == Goal::Min { "low" } else { "high" };
            format!("has reached no new {record} in {bad_checks} checks")
        } else {
            return;
        };
        console::info(format_args!(
            "Stopping early: {} = {} {reason}",
            self.monitor,
            console::number(value)
        ));
        self.seen.stopped_at = Some((Float(value), bad_checks));
        run.request_stop();
    }
}

#[typetag::serde(name = "early_stopping")]
impl Callback for EarlyStopping {
    fn changes_weights(&self) -> bool {
        false
    }

    fn is_monitor(&self) -> bool {
        true
    }

    fn setup(&mut self, _: &mut Run) -> Result<()> {
        ensure_config!(
            self.min_delta >= 0.,
            "early stopping's min_delta must be at least 0, got {}",
            self.min_delta
        );
        Ok(())
    }

    /// A run that had stopped stays stopped, unless the settings now let it go on.
    fn on_train_start(&mut self, run: &mut Run) -> Result<()> {
        self.learn_goal(run)?;
        if let Some((value, bad_checks)) = self.seen.stopped_at.take() {
            self.judge(run, value.0, bad_checks);
        }
        Ok(())
    }

    fn on_validation_end(&mut self, run: &mut Run) -> Result<()> {
        self.check(run)
    }

    fn on_train_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        self.check(run)
    }

    fn on_save_checkpoint(&self, state: &mut CallbackState) -> Result<()> {
        state.set(&self.seen)
    }

    fn on_load_checkpoint(&mut self, state: &mut CallbackState) -> Result<()> {
        let seen: Checks = state.get()?;
        if seen.criterion.as_ref().is_none_or(|(monitor, _)| *monitor == self.monitor) {
            self.seen = seen;
        }
        Ok(())
    }
}
