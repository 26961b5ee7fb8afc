//! What hooks see of a run, and what they can ask of it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_core::Tensor;

use super::folder::RunFolder;
use super::logs::Logs;
use super::progress::{Phase, Progress};
use crate::checkpoint::file::read_header;
use crate::loggers::Media;
use crate::metrics::Metrics;
use crate::nn::{Gradients, ParamStore, Parameter};
use crate::optim::updater::Updater;
use crate::step::check_name;
use crate::strategy::{Instances, MemoryPlan, Outputs};
use crate::{Error, Result};

/// What the Trainer is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Activity {
    SanityCheck,
    Training,
    /// The last validation and hooks of `fit`.
    Closing,
    /// `validate`, `test` or `predict`.
    Evaluating,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub(super) enum Stop {
    #[default]
    No,
    AfterMinimums,
    Now,
}

/// What hooks have asked for, which the Trainer does once all of them have run.
#[derive(Default)]
pub(super) struct Requests {
    pub stop: Stop,
    pub blend: Option<(f64, f64)>,
    pub renew_batch_norms: bool,
    /// Paths, and whether to save only the weights.
    pub saves: Vec<(PathBuf, bool)>,
}

/// The update under way.
#[derive(Default)]
pub(super) struct Update {
    pub started: Option<Instant>,
    pub optimizer_idx: usize,
    /// Lent for `on_before_optimizer_step`.
    pub gradients: Option<Gradients>,
    pub have_gradients_been_lent: bool,
    pub is_logged: bool,
    pub is_skipped: bool,
    pub loss: Option<f64>,
    /// Of the call, if this update ends it.
    pub outputs: Option<Outputs>,
}

/// A run of the Trainer, as hooks see it.
pub struct Run {
    pub(super) activity: Activity,
    pub(super) progress: Progress,
    pub(super) store: ParamStore,
    pub(super) parameters: Vec<Parameter>,
    pub(super) updaters: Vec<Updater>,
    pub(super) logs: Logs,
    pub(super) folder: Option<RunFolder>,
    pub(super) requests: Requests,
    pub(super) update: Update,
    pub(super) steps_per_epoch: Option<usize>,
    pub(super) max_epochs: Option<usize>,
    pub(super) has_validation: bool,
    pub(super) started: Instant,
    pub(super) training_time: Duration,
    pub(super) instances: Instances,
    pub(super) compiled: Option<(MemoryPlan, Duration)>,
    /// Whether replicas have parameters of their own.
    pub(super) has_copies: bool,
    pub(super) may_have_changed_weights: AtomicBool,
    pub(super) global_batch_size: usize,
    pub(super) device_iterations: usize,
    pub(crate) announces_saves: bool,
    /// Set by the hooks that do nothing.
    pub(crate) was_hook_default: bool,
    /// Grows whenever a checkpoint would come out differently.
    pub(crate) revision: u64,
    /// The best checkpoint, and its score if a monitor ranked it.
    pub(crate) best: Option<(PathBuf, Option<f64>)>,
    /// To remove once the saves that replace them are done.
    pub(crate) obsolete_checkpoints: Vec<PathBuf>,
}

impl Run {
    pub(super) fn new(activity: Activity, store: &ParamStore) -> Self {
        Self {
            activity,
            progress: Progress::default(),
            store: store.clone(),
            parameters: store.parameters(),
            updaters: Vec::new(),
            logs: Logs::new(),
            folder: None,
            requests: Requests::default(),
            update: Update::default(),
            steps_per_epoch: None,
            max_epochs: None,
            has_validation: false,
            started: Instant::now(),
            training_time: Duration::ZERO,
            instances: Instances::default(),
            compiled: None,
            has_copies: store.parameters().first().is_some_and(|first| first.copies().len() > 1),
            may_have_changed_weights: true.into(),
            global_batch_size: 0,
            device_iterations: 1,
            announces_saves: false,
            was_hook_default: false,
            revision: 0,
            best: None,
            obsolete_checkpoints: Vec::new(),
        }
    }

    /// The epoch, from 0.
    pub fn current_epoch(&self) -> usize {
        self.progress.epoch
    }

    /// The updates so far, skipped ones included.
    pub fn global_step(&self) -> usize {
        self.progress.global_step
    }

