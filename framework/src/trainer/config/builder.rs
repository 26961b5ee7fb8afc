//! The Trainer's configuration, and the builder that fills it in.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::callbacks::{Callback, ModelCheckpoint};
use crate::loggers::{CsvLogger, Logger, TensorBoardLogger};
use crate::model::Handover;
use crate::module::LightningModule;
use crate::optim::{ClipAlgorithm, Optimizers};
use crate::resources::Resources;
use crate::strategy::{Accelerator, SingleDevice, Strategy};
use crate::values::{
    Count, Every, ExportAs, ExportDtype, ExportFrom, Limit, NonFinite, Precision, Resume, Seed,
    Time, TrialSteps,
};
use crate::{Result, json};

/// Defines the `trainer` section, a builder method for each key, and the keys' help. A key is
/// `name: Type = default, (argument: Type) => value`.
macro_rules! trainer_settings {
    ($($(#[doc = $doc:literal])+ $key:ident: $type:ty = $default:expr, ($name:ident: $argument:ty) => $value:expr;)+) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct Settings {
            $(pub $key: $type,)+
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($key: $default,)+ }
            }
        }

        impl Settings {
            pub const HELP: &[(&str, &str)] = &[$((concat!("trainer.", stringify!($key)), concat!($($doc),+)),)+];
        }

        impl TrainerBuilder {
            $(
                $(#[doc = $doc])+
                pub fn $key(mut self, $name: $argument) -> Self {
                    self.trainer.$key = $value;
                    self
                }
            )+
        }
    };
}

