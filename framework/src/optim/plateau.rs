use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Schedule, Timeline, check_decay_rate, check_non_negative};
use crate::Result;
use crate::json::{self, Float};
use crate::metrics::Goal;
use crate::settings;

settings! {
    /// PyTorch's `ReduceLROnPlateau`. Its type is `plateau`.
    pub struct ReduceOnPlateau {
        /// The metric to watch; `val_loss` by default.
        monitor: String => impl Into<String> = "val_loss".into(),
        /// Which way is better; lower by default.
        mode: Goal = Goal::Min,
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
        seen: Seen,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Seen {
    best: Option<Float>,
    bad_checks: usize,
    cooling: usize,
    reductions: i32,
}

impl ReduceOnPlateau {
    /// Reduces when the metric called `monitor` stops falling.
    pub fn new(monitor: impl Into<String>) -> Self {
        Self::default().monitor(monitor)
    }
}

#[typetag::serde(name = "plateau")]
impl Schedule for ReduceOnPlateau {
    fn factor(&self, _: &Timeline) -> Result<f64> {
        check_decay_rate("scheduler.factor", self.factor)?;
        check_non_negative("scheduler.threshold", self.threshold)?;
        check_non_negative("scheduler.min_factor", self.min_factor)?;
        Ok(self.factor.powi(self.seen.reductions).max(self.min_factor))
    }

    fn watches(&self) -> Option<&str> {
        Some(&self.monitor)
    }

    fn observe(&mut self, value: f64) {
        let seen = &mut self.seen;
        let improves = |Float(best)| self.mode.improves(value, best, self.threshold * best.abs());
        if seen.best.map_or(value.is_finite(), improves) {
            (seen.best, seen.bad_checks) = (Some(Float(value)), 0);
        } else {
            seen.bad_checks += 1;
        }
        if seen.cooling > 0 {
            (seen.cooling, seen.bad_checks) = (seen.cooling - 1, 0);
        }
        if seen.bad_checks > self.patience {
            (seen.reductions, seen.cooling, seen.bad_checks) =
                (seen.reductions + 1, self.cooldown, 0);
        }
    }

    fn state(&self) -> Result<Value> {
        json::to_value(&self.seen)
    }

    fn load_state(&mut self, state: &Value) -> Result<()> {
        json::from_value(state).map(|seen| self.seen = seen)
    }
}
