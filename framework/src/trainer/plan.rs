//! What the settings come to for one run: its limits, its loaders and its callbacks.

use std::any::Any;
use std::time::Duration;

use super::builder::{Settings, TrainerBuilder};
use super::values::{Count, Every, Limit};
use crate::callbacks::{ModelCheckpoint, ModelSummary};
use crate::data::loader::{Loader, Order};
use crate::data::{Batch, DataLoader};
use crate::module::Stage;
use crate::strategy::{Batching, OutputMode};
use crate::{Callback, Error, Result, console, ensure_config};

/// Lightning's, for a run with no other limit.
const DEFAULT_MAX_EPOCHS: usize = 1000;

pub(super) fn any_of<C: Callback>(callbacks: &[Box<dyn Callback>]) -> impl Iterator<Item = &C> {
    callbacks.iter().filter_map(|callback| (&**callback as &dyn Any).downcast_ref())
}

pub(super) fn is_checkpoint(callback: &dyn Callback) -> bool {
    (callback as &dyn Any).is::<ModelCheckpoint>()
}

impl Limit {
    fn apply(self, key: &str, loader: &mut Loader) -> Result<()> {
        loader.limit = match self {
            Self::Batches(count) => count,
            Self::Fraction(0.) => 0,
            Self::Fraction(1.) => usize::MAX,
            Self::Fraction(share) => {
                ensure_config!(
                    (0.0..1.0).contains(&share),
                    "trainer.{key} must be a share from 0 to 1, got {share}"
                );
                let unknown = || {
                    Error::Config(format!("trainer.{key} must be a number of batches for a stream"))
                };
                let batches = loader.len().ok_or_else(unknown)?;
                let count = share_of(batches, share);
                ensure_config!(
                    count > 0,
                    "trainer.{key} = {share} of {batches} batches leaves none; give a number of batches"
                );
                count
            }
        };
        Ok(())
    }
}

/// Rounded down, but not below a whole number that rounding has just missed, as with 0.29 of 100.
fn share_of(count: usize, share: f64) -> usize {
    (count as f64 * share + 1e-9) as usize
}

impl Settings {
    pub(super) fn is_trial(&self) -> bool {
        self.fast_dev_run.0 > 0
    }

    fn limit(&self, stage: Stage, batches_per_step: usize) -> (&'static str, Limit) {
        let is_overfitting =
            ![Limit::Batches(0), Limit::Fraction(0.)].contains(&self.overfit_batches);
        match stage {
            Stage::Validate if self.limit_val_batches == Limit::Batches(0) => {
                ("limit_val_batches", self.limit_val_batches)
            }
            _ if self.is_trial() => (
                "fast_dev_run",
                Limit::Batches(self.fast_dev_run.0.saturating_mul(batches_per_step)),
            ),
            Stage::Train | Stage::Validate if is_overfitting => {
                ("overfit_batches", self.overfit_batches)
            }
            Stage::Train => ("limit_train_batches", self.limit_train_batches),
            Stage::Validate => ("limit_val_batches", self.limit_val_batches),
            Stage::Test => ("limit_test_batches", self.limit_test_batches),
            Stage::Predict => ("limit_predict_batches", self.limit_predict_batches),
        }
    }

    /// Gives the training loader its limit and the strategy's arithmetic.
    pub(super) fn train_loader(&self, mut loader: Loader, batching: Batching) -> Result<Loader> {
        loader.validate()?;
        let (samples, size) = (loader.samples(), loader.batch_size);
        loader.drop_last |= batching.strict || loader.whole_updates;
        let per_update = size.saturating_mul(batching.batches_per_update());
        if let Some(samples) =
            samples.filter(|&samples| loader.whole_updates && samples < per_update)
        {
            return Err(Error::Data(format!(
                "{} has {samples} samples to train on, but one update takes {per_update}; lower data.batch_size, \
                 strategy.gradient_accumulation or strategy.replicas",
                loader.name
            )));
        }
        if samples == Some(0) {
            return Err(Error::Data("the training dataset is empty".into()));
        }
        ensure_config!(
            loader.len() != Some(0),
            "{} training samples do not fill a batch of {size}, and a short one is dropped",
            samples.unwrap_or(0)
        );
        let (key, limit) = self.limit(Stage::Train, batching.batches_per_update());
        limit.apply(key, &mut loader)?;
        if key == "overfit_batches" {
            loader.order = Order::Sequential;
        }
        if loader.whole_updates && loader.limit >= batching.batches_per_update() {
            loader.multiple = batching.batches_per_update();
        }
        if batching.strict && !self.is_trial() && loader.limit > 0 {
            let batches = loader.len();
            loader.multiple = batching.batches_per_call();
            ensure_config!(
                loader.len() != Some(0),
                "strategy.strict runs only whole calls of G × R × D = {} × {} × {} batches, but an epoch has {} batches of \
                 {size}; lower strategy.device_iterations, or turn strict off",
                batching.accumulation,
                batching.replicas * batching.instances,
                batching.device_iterations,
                batches.unwrap_or(0)
            );
        }
        Ok(loader)
    }