trainer_settings! {
    /// Ends the run after this many epochs; 1,000 if there is no other limit.
    max_epochs: Option<Count> = None, (epochs: impl Into<Count>) => Some(epochs.into());
    /// Ends the run after this many updates.
    max_steps: Count = Count::UNLIMITED, (steps: impl Into<Count>) => steps.into();
    /// Ends the run after this long, resumes included.
    max_time: Option<Time> = None, (time: Duration) => Some(time.into());
    /// Postpones early stopping until this many epochs are done.
    min_epochs: usize = 0, (epochs: usize) => epochs;
    /// Postpones early stopping until this many updates are done.
    min_steps: usize = 0, (steps: usize) => steps;
    /// The seed of initialisation, data order, augmentation and dropout.
    seed: Seed = Seed::Fixed(0), (seed: impl Into<Seed>) => seed.into();
    /// Runs go to `lightning_logs/version_N` in this folder.
    root_dir: PathBuf = ".".into(), (dir: impl Into<PathBuf>) => dir.into();
    /// auto, cpu, gpu, cuda, metal or ipu.
    accelerator: Accelerator = Accelerator::Auto, (accelerator: Accelerator) => accelerator;
    /// The devices of this process: one for each replica, or on the IPU for each stage of each. Further replicas share GPUs.
    devices: Option<usize> = None, (devices: usize) => Some(devices);
    /// How long a rank waits for the others before it ends the job.
    instance_timeout: Time = Duration::from_secs(1800).into(), (time: Duration) => time.into();
    /// The compute threads; by default one for each core that this process has to itself.
    threads: Option<usize> = None, (threads: usize) => Some(threads);
    /// The number formats of computing and of the weights: 32.32, 16.32, 16.16, bf16.32 or bf16.bf16.
    precision: Precision = Precision::Full, (precision: Precision) => precision;
    /// Whether layers on CUDA hand each other 16 bits in training; by default if the step can take that.
    half_activations: Option<bool> = None, (enable: bool) => Some(enable);
    /// Lets f32 products on CUDA round their operands to TF32, for the tensor cores.
    tf32: bool = false, (enable: bool) => enable;
    /// Rounds to 16 bits at random and without bias, so that small updates are not lost.
    stochastic_rounding: bool = false, (enable: bool) => enable;
    /// Keeps the running sums of matrix products and convolutions in 16 bits.
    half_partials: bool = false, (enable: bool) => enable;
    /// Accumulates gradients in 16 bits.
    half_accumulators: bool = false, (enable: bool) => enable;
    /// The optimizer state to keep in 16 bits, by names such as `exp_avg`.
    half_state: Vec<String> = Vec::new(), (names: &[&str]) => names.iter().map(|&name| name.into()).collect();
    /// What the loss is multiplied by for the backward pass; where automatic scaling starts.
    loss_scale: Option<f64> = None, (scale: f64) => Some(scale);
    /// Whether the loss scale adapts; by default in f16, unless a scale is given.
    auto_loss_scaling: Option<bool> = None, (enable: bool) => Some(enable);
    /// How much of the training data makes an epoch.
    limit_train_batches: Limit = Limit::Fraction(1.), (limit: Limit) => limit;
    /// How much of the validation data to use; 0 turns validation off.
    limit_val_batches: Limit = Limit::Fraction(1.), (limit: Limit) => limit;
    /// How much of the test data to use.
    limit_test_batches: Limit = Limit::Fraction(1.), (limit: Limit) => limit;
    /// How much of the data to predict on.
    limit_predict_batches: Limit = Limit::Fraction(1.), (limit: Limit) => limit;
    /// Limits training and validation to this much, and turns shuffling off.
    overfit_batches: Limit = Limit::Batches(0), (limit: Limit) => limit;
    /// A trial of this many updates and evaluation batches, with a gradient check and no files.
    fast_dev_run: TrialSteps = TrialSteps(0), (steps: usize) => TrialSteps(steps);
    /// Whether `fast_dev_run` checks gradients; turn it off if the model has false ones on purpose.
    check_gradients: bool = true, (check: bool) => check;
    /// How often to validate: a share of an epoch, a number of updates, or a time.
    val_check_interval: Every = Every::Fraction(1.), (every: Every) => every;
    /// Validates only in every nth epoch. With none, an interval in updates runs across epochs.
    check_val_every_n_epoch: Option<usize> = Some(1), (epochs: Option<usize>) => epochs;
    /// The validation batches to try before training.
    num_sanity_val_steps: Count = 2.into(), (batches: impl Into<Count>) => batches.into();
    /// Loggers get the values of every nth update.
    log_every_n_steps: usize = 50, (steps: usize) => steps;
    /// Clips the gradient of each update to this; 0 does not.
    gradient_clip_val: Option<f64> = None, (limit: f64) => Some(limit);
    /// Clips by `norm` or by `value`.
    gradient_clip_algorithm: ClipAlgorithm = ClipAlgorithm::Norm, (algorithm: ClipAlgorithm) => algorithm;
    /// On a loss or gradient that is not finite: `error` or `skip`.
    on_non_finite: NonFinite = NonFinite::Error, (action: NonFinite) => action;
    /// Lets trainable parameters go without a gradient in the first update.
    allow_unused_parameters: bool = false, (allow: bool) => allow;
    /// Refuses results that Candle's forward pass gets wrong, and tensors changed in place during a step.
    check_forward: bool = true, (check: bool) => check;
    /// All callbacks.
    callbacks: Vec<Box<dyn Callback>> = Vec::new(), (callbacks: Vec<Box<dyn Callback>>) => callbacks;
    /// All loggers.
    loggers: Vec<Box<dyn Logger>> = vec![Box::new(TensorBoardLogger::new()), Box::new(CsvLogger::new())],
        (loggers: Vec<Box<dyn Logger>>) => loggers;
    /// Whether to save checkpoints.
    enable_checkpointing: bool = true, (enable: bool) => enable;
    /// Whether checkpoints hold frozen published weights, instead of naming their source and hash.
    checkpoint_frozen_weights: bool = false, (enable: bool) => enable;
    /// Whether to show progress on standard error.
    enable_progress_bar: bool = true, (enable: bool) => enable;
    /// Whether to print the model's layers.
    enable_model_summary: bool = true, (enable: bool) => enable;
    /// Whether to report where the time went, and write `trace.json` for Perfetto or Chrome.
    profiler: bool = false, (enable: bool) => enable;
    /// Whether SIGINT, SIGTERM and SIGHUP save and stop `fit`, and SIGUSR1 saves.
    handle_signals: bool = true, (enable: bool) => enable;
    /// Whether SIGUSR1 also requeues the SLURM job and stops.
    slurm_requeue: bool = false, (enable: bool) => enable;
    /// Whether to tune the allocator and Candle's thread pools for this process.
    tune_process: bool = true, (enable: bool) => enable;
}

