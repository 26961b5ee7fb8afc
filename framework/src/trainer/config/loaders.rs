//! Fitting a data module's loaders to the limits and the strategy.

use super::builder::Settings;
use super::layout::Layout;
use crate::data::loader::{Loader, Order, Repetition};
use crate::data::{Batch, DataLoader};
use crate::step::Stage;
use crate::strategy::{Batching, OutputMode};
use crate::values::Limit;
use crate::{Error, Result, check_count, console, ensure_config};

const MAX_UPDATES_PER_ROLLOUT: usize = 1 << 16;

/// A stage's limit, and the key of the `trainer` section that it comes from.
#[derive(Clone, Copy)]
struct StageLimit {
    key: &'static str,
    limit: Limit,
}

impl StageLimit {
    fn of(settings: &Settings, stage: Stage, batches_per_step: usize) -> Self {
        let own = match stage {
            Stage::Train => Self::new("limit_train_batches", settings.limit_train_batches),
            Stage::Validate => Self::new("limit_val_batches", settings.limit_val_batches),
            Stage::Test => Self::new("limit_test_batches", settings.limit_test_batches),
            Stage::Predict => Self::new("limit_predict_batches", settings.limit_predict_batches),
        };
        let overfit = Self::new("overfit_batches", settings.overfit_batches);
        if stage == Stage::Validate && own.limit == Limit::Batches(0) {
            own
        } else if settings.is_trial() {
            let batches = settings.fast_dev_run.0.saturating_mul(batches_per_step);
            Self::new("fast_dev_run", Limit::Batches(batches))
        } else if matches!(stage, Stage::Train | Stage::Validate) && !overfit.is_zero() {
            overfit
        } else {
            own
        }
    }

    fn new(key: &'static str, limit: Limit) -> Self {
        Self { key, limit }
    }

    fn is_zero(self) -> bool {
        matches!(self.limit, Limit::Batches(0) | Limit::Fraction(0.))
    }

    /// The number of batches, for a loader that has this many, if that is known.
    fn batches(self, available: Option<usize>) -> Result<usize> {
        let key = self.key;
        let share = match self.limit {
            Limit::Batches(count) => return Ok(count),
            Limit::Fraction(0.) => return Ok(0),
            Limit::Fraction(1.) => return Ok(usize::MAX),
            Limit::Fraction(share) => share,
        };
        ensure_config!(
            (0.0..1.0).contains(&share),
            "trainer.{key} must be a share from 0 to 1, got {share}"
        );
        let Some(available) = available else {
            return Err(Error::Config(format!(
                "trainer.{key} must be a number of batches for a stream"
            )));
        };
        let count = share_of(available, share);
        ensure_config!(
            count > 0,
            "trainer.{key} = {share} of {available} batches leaves none; give a number of batches"
        );
        Ok(count)
    }
}

/// Rounded down, but not below a whole number that rounding has just missed, as with 0.29 of 100.
pub(super) fn share_of(count: usize, share: f64) -> usize {
    (count as f64 * share + 1e-9) as usize
}

/// The training loader of the whole job.
pub fn for_training(
    settings: &Settings,
    layout: &Layout,
    mut loader: Loader,
    updates_per_rollout: usize,
) -> Result<Loader> {
    let batching = layout.batching;
    loader.validate()?;
    check_count(
        "the number of updates on one rollout",
        updates_per_rollout,
        MAX_UPDATES_PER_ROLLOUT,
    )?;
    loader.whole_updates |= updates_per_rollout > 1;
    loader.waits_for_epoch = true;
    loader.is_for_gpu = !layout.gpus.is_empty();
    loader.drop_last |= batching.is_strict() || loader.whole_updates;
    check_enough_samples(&loader, batching)?;

    let limit = StageLimit::of(settings, Stage::Train, batching.batches_per_update());
    loader.limit = limit.batches(loader.len())?;
    if limit.key == "overfit_batches" {
        loader.order = Order::Sequential;
    }
    if loader.whole_updates && loader.limit >= batching.batches_per_update() {
        loader.multiple = batching.batches_per_update();
    }
    if batching.is_strict() && !settings.is_trial() && loader.limit > 0 {
        keep_whole_calls(&mut loader, batching)?;
    }
    if updates_per_rollout > 1 {
        let batches = batching.batches_per_update();
        ensure_config!(
            loader.samples().is_some() && !(1..batches).contains(&loader.limit),
            "several updates on one rollout need a dataset, not a stream, and an epoch of at least one whole update"
        );
        loader.repetition = Repetition { batches, times: updates_per_rollout };
    }
    if layout.options.training.synthetic_data { loader.synthetic() } else { Ok(loader) }
}

