//! What hooks see of a run, and what they can ask of it.

mod board;
mod clock;
mod folder;
mod goals;
mod hooks;
mod logs;
mod rates;
mod requests;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

pub(crate) use board::Period;
use candle_core::Tensor;
use clock::Clock;
pub(crate) use folder::{RunFolder, find_folder, versions};
pub(crate) use hooks::{Hook, HookOf, declare_hooks, define_call_hook, for_all_hooks};
pub(crate) use logs::LogPositions;
use logs::Logs;
pub(crate) use rates::Rates;
use requests::Requests;
pub(crate) use requests::{FileChanges, Stop};

use crate::checkpoint::RunId;
use crate::checkpoint::writer::{Save, Writer};
use crate::distributed::Instances;
use crate::files::Partial;
use crate::loggers::Media;
use crate::metrics::{Metric, Metrics, Number};
use crate::nn::precision::Half;
use crate::nn::{Gradients, ParamStore, Parameter, Rng};
use crate::progress::{Blend, Phase, Progress};
use crate::step::check_name;
use crate::strategy::Outputs;
use crate::{Error, Result};

/// What the Trainer is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activity {
    SanityCheck,
    Training,
    /// The last validation and hooks of `fit`.
    Closing,
    /// `validate`, `test` or `predict`.
    Evaluating,
}

/// What is known of a training run before it starts.
#[derive(Clone, Copy)]
pub(crate) struct Outline {
    pub global_batch_size: usize,
    pub device_iterations: usize,
    pub steps_per_epoch: Option<usize>,
    pub max_epochs: Option<usize>,
    pub has_validation: bool,
    pub has_given_weights: bool,
    /// Of the products.
    pub arithmetic: Arithmetic,
}

/// The update under way, or else the last one.
#[derive(Default)]
pub(crate) struct Update {
    pub optimizer_idx: usize,
    pub is_logged: bool,
    pub is_skipped: bool,
    pub loss: Option<Metric>,
    /// Of the call, if this update ends it.
    pub outputs: Option<Outputs>,
}

/// The gradients, while `on_before_optimizer_step` has them.
pub(crate) struct LentGradients {
    /// One set, or this process's shares.
    pub sets: Vec<Gradients>,
    /// As they were lent.
    norm: Number,
    /// Whether a hook has asked for them, and so may have changed them.
    pub were_borrowed: bool,
    /// Whether a hook has asked for whole gradients where there are only shares.
    pub were_wanted_whole: bool,
}

/// Some consecutive elements of a parameter's gradient.
#[derive(Debug)]
#[non_exhaustive]
pub struct GradientShare<'a> {
    /// The parameter's name.
    pub name: &'a str,
    /// The position of the first in the whole gradient, in row-major order.
    pub start: usize,
    /// The elements.
    pub values: &'a mut [f32],
}

/// What the generators of the hook that is running depend on, besides the progress.
#[derive(Clone, Copy)]
struct Draws {
    seed: u64,
    hook: Hook,
    count: usize,
}

/// A run of the Trainer, as hooks see it.
pub struct Run {
    pub(crate) activity: Activity,
    pub(crate) progress: Progress,
    pub(crate) update: Update,
    pub(crate) rates: Rates,
    pub(crate) logs: Logs,
    pub(crate) requests: Requests,
    pub(crate) writer: Writer,
    pub(crate) clock: Clock,
    /// Those that training steps have declared since this process started.
    pub(crate) tokens: usize,
    /// The latest hook that turned out not to be implemented.
    pub(crate) default_hook: Option<HookOf>,
    /// Holds the number of a signal that asks to stop, or 0.
    pub(crate) stop_signal: Option<Arc<AtomicUsize>>,
    draws: Draws,
    outline: Outline,
    store: ParamStore,
    parameters: Vec<Parameter>,
    instances: Instances,
    folder: Option<RunFolder>,
    lent: Option<LentGradients>,
}

impl Run {
    /// A run of `validate`, `test` or `predict`.
    pub(crate) fn evaluating(store: &ParamStore, instances: &Instances) -> Self {
        Self {
            activity: Activity::Evaluating,
            progress: Progress::default(),
            update: Update::default(),
            rates: Rates::default(),
            logs: Logs::new(),
            requests: Requests::default(),
            writer: Writer::default(),
            clock: Clock::new(0.),
            tokens: 0,
            draws: Draws { seed: 0, hook: Hook::setup, count: 0 },
            outline: Outline {
                global_batch_size: 0,
                device_iterations: 1,
                steps_per_epoch: None,
                max_epochs: None,
                has_validation: false,
                has_given_weights: false,
                arithmetic: Arithmetic::F32,
            },
            store: store.clone(),
            parameters: store.parameters(),
            instances: instances.clone(),
            folder: None,
            lent: None,
            default_hook: None,
            stop_signal: None,
        }
    }