/// The settings of a [`Trainer`](crate::Trainer). It is serde data too: the `trainer`, `strategy` and `checkpoint`
/// sections of a configuration, and its paths.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct TrainerBuilder {
    pub(crate) trainer: Settings,
    pub(crate) strategy: Box<dyn Strategy>,
    pub(crate) checkpoint: ModelCheckpoint,
    pub(crate) weights: Option<PathBuf>,
    pub(crate) rename_weights: Vec<(String, String)>,
    pub(crate) fresh_layers: Vec<String>,
    pub(crate) unused_weights: Vec<String>,
    pub(crate) resume: Option<Resume>,
    pub(crate) export: Option<PathBuf>,
    pub(crate) export_from: ExportFrom,
    pub(crate) export_as: ExportAs,
    pub(crate) export_dtype: Option<ExportDtype>,
    pub(crate) summary: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) optimizers: Option<Optimizers>,
    #[serde(skip)]
    pub(crate) resources: Resources,
    /// The model in memory that takes the place of `weights`.
    #[serde(skip)]
    pub(crate) handover: Option<Handover>,
    /// The command line's `data` section, for the record.
    #[serde(skip)]
    pub(crate) data: Option<Value>,
    #[serde(skip)]
    pub(crate) local_data_keys: &'static [&'static str],
    /// Brings a saved `data` section up to date.
    #[serde(skip)]
    pub(crate) modernise_data: Option<fn(&Value) -> Option<Value>>,
    /// The files that the command line has read its configuration from.
    #[serde(skip)]
    pub(crate) config_files: Vec<PathBuf>,
    /// The file that this run predicts into.
    #[serde(skip)]
    pub(crate) predictions: Option<PathBuf>,
}

impl Default for TrainerBuilder {
    fn default() -> Self {
        Self {
            trainer: Settings::default(),
            strategy: Box::new(SingleDevice::new()),
            checkpoint: ModelCheckpoint::new(),
            weights: None,
            rename_weights: Vec::new(),
            fresh_layers: Vec::new(),
            unused_weights: Vec::new(),
            resume: None,
            export: None,
            export_from: ExportFrom::Last,
            export_as: ExportAs::Merged,
            export_dtype: None,
            summary: None,
            optimizers: None,
            resources: Resources::new(),
            handover: None,
            data: None,
            local_data_keys: &[],
            modernise_data: None,
            config_files: Vec::new(),
            predictions: None,
        }
    }
}

impl TrainerBuilder {
    /// How to run the module; [`SingleDevice`] by default.
    pub fn strategy(self, strategy: impl Into<Box<dyn Strategy>>) -> Self {
        Self { strategy: strategy.into(), ..self }
    }

    /// Adds a callback. A [`ModelCheckpoint`] takes the place of the default one.
    pub fn callback(mut self, callback: impl Callback) -> Self {
        self.trainer.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a logger.
    pub fn logger(mut self, logger: impl Logger + 'static) -> Self {
        self.trainer.loggers.push(Box::new(logger));
        self
    }

    /// When to save, and what to keep.
    pub fn checkpoint(self, checkpoint: ModelCheckpoint) -> Self {
        Self { checkpoint, ..self }
    }

    /// Overrides the module's `configure_optimizers`.
    pub fn optimizers(self, optimizers: impl Into<Optimizers>) -> Self {
        Self { optimizers: Some(optimizers.into()), ..self }
    }

    /// Gives the module something that is no hyperparameter, such as a tokenizer or a replay buffer. Its `new`
    /// asks for it by type, with [`resource`](crate::resource).
    pub fn resource<T: Send + Sync + 'static>(self, value: Arc<T>) -> Self {
        Self { resources: self.resources.with(value), ..self }
    }

    /// Starts from the weights in this [file, folder or hub id](crate::weights::Pretrained), which must fit exactly but for
    /// [`Self::fresh_layers`] and [`Self::unused_weights`].
    pub fn weights(self, path: impl Into<PathBuf>) -> Self {
        Self { weights: Some(path.into()), ..self }
    }

    /// [Replaces a prefix](crate::weights::Weights::rename) of the names in `weights`.
    pub fn rename_weights(
        mut self,
        prefix: impl Into<String>,
        replacement: impl Into<String>,
    ) -> Self {
        self.rename_weights.push((prefix.into(), replacement.into()));
        self
    }