fn check_enough_samples(loader: &Loader, batching: Batching) -> Result<()> {
    let Some(samples) = loader.samples() else { return Ok(()) };
    let per_update = loader.batch_size.saturating_mul(batching.batches_per_update());
    if loader.whole_updates && samples < per_update {
        return Err(Error::Data(format!(
            "{} has {samples} samples to train on, but one update takes {per_update}; lower data.batch_size, \
             strategy.gradient_accumulation or strategy.replicas",
            loader.name
        )));
    }
    if samples == 0 {
        return Err(Error::Data("the training dataset is empty".into()));
    }
    ensure_config!(
        loader.len() != Some(0),
        "{samples} training samples do not fill a batch of {}, and a short one is dropped",
        loader.batch_size
    );
    Ok(())
}

fn keep_whole_calls(loader: &mut Loader, batching: Batching) -> Result<()> {
    let batches = loader.len().unwrap_or(0);
    loader.multiple = batching.batches_per_call();
    ensure_config!(
        loader.len() != Some(0),
        "strategy.strict runs only whole calls of G × R × D = {} × {} × {} batches, but an epoch has {batches} \
         batches of {}; lower strategy.device_iterations, or turn strict off",
        batching.gradient_accumulation(),
        batching.all_replicas(),
        batching.device_iterations(),
        loader.batch_size
    );
    Ok(())
}

/// This process's share of the loaders that `get` gives. A limit of 0 leaves none, and `get` unasked.
pub fn for_evaluation<B: Batch>(
    settings: &Settings,
    layout: &Layout,
    stage: Stage,
    get: impl FnOnce() -> Result<Vec<DataLoader<B>>>,
) -> Result<Vec<Loader>> {
    let limit = StageLimit::of(settings, stage, 1);
    if limit.is_zero() {
        return Ok(Vec::new());
    }
    get()?.into_iter().map(|typed| fit_to_evaluation(typed.inner, layout, stage, limit)).collect()
}

fn fit_to_evaluation(
    mut loader: Loader,
    layout: &Layout,
    stage: Stage,
    limit: StageLimit,
) -> Result<Loader> {
    loader.validate()?;
    if loader.len() == Some(0) {
        return Err(Error::Data(format!(
            "the dataset for {} is empty, or has no whole batch",
            stage.method()
        )));
    }
    let is_whole_and_in_order = matches!(loader.order, Order::Sequential) && !loader.drop_last;
    if stage == Stage::Predict && !is_whole_and_in_order {
        console::warn_on_first_rank(
            "predictions are for every sample and in order, so the loader's order and drop_last do not apply",
        );
        loader.order = Order::Sequential;
        loader.drop_last = false;
    }
    loader.repeats_first_epoch = true;
    loader.waits_for_epoch = true;
    loader.is_for_gpu = !layout.gpus.is_empty();
    loader.limit = limit.batches(loader.len())?;

    let options = layout.options.inference;
    ensure_config!(
        options.output_mode.is_none_or(|mode| mode == OutputMode::All),
        "the Trainer evaluates every sample, so strategy.inference.output_mode must be all; the others are for `Wrapped`"
    );
    if options.synthetic_data {
        loader = loader.synthetic()?;
    }
    loader.share_among(&layout.instances, layout.inference_batching.replicas())?;
    Ok(loader)
}
