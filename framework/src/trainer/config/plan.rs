//! When a run validates and when it ends.

use std::time::{Duration, Instant};

use super::builder::Settings;
use super::loaders::share_of;
use crate::data::loader::Loader;
use crate::progress::{Phase, Progress};
use crate::run::{Run, Stop};
use crate::strategy::Batching;
use crate::values::{Count, Every};
use crate::{Error, Result, ensure_config};

/// Lightning's, for a run with no other limit.
const DEFAULT_MAX_EPOCHS: usize = 1000;

/// A limit of `None` is no limit.
pub struct Plan {
    pub max_epochs: Option<usize>,
    pub max_time: Option<Duration>,
    pub steps_per_epoch: Option<usize>,
    pub total_steps: Option<usize>,
    max_steps: Option<usize>,
    batches_per_update: usize,
    min_epochs: usize,
    min_steps: usize,
    validation: Option<Rhythm>,
    /// Only every nth epoch has validations.
    validated_epochs: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Rhythm {
    EpochEnd,
    /// After so many updates, counted from the start of each epoch.
    WithinEpoch(usize),
    /// After so many updates, counted from the start of the run.
    AcrossEpochs(usize),
    Time(Duration),
}

impl Plan {
    pub fn new(
        settings: &Settings,
        train: &Loader,
        batching: Batching,
        has_validation: bool,
    ) -> Result<Self> {
        let has_other_limit = settings.max_steps.get().is_some() || settings.max_time.is_some();
        let max_epochs = match settings.max_epochs {
            _ if train.limit == 0 => Some(0),
            _ if settings.is_trial() => Some(1),
            Some(epochs) => epochs.get(),
            None => (!has_other_limit).then_some(DEFAULT_MAX_EPOCHS),
        };
        // A stream has no length, unless a limit gives it one.
        let by_limit =
            (train.limit < usize::MAX).then_some(train.limit / train.multiple * train.multiple);
        let batches = train.len().or(by_limit);
        let steps_per_epoch =
            batches.map(|batches| batches.div_ceil(batching.batches_per_update()));
        let by_epochs =
            max_epochs.zip(steps_per_epoch).map(|(epochs, steps)| epochs.saturating_mul(steps));
        let max_steps = if settings.is_trial() { Count::UNLIMITED } else { settings.max_steps };
        Ok(Self {
            max_epochs,
            max_steps: max_steps.get(),
            batches_per_update: batching.batches_per_update(),
            max_time: settings.max_time.map(|time| time.0),
            steps_per_epoch,
            total_steps: by_epochs.into_iter().chain(max_steps.get()).min(),
            validation: has_validation
                .then(|| Rhythm::new(settings, steps_per_epoch))
                .transpose()?,
            validated_epochs: match settings.check_val_every_n_epoch {
                Some(epochs) if !settings.is_trial() => epochs,
                _ => 1,
            },
            min_epochs: settings.min_epochs,
            min_steps: settings.min_steps,
        })
    }

    /// Whether a limit or a request ends training here.
    pub fn is_done(&self, run: &Run) -> bool {
        let epochs = run.progress.completed_epochs();
        let steps = run.global_step();
        let is_stopped = match run.requests.stop() {
            Stop::No => false,
            Stop::AfterMinimums => epochs >= self.min_epochs && steps >= self.min_steps,
            Stop::Now => true,
        };
        is_stopped || self.has_reached_limit(&run.progress)
    }

    /// The step at which a run with this `progress` ends. Its earlier epochs may have had other lengths.
    pub fn last_step_from(&self, progress: &Progress) -> Option<usize> {
        let by_epochs = self.max_epochs.zip(self.steps_per_epoch).map(|(epochs, steps)| {
            let done_in_epoch = match progress.phase {
                Phase::NotStarted => 0,
                Phase::Training => progress.batches / self.batches_per_update,
                Phase::Exhausted | Phase::Ended => steps,
            };
            let left = epochs
                .saturating_sub(progress.epoch)
                .saturating_mul(steps)
                .saturating_sub(done_in_epoch);
            progress.global_step.saturating_add(left)
        });
        by_epochs.into_iter().chain(self.max_steps).min()
    }

    /// Whether a run that was saved with this `progress` would make no further update.
    pub fn has_ended_at(&self, progress: &Progress) -> bool {
        let is_last_epoch = self.max_epochs == Some(progress.epoch + 1);
        progress.has_stopped_early
            || (is_last_epoch && progress.phase == Phase::Exhausted)
            || self.has_reached_limit(progress)
            || self.max_time.is_some_and(|limit| progress.elapsed_seconds >= limit.as_secs_f64())
    }

    fn has_reached_limit(&self, progress: &Progress) -> bool {
        self.max_epochs.is_some_and(|limit| progress.completed_epochs() >= limit)
            || self.max_steps.is_some_and(|limit| progress.global_step >= limit)
    }

    pub fn has_validation(&self) -> bool {
        self.validation.is_some()
    }

    /// Whether the count of updates calls for a validation after the latest one.
    pub fn validates_after(&self, progress: &Progress) -> bool {
        match self.rhythm_in(progress.epoch) {
            Some(Rhythm::EpochEnd) => progress.phase == Phase::Exhausted,
            // A stream may turn out to be shorter than the interval.
            Some(Rhythm::WithinEpoch(steps)) if progress.epoch_steps < steps => {
                progress.phase == Phase::Exhausted
            }
            Some(Rhythm::WithinEpoch(steps)) => progress.epoch_steps.is_multiple_of(steps),
            Some(Rhythm::AcrossEpochs(steps)) => progress.global_step.is_multiple_of(steps),
            Some(Rhythm::Time(_)) | None => false,
        }
    }

    /// Whether this process's clock does.
    pub fn is_time_to_validate(&self, progress: &Progress, last_validated: Instant) -> bool {
        match self.rhythm_in(progress.epoch) {
            Some(Rhythm::Time(interval)) => last_validated.elapsed() >= interval,
            _ => false,
        }
    }

    fn rhythm_in(&self, epoch: usize) -> Option<Rhythm> {
        self.validation.filter(|_| (epoch + 1).is_multiple_of(self.validated_epochs))
    }
}

impl Rhythm {
    fn new(settings: &Settings, steps_per_epoch: Option<usize>) -> Result<Self> {
        Ok(match (settings.val_check_interval, steps_per_epoch) {
            _ if settings.is_trial() => Self::EpochEnd,
            (Every::Fraction(1.), _) => Self::EpochEnd,
            (Every::Fraction(share), Some(steps)) => {
                Self::WithinEpoch(share_of(steps, share).max(1))
            }
            (Every::Fraction(_), None) => {
                return Err(Error::Config(
                    "trainer.val_check_interval must be a number of updates for a stream".into(),
                ));
            }
            (Every::Steps(steps), _) if settings.check_val_every_n_epoch.is_none() => {
                Self::AcrossEpochs(steps)
            }
            (Every::Steps(steps), per_epoch) => {
                ensure_config!(
                    per_epoch.is_none_or(|per_epoch| steps <= per_epoch),
                    "trainer.val_check_interval = {steps} is more than an epoch's {} updates; to count across epochs, set \
                     trainer.check_val_every_n_epoch to null",
                    per_epoch.unwrap_or(0)
                );
                Self::WithinEpoch(steps)
            }
            (Every::Time(time), _) => Self::Time(time),
        })
    }
}