    /// The [layers](crate::optim::ParamGroup::named) that do not come from `weights`, such as a new head.
    pub fn fresh_layers(self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { fresh_layers: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// The layers in `weights` that the model does not have.
    pub fn unused_weights(self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { unused_weights: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Carries on from a checkpoint: a path, or `"last"`.
    pub fn resume(self, from: impl Into<Resume>) -> Self {
        Self { resume: Some(from.into()), ..self }
    }

    /// Writes the weights and buffers there at the end, as an [`Export`](crate::weights::Export).
    pub fn export(self, path: impl Into<PathBuf>) -> Self {
        Self { export: Some(path.into()), ..self }
    }

    /// Whether `export` takes the last weights or the best.
    pub fn export_from(self, export_from: ExportFrom) -> Self {
        Self { export_from, ..self }
    }

    /// Whether `export` writes the whole model, only its adapters, or GGUF.
    pub fn export_as(self, export_as: ExportAs) -> Self {
        Self { export_as, ..self }
    }

    /// The type of the exported weights; by default that in which they are trained.
    pub fn export_dtype(self, dtype: ExportDtype) -> Self {
        Self { export_dtype: Some(dtype), ..self }
    }

    /// Writes the step, the speed and the metrics to this JSON file at the end.
    pub fn summary(self, path: impl Into<PathBuf>) -> Self {
        Self { summary: Some(path.into()), ..self }
    }

    /// The settings of a search's run of this many `steps`, which validates and saves nothing.
    pub(crate) fn side_run(&self, steps: usize) -> Self {
        Self { resume: None, export: None, summary: None, ..self.clone() }
            .max_steps(steps)
            .max_epochs(Count::UNLIMITED)
            .callbacks(Vec::new())
            .enable_checkpointing(false)
            .enable_model_summary(false)
            .limit_val_batches(Limit::Batches(0))
            .fast_dev_run(0)
    }

    /// All sections of a configuration. A single optimizer's keys stand at the top level.
    /// It is for showing and storing, so secrets are redacted.
    pub(crate) fn whole(&self, hparams: &Value, optimizers: Option<&Optimizers>) -> Result<Value> {
        let mut sections = Map::new();
        sections.insert("model".into(), hparams.clone());
        if let Some(data) = &self.data {
            sections.insert("data".into(), data.clone());
        }
        match optimizers.map(|optimizers| &optimizers.0[..]) {
            Some([only]) => sections.extend(to_map(only)?),
            Some(several) => {
                sections.insert("optimizers".into(), json::to_value(&several)?);
            }
            None => {}
        }
        sections.extend(to_map(self)?);
        Ok(json::redacted(&sections.into()))
    }

    /// The configuration that repeats a run from its start.
    pub(crate) fn resolved(
        &self,
        hparams: &Value,
        optimizers: Option<&Optimizers>,
        seed: u64,
    ) -> Result<Value> {
        let mut config = self.clone().seed(seed);
        config.resume = None;
        config.whole(hparams, optimizers)
    }

    /// Those that were given, or else the module's own.
    pub(crate) fn optimizers_for<M: LightningModule>(&self, hparams: &M::Config) -> Optimizers {
        self.optimizers.clone().unwrap_or_else(|| M::configure_optimizers(hparams))
    }

    /// A strategy's seed takes the place of the Trainer's.
    pub(crate) fn chosen_seed(&self) -> Seed {
        self.strategy.options().training.seed.map_or(self.trainer.seed, Seed::Fixed)
    }

    pub(crate) fn has_custom_checkpoint(&self) -> Result<bool> {
        Ok(!self.checkpoint.is_default()?)
    }

    /// The settings of all that may save checkpoints.
    pub(crate) fn checkpoints(&self) -> impl Iterator<Item = &ModelCheckpoint> {
        crate::callbacks::of_type(&self.trainer.callbacks).chain([&self.checkpoint])
    }
}

impl Settings {
    /// Whether to say what a run is about to do.
    pub fn is_talkative(&self) -> bool {
        self.enable_progress_bar || self.enable_model_summary
    }

    /// Whether this is a `fast_dev_run`.
    pub fn is_trial(&self) -> bool {
        self.fast_dev_run.0 > 0
    }
}

fn to_map(section: &impl Serialize) -> Result<Map<String, Value>> {
    json::from_value(&json::to_value(section)?)
}
