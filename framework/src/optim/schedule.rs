//! Schedules that are functions of time.

use std::f64::consts::PI;
use std::fmt::Debug;

use dyn_clone::DynClone;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::check_non_negative;
use crate::metrics::Goal;
use crate::{Error, Result, check_count, ensure_config, settings};

/// A factor on the learning rate or on the weight decay that changes during a run.
#[typetag::serde(tag = "type")]
pub trait Schedule: Debug + DynClone + Send + Sync {
    /// The factor for the coming update. The Trainer also asks before it starts, so this is where
    /// to refuse senseless settings.
    fn factor(&self, now: &Timeline) -> Result<f64>;

    /// The optimizer's momentum for the coming update, if this schedule sets it.
    fn momentum(&self, _now: &Timeline) -> Result<Option<f64>> {
        Ok(None)
    }

    /// The metric that [`Self::observe`] wants, if any.
    fn watches(&self) -> Option<&str> {
        None
    }

    /// Hears the watched metric's own `goal`, if it has one, once that metric has been logged.
    fn aim(&mut self, _goal: Option<Goal>) -> Result<()> {
        Ok(())
    }

    /// Takes a new value of the watched metric, at the end of an epoch.
    fn observe(&mut self, _value: f64) {}

    /// Forgets the values that it has observed, since new ones do not compare with them. The rate stays.
    fn forget_scores(&mut self) {}

    /// What has been observed so far, for a checkpoint.
    fn state(&self) -> Result<Value> {
        Ok(Value::Null)
    }

    /// Restores [`Self::state`].
    fn load_state(&mut self, _state: &Value) -> Result<()> {
        Ok(())
    }
}

dyn_clone::clone_trait_object!(Schedule);

/// Where a run stands, counted in updates.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Timeline {
    /// The updates so far.
    pub step: usize,
    /// The current epoch, from 0.
    pub epoch: usize,
    /// Unknown for a stream.
    pub steps_per_epoch: Option<usize>,
    /// The length of the run when it was first started, if that is known.
    pub total_steps: Option<usize>,
}

impl Timeline {
    /// A schedule's length in updates: its own `total_steps`, or else the run's.
    fn schedule_length(&self, total_steps: Option<usize>) -> Result<f64> {
        if let Some(total_steps) = total_steps {
            check_count("scheduler.total_steps", total_steps, usize::MAX)?;
        }
        match total_steps.or(self.total_steps) {
            Some(total_steps) => Ok(total_steps as f64),
            None => Err(Error::Config(
                "the run's length is unknown; set scheduler.total_steps or trainer.max_steps"
                    .into(),
            )),
        }
    }

    /// The length in updates of a warm-up that is given in `steps` or in `epochs`.
    fn warmup_length(&self, steps: usize, epochs: f64) -> Result<f64> {
        check_non_negative("scheduler.warmup_epochs", epochs)?;
        if epochs == 0. {
            return Ok(steps as f64);
        }
        ensure_config!(
            steps == 0,
            "give scheduler.warmup_steps or scheduler.warmup_epochs, not both"
        );
        match self.steps_per_epoch {
            Some(steps_per_epoch) => Ok((epochs * steps_per_epoch as f64).round()),
            None => Err(Error::Config(
                "the length of a stream's epoch is unknown; use scheduler.warmup_steps".into(),
            )),
        }
    }

    /// How far the run has come from the end of the warm-up, at 0, to the end of the schedule, at 1.
    fn progress_after(&self, warmup: f64, total_steps: Option<usize>) -> Result<f64> {
        let length = (self.schedule_length(total_steps)? - warmup).max(1.);
        Ok(((self.step as f64 - warmup) / length).min(1.))
    }
}

/// The value that is `share` of the way from `from` to `to`.
fn interpolate(from: f64, to: f64, share: f64) -> f64 {
    from + (to - from) * share
}