    /// The updates that the run was planned to make, if that is known.
    pub fn total_steps(&self) -> Option<usize> {
        self.progress.total_steps
    }

    /// The epochs that the run was planned to take, if that is known.
    pub fn total_epochs(&self) -> Option<usize> {
        let by_steps = self
            .total_steps()
            .zip(self.steps_per_epoch)
            .map(|(total, each)| total.div_ceil(each.max(1)));
        by_steps.or(self.max_epochs)
    }

    /// The samples in a whole update, over all replicas and instances.
    pub fn global_batch_size(&self) -> usize {
        self.global_batch_size
    }

    /// The updates in a whole call.
    pub fn device_iterations(&self) -> usize {
        self.device_iterations
    }

    /// The samples trained on so far.
    pub fn samples(&self) -> usize {
        self.progress.samples
    }

    /// The time since the run first started, without the time between a stop and its resume.
    pub fn elapsed(&self) -> Duration {
        Duration::try_from_secs_f64(self.progress.elapsed_seconds).unwrap_or_default()
            + self.started.elapsed()
    }

    /// The time that this process has spent on updates.
    pub fn training_time(&self) -> Duration {
        self.training_time + self.update.started.map_or(Duration::ZERO, |started| started.elapsed())
    }

    /// Whether this is `fit`.
    pub fn is_fitting(&self) -> bool {
        self.activity != Activity::Evaluating
    }

    /// Whether this is the sanity check, whose metrics go nowhere.
    pub fn is_sanity_checking(&self) -> bool {
        self.activity == Activity::SanityCheck
    }

    /// Whether training has ended, and only its closing validation and hooks remain.
    pub fn is_closing(&self) -> bool {
        self.activity == Activity::Closing
    }

    /// Whether the epoch has had its last update.
    pub fn is_at_epoch_end(&self) -> bool {
        matches!(self.progress.phase, Phase::Exhausted | Phase::Ended)
    }

    /// Whether loggers get this update's values; costly ones need not be computed otherwise.
    pub fn is_logging_step(&self) -> bool {
        self.update.is_logged
    }

    /// Whether the last update left the weights alone.
    pub fn was_skipped(&self) -> bool {
        self.update.is_skipped
    }

    /// The mean loss of the last update, for its first optimizer.
    pub fn loss(&self) -> Option<f64> {
        self.update.loss
    }

    /// After the last update of a call, its outputs, if the strategy has an output mode.
    pub fn outputs(&self) -> Option<&Outputs> {
        self.update.outputs.as_ref()
    }

    /// Whose turn it is, among several optimizers.
    pub fn optimizer_idx(&self) -> usize {
        self.update.optimizer_idx
    }

    /// The processes of the job. Hooks run on each of them, but only the first has a folder and loggers.
    pub fn instances(&self) -> &Instances {
        &self.instances
    }

    /// The run's folder, unless nothing is written.
    pub fn log_dir(&self) -> Option<&Path> {
        self.folder.as_ref().map(|folder| folder.dir.as_path())
    }

    /// The model's parameters and buffers.
    pub fn store(&self) -> &ParamStore {
        self.may_have_changed_weights.store(true, Ordering::Relaxed);
        &self.store
    }

    /// In `on_before_optimizer_step`, the summed gradient of each parameter that has one, to read
    /// or to change. Empty in other hooks.
    pub fn gradients(&mut self) -> impl Iterator<Item = (&str, &mut [f32])> {
        self.update.have_gradients_been_lent = true;
        let sums = self.update.gradients.iter_mut().flat_map(Gradients::iter_mut);
        self.parameters
            .iter()
            .zip(sums)
            .filter_map(|(parameter, sum)| Some((parameter.name(), sum?)))
    }

    /// The rates of the last update: each optimizer's under its type, then those of its groups.
    pub fn learning_rates(&self) -> Vec<(String, f64)> {
        let names = crate::checkpoint::keys(self.updaters.iter().map(Updater::name));
        let labelled = names.iter().zip(&self.updaters).flat_map(|(name, updater)| {
            updater
                .learning_rates()
                .map(move |(group, lr)| (format!("{}{group}", name.replace('#', "-")), lr))
        });
        labelled.collect()
    }

