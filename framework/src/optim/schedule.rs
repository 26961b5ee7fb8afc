//! Schedules that are functions of time.

use std::f64::consts::PI;
use std::fmt::Debug;

use dyn_clone::DynClone;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::check_non_negative;
use crate::settings;
use crate::{Error, Result, check_count, ensure_config};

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

    /// Takes a new value of the watched metric, at the end of an epoch.
    fn observe(&mut self, _value: f64) {}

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
    fn total(&self, given: Option<usize>) -> Result<f64> {
        given.map_or(Ok(()), |total| check_count("scheduler.total_steps", total, usize::MAX))?;
        given.or(self.total_steps).map(|total| total as f64).ok_or_else(|| {
            Error::Config(
                "the run's length is unknown; set scheduler.total_steps or trainer.max_steps"
                    .into(),
            )
        })
    }

    fn warmup(&self, steps: usize, epochs: f64) -> Result<f64> {
        check_non_negative("scheduler.warmup_epochs", epochs)?;
        if epochs == 0. {
            return Ok(steps as f64);
        }
        ensure_config!(
            steps == 0,
            "give scheduler.warmup_steps or scheduler.warmup_epochs, not both"
        );
        self.steps_per_epoch.map(|per_epoch| (epochs * per_epoch as f64).round()).ok_or_else(|| {
            Error::Config(
                "the length of a stream's epoch is unknown; use scheduler.warmup_steps".into(),
            )
        })
    }
}

/// Defines a schedule that rises from 0 over a warm-up, and then follows `$after(self, now, warmup)`.
macro_rules! with_warmup {
    ($(#[$doc:meta])* $name:ident, $tag:literal, { $($own:tt)* }, $after:expr) => {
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
                let warmup = now.warmup(self.warmup_steps, self.warmup_epochs)?;
                let after: Result<f64> = ($after)(self, now, warmup);
                after.map(|after| if (now.step as f64) < warmup { now.step as f64 / warmup } else { after })
            }
        }
    };
}

/// Defines a schedule that goes from 1 to its final factor along `$remaining`.
macro_rules! decaying {
    ($(#[$doc:meta])* $name:ident, $tag:literal, $remaining:expr) => {
        with_warmup!(
            $(#[$doc])*
            $name,
            $tag,
            {
                /// When the final factor is reached, warm-up included; by default at the run's end.
                total_steps: Option<usize> => usize = None,
                /// Where the factor ends; 0 by default. Above 1, the schedule rises.
                final_factor: f64 = 0.,
            },
            |schedule: &$name, now: &Timeline, warmup: f64| {
                check_non_negative("scheduler.final_factor", schedule.final_factor)?;
                let done = (now.step as f64 - warmup) / (now.total(schedule.total_steps)? - warmup).max(1.);
                Ok(between(schedule.final_factor, 1., ($remaining)(done.min(1.))))
            }
        );
    };
}

fn between(from: f64, to: f64, share: f64) -> f64 {
    from + (to - from) * share
}

fn half_cosine(done: f64) -> f64 {
    0.5 * (1. + (PI * done).cos())
}

with_warmup!(
    /// A factor of 1 after any warm-up. Its type is `constant`.
    Constant,
    "constant",
    {},
    |_, _, _| Ok(1.)
);
decaying!(
    /// A straight line after any warm-up. Its type is `linear`.
    Linear,
    "linear",
    |done: f64| 1. - done
);
decaying!(
    /// Half a cosine after any warm-up. Its type is `cosine`.
    Cosine,
    "cosine",
    half_cosine
);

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
    fn decayed(self, gamma: f64, every: usize, now: &Timeline) -> Result<f64> {
        check_non_negative("scheduler.gamma", gamma)?;
        check_count("scheduler.step_size", every, usize::MAX)?;
        Ok(gamma.powf((if self == Self::Epoch { now.epoch } else { now.step } / every) as f64))
    }
}

with_warmup!(
    /// PyTorch's `StepLR`. Its type is `step`.
    StepDecay,
    "step",
    {
        /// The intervals between two decays; 30 by default.
        step_size: usize = 30,
        /// What each decay multiplies by; 0.1 by default.
        gamma: f64 = 0.1,
        /// Epochs by default.
        interval: Interval = Interval::Epoch,
    },
    |schedule: &StepDecay, now, _| schedule.interval.decayed(schedule.gamma, schedule.step_size, now)
);
with_warmup!(
    /// PyTorch's `ExponentialLR`. Its type is `exponential`.
    Exponential,
    "exponential",
    {
        /// What each interval multiplies by; 0.9 by default.
        gamma: f64 = 0.9,
        /// Epochs by default.
        interval: Interval = Interval::Epoch,
    },
    |schedule: &Exponential, now, _| schedule.interval.decayed(schedule.gamma, 1, now)
);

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

impl OneCycle {
    /// PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Goes through the three values along half cosines.
    fn cycle(&self, now: &Timeline, [first, peak, last]: [f64; 3]) -> Result<f64> {
        ensure_config!(
            (0.0..=1.0).contains(&self.pct_start),
            "scheduler.pct_start must be within 0..=1, got {}",
            self.pct_start
        );
        let total = now.total(self.total_steps)?;
        let (step, top) = ((now.step as f64).min(total - 1.), self.pct_start * total - 1.);
        Ok(if step <= top && top > 0. {
            between(peak, first, half_cosine(step / top))
        } else {
            between(
                last,
                peak,
                half_cosine((step - top) / (total - 1. - top).max(f64::MIN_POSITIVE)),
            )
        })
    }
}

#[typetag::serde(name = "one_cycle")]
impl Schedule for OneCycle {
    fn factor(&self, now: &Timeline) -> Result<f64> {
        ensure_config!(
            self.div_factor > 0. && self.final_div_factor > 0.,
            "the scheduler's div factors must be positive"
        );
        self.cycle(now, [1. / self.div_factor, 1., 1. / self.div_factor / self.final_div_factor])
    }

    fn momentum(&self, now: &Timeline) -> Result<Option<f64>> {
        let (at_peak, at_ends) = self.momentum_range;
        ensure_config!(
            0. < at_peak && at_peak <= at_ends && at_ends < 1.,
            "scheduler.momentum_range must rise within (0, 1)"
        );
        self.cycle_momentum.then(|| self.cycle(now, [at_ends, at_peak, at_ends])).transpose()
    }
}