    /// The loaders to evaluate on; none if a limit of 0 turns the stage off.
    fn eval_loaders<B: Batch>(
        &self,
        stage: Stage,
        loaders: impl FnOnce() -> Result<Vec<DataLoader<B>>>,
    ) -> Result<Vec<Loader>> {
        let (key, limit) = self.limit(stage, 1);
        if [Limit::Batches(0), Limit::Fraction(0.)].contains(&limit) {
            return Ok(Vec::new());
        }
        let prepare = |DataLoader { inner: mut loader, .. }: DataLoader<B>| {
            loader.validate()?;
            if loader.len() == Some(0) {
                return Err(Error::Data(format!(
                    "the dataset for {} is empty, or has no whole batch",
                    stage.method()
                )));
            }
            if stage == Stage::Predict
                && (!matches!(loader.order, Order::Sequential) || loader.drop_last)
            {
                console::warn(
                    "predictions are for every sample and in order, so the loader's order and drop_last do not apply",
                );
                (loader.order, loader.drop_last) = (Order::Sequential, false);
            }
            loader.repeats_first_epoch = true;
            limit.apply(key, &mut loader).map(|()| loader)
        };
        loaders()?.into_iter().map(prepare).collect()
    }
}

impl TrainerBuilder {
    /// The loaders to evaluate on, under the strategy's options for inference.
    pub(super) fn eval_loaders<B: Batch>(
        &self,
        stage: Stage,
        loaders: impl FnOnce() -> Result<Vec<DataLoader<B>>>,
    ) -> Result<Vec<Loader>> {
        let (loaders, options) =
            (self.trainer.eval_loaders(stage, loaders)?, self.strategy.options().inference);
        ensure_config!(
            loaders.is_empty() || options.output_mode.is_none_or(|mode| mode == OutputMode::All),
            "the Trainer evaluates every sample, so strategy.inference.output_mode must be all; the others are for `Wrapped`"
        );
        let (instances, replicas) = (self.instances()?, self.inference_batching()?.replicas);
        let own_share = |loader: Loader| {
            let mut loader = if options.synthetic_data { loader.synthetic()? } else { loader };
            loader.share_among(&instances, replicas).map(|()| loader)
        };
        loaders.into_iter().map(own_share).collect()
    }

    /// The callbacks of a run, with the default ones.
    pub(super) fn run_callbacks(&self) -> Result<Vec<Box<dyn Callback>>> {
        let (settings, mut callbacks) = (&self.trainer, self.trainer.callbacks.clone());
        if settings.enable_model_summary && any_of::<ModelSummary>(&callbacks).count() == 0 {
            callbacks.push(Box::new(ModelSummary::new()));
        }
        if settings.enable_checkpointing
            && (any_of::<ModelCheckpoint>(&callbacks).count() == 0
                || self.has_custom_checkpoint()?)
        {
            callbacks.push(Box::new(self.checkpoint.clone()));
        }
        callbacks.retain(|callback| !(settings.is_trial() && callback.is_monitor()));
        if !self.instances()?.is_first() {
            callbacks.retain(|callback| !is_checkpoint(&**callback));
        }
        // Checkpoints go last, so that they hold what the others have decided.
        callbacks.sort_by_key(|callback| (callback.is_monitor(), is_checkpoint(&**callback)));
        Ok(callbacks)
    }
}

/// When a run validates and when it ends.
pub(super) struct Plan {
    pub max_epochs: usize,
    pub max_steps: usize,
    pub max_time: Duration,
    pub steps_per_epoch: Option<usize>,
    pub total_steps: Option<usize>,
    pub validation: Option<Rhythm>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rhythm {
    EpochEnd,
    WithinEpoch(usize),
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
        let batches =
            train
                .len()
                .or((train.limit < usize::MAX)
                    .then_some(train.limit / train.multiple * train.multiple));
        let steps_per_epoch =
            batches.map(|batches| batches.div_ceil(batching.batches_per_update()));
        let by_epochs =
            max_epochs.zip(steps_per_epoch).map(|(epochs, steps)| epochs.saturating_mul(steps));
        let max_steps = if settings.is_trial() { Count::UNLIMITED } else { settings.max_steps };
        Ok(Self {
            max_epochs: max_epochs.unwrap_or(usize::MAX),
            max_steps: max_steps.or_max(),
            max_time: settings.max_time.map_or(Duration::MAX, |time| time.0),
            steps_per_epoch,
            total_steps: by_epochs.into_iter().chain(max_steps.get()).min(),
            validation: has_validation
                .then(|| Rhythm::new(settings, steps_per_epoch))
                .transpose()?,
        })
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