    /// A run that trains on from `progress`.
    pub(crate) fn training(
        store: &ParamStore,
        instances: &Instances,
        outline: Outline,
        rates: Rates,
        progress: Progress,
    ) -> Self {
        Self {
            activity: Activity::Training,
            clock: Clock::new(progress.elapsed_seconds),
            progress,
            rates,
            outline,
            ..Self::evaluating(store, instances)
        }
    }

    pub(crate) fn start_hook(&mut self, hook: Hook, seed: u64) {
        self.draws = Draws { seed, hook, count: 0 };
    }

    /// A new random generator, which depends on the seed, the hook, the epoch and the update. So it is
    /// the same after a resume, and in every process.
    pub fn rng(&mut self) -> Rng {
        let Draws { seed, hook, count } = self.draws;
        self.draws.count += 1;
        let position = [self.current_epoch() as u64, self.global_step() as u64];
        Rng::keyed(seed, &format!("{hook:?} {count}"), position)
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
        match (self.total_steps(), self.outline.steps_per_epoch) {
            (Some(total), Some(per_epoch)) => Some(total.div_ceil(per_epoch.max(1))),
            _ => self.outline.max_epochs,
        }
    }

    /// The samples in a whole update, over all replicas and instances.
    pub fn global_batch_size(&self) -> usize {
        self.outline.global_batch_size
    }

    /// The updates in a whole call.
    pub fn device_iterations(&self) -> usize {
        self.outline.device_iterations
    }

    /// The samples trained on so far.
    pub fn samples(&self) -> usize {
        self.progress.samples
    }

    /// The time since the run first started, without the time between a stop and its resume.
    pub fn elapsed(&self) -> Duration {
        self.clock.elapsed()
    }

    /// The time that this process has spent on updates.
    pub fn training_time(&self) -> Duration {
        self.clock.training_time()
    }

    /// Whether this is `fit`.
    pub fn is_fitting(&self) -> bool {
        self.activity != Activity::Evaluating
    }

    /// Whether this `fit` started from weights that the Trainer was given, and so not from the module's
    /// [own choice](crate::LightningModule::pretrained).
    pub fn has_given_weights(&self) -> bool {
        self.outline.has_given_weights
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

    /// The mean loss of the last update, for its first optimizer. On a GPU, this waits for it.
    pub fn loss(&self) -> Option<f64> {
        self.update.loss.as_ref()?.value()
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
        self.folder.as_ref().map(RunFolder::dir)
    }

    /// The run's seed.
    pub fn seed(&self) -> u64 {
        self.draws.seed
    }

    /// The model's parameters and buffers.
    pub fn store(&self) -> &ParamStore {
        &self.store
    }

    /// In `on_before_optimizer_step`, the summed gradient of each parameter that has one, to read
    /// or to change. Empty in other hooks. A run whose gradients are sharded refuses it; see [`Self::gradient_shares`].
    pub fn gradients(&mut self) -> impl Iterator<Item = (&str, &mut [f32])> {
        let is_whole = !self.has_gradient_shares();
        if let Some(lent) = &mut self.lent {
            lent.were_wanted_whole |= !is_whole;
        }
        self.gradient_shares().filter(move |_| is_whole).map(|share| (share.name, share.values))
    }

    /// What this process has of [`Self::gradients`]: all of each, unless they are sharded.
    pub fn gradient_shares(&mut self) -> impl Iterator<Item = GradientShare<'_>> {
        let sets = self.lent.iter_mut().flat_map(|lent| {
            lent.were_borrowed = true;
            &mut lent.sets
        });
        sets.flat_map(|set| {
            let starts: Vec<_> = (0..set.len()).map(|at| set.elements(at).start).collect();
            let sums = self.parameters.iter().zip(starts).zip(set.iter_mut());
            sums.filter_map(|((parameter, start), sum)| {
                Some(GradientShare { name: parameter.name(), start, values: sum? })
            })
        })
    }

    /// In `on_before_optimizer_step`, whether each process has only shares of the gradients.
    pub(crate) fn has_gradient_shares(&self) -> bool {
        self.lent.as_ref().is_some_and(|lent| lent.sets[0].share().is_some())
    }

    /// In `on_before_optimizer_step`, the norm that the reduction has found, unless a hook may have changed the
    /// gradients since. It takes no pass over them, and no copy from a GPU.
    pub(crate) fn known_gradient_norm(&self) -> Option<f64> {
        self.lent.as_ref().filter(|lent| !lent.were_borrowed).map(|lent| lent.norm.value())
    }