/// Falls from 1 to 0 as `progress` goes from 0 to 1.
fn half_cosine(progress: f64) -> f64 {
    0.5 * (1. + (PI * progress).cos())
}

/// Defines a schedule whose factor rises from 0 over a warm-up. From then on the factor is what the
/// schedule's method `after_warmup` returns, given the time and the warm-up's length in updates.
macro_rules! warmup_schedule {
    (
        $(#[$doc:meta])*
        name: $name:ident,
        tag: $tag:literal,
        settings: { $($own:tt)* },
    ) => {
        settings! {
            $(#[$doc])*
            pub struct $name {
                /// The updates over which the factor first rises from 0.
                warmup_steps: usize = 0,
                /// The same in epochs.
                warmup_epochs: f64 = 0.,
                $($own)*
            }
        }

        impl $name {
            /// The schedule without a warm-up.
            pub fn new() -> Self {
                Self::default()
            }
        }

        #[typetag::serde(name = $tag)]
        impl Schedule for $name {
            fn factor(&self, now: &Timeline) -> Result<f64> {
                let warmup = now.warmup_length(self.warmup_steps, self.warmup_epochs)?;
                // Asked during the warm-up too, so that bad settings are refused before training.
                let after_warmup = self.after_warmup(now, warmup)?;
                let step = now.step as f64;
                Ok(if step < warmup { step / warmup } else { after_warmup })
            }
        }
    };
}

warmup_schedule! {
    /// A factor of 1 after any warm-up. Its type is `constant`.
    name: Constant,
    tag: "constant",
    settings: {},
}

impl Constant {
    fn after_warmup(&self, _now: &Timeline, _warmup: f64) -> Result<f64> {
        Ok(1.)
    }
}

warmup_schedule! {
    /// A straight line after any warm-up. Its type is `linear`.
    name: Linear,
    tag: "linear",
    settings: {
        /// When the final factor is reached, warm-up included; by default at the run's end.
        total_steps: Option<usize> => usize = None,
        /// Where the factor ends; 0 by default. Above 1, the schedule rises.
        final_factor: f64 = 0.,
    },
}

impl Linear {
    fn after_warmup(&self, now: &Timeline, warmup: f64) -> Result<f64> {
        check_non_negative("scheduler.final_factor", self.final_factor)?;
        let progress = now.progress_after(warmup, self.total_steps)?;
        Ok(interpolate(self.final_factor, 1., 1. - progress))
    }
}

warmup_schedule! {
    /// Half a cosine after any warm-up. Its type is `cosine`.
    name: Cosine,
    tag: "cosine",
    settings: {
        /// When the final factor is reached, warm-up included; by default at the run's end.
        total_steps: Option<usize> => usize = None,
        /// Where the factor ends; 0 by default. Above 1, the schedule rises.
        final_factor: f64 = 0.,
    },
}

impl Cosine {
    fn after_warmup(&self, now: &Timeline, warmup: f64) -> Result<f64> {
        check_non_negative("scheduler.final_factor", self.final_factor)?;
        let progress = now.progress_after(warmup, self.total_steps)?;
        Ok(interpolate(self.final_factor, 1., half_cosine(progress)))
    }
}

/// What a schedule counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interval {
    /// Epochs.
    #[default]
    Epoch,
    /// Updates.
    Step,
}

impl Interval {
    /// How many of these intervals have passed.
    fn elapsed(self, now: &Timeline) -> usize {
        match self {
            Self::Epoch => now.epoch,
            Self::Step => now.step,
        }
    }
}

warmup_schedule! {
    /// PyTorch's `StepLR`. Its type is `step`.
    name: StepDecay,
    tag: "step",
    settings: {
        /// The intervals between two decays; 30 by default.
        step_size: usize = 30,
        /// What each decay multiplies by; 0.1 by default.
        gamma: f64 = 0.1,
        /// Epochs by default.
        interval: Interval = Interval::Epoch,
    },
}

impl StepDecay {
    fn after_warmup(&self, now: &Timeline, _warmup: f64) -> Result<f64> {
        check_non_negative("scheduler.gamma", self.gamma)?;
        check_count("scheduler.step_size", self.step_size, usize::MAX)?;
        let decays = self.interval.elapsed(now) / self.step_size;
        Ok(self.gamma.powf(decays as f64))
    }
}

warmup_schedule! {
    /// PyTorch's `ExponentialLR`. Its type is `exponential`.
    name: Exponential,
    tag: "exponential",
    settings: {
        /// What each interval multiplies by; 0.9 by default.
        gamma: f64 = 0.9,
        /// Epochs by default.
        interval: Interval = Interval::Epoch,
    },
}

impl Exponential {
    fn after_warmup(&self, now: &Timeline, _warmup: f64) -> Result<f64> {
        check_non_negative("scheduler.gamma", self.gamma)?;
        Ok(self.gamma.powf(self.interval.elapsed(now) as f64))
    }
}

settings! {
    /// PyTorch's `OneCycleLR`, with the optimizer's rate as the peak. Its type is `one_cycle`.
    pub struct OneCycle {
        /// The length of the cycle; by default the run's.
        total_steps: Option<usize> => usize = None,
        /// The share of the cycle that rises; 0.3 by default.
        pct_start: f64 = 0.3,
        /// The peak over the first rate; 25 by default.
        div_factor: f64 = 25.,
        /// The first rate over the last; 10,000 by default.
        final_div_factor: f64 = 1e4,
        /// Whether the optimizer's momentum falls as the rate rises, as by default.
        cycle_momentum: bool = true,
        /// The momentum at the peak and at the ends; (0.85, 0.95) by default.
        momentum_range: (f64, f64) = (0.85, 0.95),
    }
}

/// The values that a [`OneCycle`] takes the rate's factor, or the momentum, through.
struct Cycle {
    at_start: f64,
    /// When the rate is highest.
    at_peak: f64,
    at_end: f64,
}

impl OneCycle {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Follows half a cosine from the start to the peak, and another from there to the end.
    fn anneal(&self, now: &Timeline, cycle: Cycle) -> Result<f64> {
        ensure_config!(
            (0.0..=1.0).contains(&self.pct_start),
            "scheduler.pct_start must be within 0..=1, got {}",
            self.pct_start
        );
        let length = now.schedule_length(self.total_steps)?;
        let peak_step = self.pct_start * length - 1.;
        let last_step = length - 1.;
        let step = (now.step as f64).min(last_step);
        if step <= peak_step && peak_step > 0. {
            let progress = step / peak_step;
            Ok(interpolate(cycle.at_peak, cycle.at_start, half_cosine(progress)))
        } else {
            // The peak may be the last step.
            let progress = (step - peak_step) / (last_step - peak_step).max(f64::MIN_POSITIVE);
            Ok(interpolate(cycle.at_end, cycle.at_peak, half_cosine(progress)))
        }
    }
}

#[typetag::serde(name = "one_cycle")]
impl Schedule for OneCycle {
    fn factor(&self, now: &Timeline) -> Result<f64> {
        ensure_config!(
            self.div_factor > 0. && self.final_div_factor > 0.,
            "the scheduler's div factors must be positive"
        );
        let at_start = 1. / self.div_factor;
        let at_end = at_start / self.final_div_factor;
        self.anneal(now, Cycle { at_start, at_peak: 1., at_end })
    }

    fn momentum(&self, now: &Timeline) -> Result<Option<f64>> {
        let (at_peak, at_ends) = self.momentum_range;
        ensure_config!(
            0. < at_peak && at_peak <= at_ends && at_ends < 1.,
            "scheduler.momentum_range must rise within (0, 1)"
        );
        if !self.cycle_momentum {
            return Ok(None);
        }
        let momentum = self.anneal(now, Cycle { at_start: at_ends, at_peak, at_end: at_ends })?;
        Ok(Some(momentum))
    }
}