    /// In `on_train_batch_start`, moves every rate of this update a `share` of the way to `target`.
    pub fn blend_lr(&mut self, target: f64, share: f64) {
        self.requests.blend = Some((target, share));
    }

    /// The latest value of every metric.
    pub fn metrics(&self) -> &Metrics {
        &self.logs.metrics
    }

    /// A monitored metric and the step at which it was logged. It is `None` while the metric may
    /// still come, and an error once it should have.
    pub fn monitored(&self, name: &str) -> Result<Option<(f64, usize)>> {
        let has_validated = !self.has_validation || self.progress.validated_at[0].is_some();
        let is_overdue =
            has_validated && (self.progress.phase == Phase::Ended || self.is_closing());
        match self.metrics().with_step(name) {
            None if is_overdue => {
                let names: Vec<_> = self.metrics().iter().map(|(name, _)| name).collect();
                Err(Error::Config(format!(
                    "{name:?} is monitored but never logged; the metrics are {names:?}"
                )))
            }
            found => Ok(found),
        }
    }

    /// Logs a number. Within an update, loggers get it if they get that update.
    pub fn log(&mut self, name: &str, value: f64) -> Result<()> {
        check_name(name)?;
        if !self.is_sanity_checking() {
            self.logs.set(name, value, self.progress.global_step);
        }
        Ok(())
    }

    /// Logs a [picture or a grid of them](Media::image).
    pub fn log_image(&mut self, name: &str, images: &Tensor) -> Result<()> {
        self.log_media(name, &Media::image(images)?)
    }

    /// Logs the spread of a tensor's elements.
    pub fn log_histogram(&mut self, name: &str, values: &Tensor) -> Result<()> {
        self.log_media(name, &Media::histogram(values)?)
    }

    /// Logs a text, which TensorBoard shows as Markdown.
    pub fn log_text(&mut self, name: &str, text: impl Into<String>) -> Result<()> {
        self.log_media(name, &Media::Text(text.into()))
    }

    pub(super) fn log_media(&mut self, name: &str, media: &Media) -> Result<()> {
        check_name(name)?;
        if self.is_sanity_checking() {
            Ok(())
        } else {
            self.logs.write_media(name, &self.progress, media)
        }
    }

    /// Ends training after this update, or once `min_epochs` and `min_steps` are reached.
    pub fn request_stop(&mut self) {
        if self.requests.stop == Stop::No {
            self.requests.stop = Stop::AfterMinimums;
        }
    }

    /// Ends training after this update, whatever the minimums.
    pub fn stop(&mut self) {
        self.requests.stop = Stop::Now;
    }

    /// In `on_train_end`, has the batch norms' statistics measured anew over an epoch of data.
    pub fn renew_batch_norms(&mut self) {
        self.requests.renew_batch_norms = true;
        self.revision += 1;
    }

    /// Has `fit` save a checkpoint as soon as it is between updates and all hooks have run.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>) {
        self.save(path.as_ref(), false);
    }

    pub(super) fn has_saves(&self) -> bool {
        !self.requests.saves.is_empty() || !self.obsolete_checkpoints.is_empty()
    }

    pub(crate) fn save(&mut self, path: &Path, weights_only: bool) {
        self.requests.saves.push((path.to_owned(), weights_only));
    }

    pub(crate) fn owns_checkpoint(&self, path: &Path) -> bool {
        let id = read_header(path).ok().flatten().map(|header| header.run.id);
        self.folder.as_ref().is_some_and(|folder| id.as_ref() == Some(&folder.run.id))
    }

    /// A path for a checkpoint called `name` that overwrites nothing but, if it is ours, `reusable`.
    pub(crate) fn claim_path(&self, folder: &Path, name: &str, reusable: Option<&Path>) -> PathBuf {
        let is_free = |path: &PathBuf| {
            let is_pending = self.requests.saves.iter().any(|(pending, _)| pending == path);
            !is_pending
                && (!path.exists() || (reusable == Some(path) && self.owns_checkpoint(path)))
        };
        let versions = (1..).map(|version| format!("{name}-v{version}.ckpt"));
        let mut paths =
            std::iter::once(format!("{name}.ckpt")).chain(versions).map(|name| folder.join(name));
        paths.find(is_free).expect("the versions never run out")
    }
}