    /// The rates of the last update: each optimizer's under its type, then those of its groups.
    pub fn learning_rates(&self) -> Vec<(String, f64)> {
        self.rates.by_name()
    }

    /// In `on_train_batch_start`, moves every rate of this update a `share` of the way to `target`.
    pub fn blend_lr(&mut self, target: f64, share: f64) {
        self.requests.ask_for_blend(Blend { target, share });
    }

    /// The latest value of every metric. On a GPU, this waits for them.
    pub fn metrics(&self) -> &Metrics {
        self.logs.metrics()
    }

    /// A monitored metric and the step at which it was logged. It is `None` while the metric may
    /// still come, and an error once it should have.
    pub fn monitored(&self, name: &str) -> Result<Option<(f64, usize)>> {
        match self.metrics().with_step(name) {
            None if self.has_had_all_metrics() => {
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

    /// Whether a signal has asked the run to save and stop. A hook that takes long should then return.
    pub fn is_stopping(&self) -> bool {
        self.stop_signal.as_ref().is_some_and(|signal| signal.load(Ordering::SeqCst) != 0)
    }

    /// Ends training after this update, or once `min_epochs` and `min_steps` are reached.
    pub fn request_stop(&mut self) {
        self.requests.ask_to_stop(Stop::AfterMinimums);
    }

    /// Ends training after this update, whatever the minimums.
    pub fn stop(&mut self) {
        self.requests.ask_to_stop(Stop::Now);
    }

    /// In `on_train_end`, has the batch norms' statistics measured anew over an epoch of data.
    pub fn renew_batch_norms(&mut self) {
        self.requests.ask_to_renew_batch_norms();
    }

    /// Has `fit` save a checkpoint as soon as it is between updates and all hooks have run. Training waits for
    /// this one, so later hooks find the file.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>) {
        self.requests.ask_to_save(Save {
            path: path.as_ref().to_owned(),
            is_weights_only: false,
            is_announced: false,
            is_awaited: true,
            _reservation: None,
        });
    }

    /// Whether a metric that has not been logged by now never will be.
    pub(crate) fn has_had_all_metrics(&self) -> bool {
        let has_validated =
            !self.outline.has_validation || self.progress.validated_at.last.is_some();
        has_validated && (self.progress.phase == Phase::Ended || self.is_closing())
    }

    pub(crate) fn outline(&self) -> Outline {
        self.outline
    }

    pub(crate) fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// Whether an optimizer trains the parameter at this position.
    pub(crate) fn trains(&self, position: usize) -> bool {
        self.parameters[position].is_trainable()
            && self.rates.optimizers().iter().any(|optimizer| optimizer.owns(position))
    }

    pub(crate) fn set_folder(&mut self, folder: RunFolder) {
        self.folder = Some(folder);
    }

    /// Only a run with a folder has one.
    pub(crate) fn id(&self) -> Option<&RunId> {
        self.folder.as_ref().map(RunFolder::run)
    }

    /// Whether the file at `path` is a checkpoint of this run, once the pending changes are made.
    pub(crate) fn owns_checkpoint(&self, path: &Path) -> bool {
        let is_on_disk = || self.id().is_some_and(|run| run.has_written(path));
        self.writer.will_leave(path).unwrap_or_else(is_on_disk)
    }

    /// [`Partial::reserve`], with an answer that does not depend on how far the pending changes have come.
    pub(crate) fn reserve_checkpoint(&mut self, path: &Path) -> Result<Option<Partial>> {
        if self.writer.will_leave(path) == Some(false) {
            self.writer.wait()?;
        }
        Partial::reserve(path).map_err(Error::io("write", path))
    }

    pub(crate) fn log_media(&mut self, name: &str, media: &Media) -> Result<()> {
        check_name(name)?;
        if self.is_sanity_checking() {
            return Ok(());
        }
        self.logs.write_media(name, &self.progress, media)
    }

    /// Gives the optimizers the rates of the current update.
    pub(crate) fn schedule_rates(&mut self) -> Result<()> {
        self.rates.schedule(&self.progress, self.outline.steps_per_epoch)
    }

    /// Lets [`Self::gradients`] reach the `sets`, until they are taken back.
    pub(crate) fn lend_gradients(&mut self, sets: Vec<Gradients>, norm: Number) {
        self.lent =
            Some(LentGradients { sets, norm, were_borrowed: false, were_wanted_whole: false });
    }

    pub(crate) fn take_back_gradients(&mut self) -> LentGradients {
        self.lent.take().expect("gradients have been lent")
    }
}

/// What a product's operands are rounded to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arithmetic {
    /// Nothing.
    F32,
    /// Ten bits of mantissa.
    Tf32,
    /// 16 bits.
    Half(Half),
}
