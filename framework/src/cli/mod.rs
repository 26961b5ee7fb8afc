//! A command line for any module and data module.
//!
//! ```text
//! PROGRAM [fit|validate|test|predict] [--config FILE]... [--section.key=VALUE]... [--print-config]
//! ```
//!
//! A whole `main` is `cli::main::<Classifier, Images>(Trainer::builder().max_epochs(1))`.

mod arguments;
mod help;
mod problem;
mod program;
mod suggest;
mod tree;
mod yaml;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::path::PathBuf;
use std::process::ExitCode;

use arguments::Arguments;
pub use arguments::Command;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tree::{Assignment, resolve};

use crate::callbacks::ModelCheckpoint;
use crate::data::{DataModule, Seen};
use crate::optim::{OptimizerConfig, Optimizers};
use crate::run::versions;
use crate::trainer::configs_to_resume;
use crate::weights::Pretrained;
use crate::{LightningModule, Result, TrainerBuilder, console, exit_code, json};
pub use program::Program;

/// A data module whose fields are the `data` section.
pub trait DataConfig: DataModule + Serialize + DeserializeOwned + Default {}

impl<D: DataModule + Serialize + DeserializeOwned + Default> DataConfig for D {}

/// Runs what the process's arguments ask for, starting from `defaults`, and prints the result.
pub fn main<M, D>(defaults: TrainerBuilder) -> ExitCode
where
    M: LightningModule<Config: Default>,
    D: DataConfig<Batch = M::Batch>,
{
    Cli::<M, D>::new(defaults).main()
}

/// Passes settings between a model and its data. Outside `fit`, the hyperparameters may be saved ones.
pub type Link<M, D> = fn(&mut <M as LightningModule>::Config, &mut D, Invocation) -> Result<()>;

/// What a [`Link`] knows of the rest of the command line.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Invocation<'a> {
    /// What is about to be done.
    pub command: Command,
    /// The `weights` key.
    pub weights: Option<&'a Path>,
    /// The folder of the run whose checkpoint gives the model its weights, if that can be found. It has
    /// what [`DataModule::save_beside_run`] wrote. A `fit` that resumes does not look for it.
    pub run_dir: Option<&'a Path>,
    /// The `data` section of that run.
    pub trained_on: Option<&'a Value>,
    /// Whether the model comes from `resume`, outside `fit`.
    pub is_from_checkpoint: bool,
    config: &'a TrainerBuilder,
    /// The keys of the `model` section that a flag or a configuration gives.
    given_hparams: &'a Value,
    /// Whether the others come from a checkpoint or an export.
    are_hparams_saved: bool,
}

impl Invocation<'_> {
    /// Whether this dotted key of the `model` section was given or saved, even if as its default.
    pub fn is_given(&self, key: &str) -> bool {
        self.are_hparams_saved || self.is_assigned(key)
    }

    /// Whether this dotted key of the `model` section comes from a checkpoint or an export, and not from
    /// a flag or a configuration.
    pub fn is_recorded(&self, key: &str) -> bool {
        self.are_hparams_saved && !self.is_assigned(key)
    }

    /// `trainer.root_dir`.
    pub fn root_dir(&self) -> &Path {
        &self.config.trainer.root_dir
    }

    /// The `data` section of the run that gives the model its weights. For a `fit` that resumes, it is those of all
    /// runs that it may continue, from the newest: which one it does depends on the data that the link reads.
    pub fn data_of_earlier_runs(&self) -> Result<Vec<Value>> {
        if self.command != Command::Fit {
            return Ok(Vec::from_iter(self.trained_on.cloned()));
        }
        self.sections_to_resume("data")
    }

    /// The section of this `name`, such as `model`, of each run that `resume` may continue, from the newest.
    pub fn sections_to_resume(&self, name: &str) -> Result<Vec<Value>> {
        let configs = configs_to_resume(self.config)?;
        Ok(configs.into_iter().map(|mut config| config[name].take()).collect())
    }

    /// What the model has been trained on so far. Without a checkpoint or `weights`, the model is `pretrained`.
    pub fn seen(&self, pretrained: Option<&Path>) -> Result<Seen> {
        if self.trained_on.is_some() {
            return self.run_dir.map_or(Ok(Seen::default()), Seen::of_run);
        }
        // A run that is resumed may have outlived the weights that it started from.
        let is_there = |weights: &&Path| {
            Pretrained::open(weights).and_then(|source| source.has_weights()).unwrap_or(false)
        };
        let runs = versions(self.root_dir()).into_iter().map(|version| version.dir);
        let weights = self.weights.or(pretrained).filter(is_there);
        weights.map_or(Ok(Seen::default()), |weights| Seen::of_export(weights, runs))
    }

    fn is_assigned(&self, key: &str) -> bool {
        key.split('.').try_fold(self.given_hparams, |value, key| value.get(key)).is_some()
    }
}

/// [`main`] with configurations that are built in, or with a model and data that depend on each other.
#[must_use]
pub struct Cli<M: LightningModule, D> {
    defaults: TrainerBuilder,
    base: &'static str,
    presets: Vec<(&'static str, &'static str)>,
    link: Link<M, D>,
}

/// The sections in the order in which they are resolved: the optimizers' defaults need the model.
fn section_of(assignment: &Assignment) -> usize {
    match assignment.path[0].as_str() {
        "model" => 0,
        "data" => 1,
        "predictions" => 2,
        key if key == "optimizers" || OptimizerConfig::KEYS.contains(&key) => 3,
        _ => 4,
    }
}

/// What the command line says of the optimizers. Their defaults depend on hyperparameters, which a link may change.
struct OptimizerKeys {
    /// The program's own, in place of the module's.
    defaults: Option<Optimizers>,
    assignments: Vec<Assignment>,
    all: Value,
}

impl OptimizerKeys {
    fn resolve<M: LightningModule>(&self, hparams: &M::Config) -> Result<Optimizers> {
        let optimizers = self.defaults.clone().unwrap_or_else(|| M::configure_optimizers(hparams));
        let assignments = self.assignments.iter().cloned();
        let for_each_optimizer: Vec<_> =
            assignments.flat_map(|one| one.for_each_optimizer(optimizers.0.len())).collect();
        resolve(Some("optimizers"), &optimizers, &for_each_optimizer, &self.all)
    }
}

impl<M: LightningModule<Config: Default>, D: DataConfig<Batch = M::Batch>> Cli<M, D> {
    /// A command line that starts from `defaults`.
    pub fn new(defaults: TrainerBuilder) -> Self {
        Self { defaults, base: "", presets: Vec::new(), link: |_, _, _| Ok(()) }
    }

    /// Applies this YAML before the arguments.
    pub fn base(self, yaml: &'static str) -> Self {
        Self { base: yaml, ..self }
    }

    /// Lets `--config NAME` stand for this YAML.
    pub fn preset(mut self, name: &'static str, yaml: &'static str) -> Self {
        self.presets.push((name, yaml));
        self
    }

    /// Calls `link` once both sections are read: to give the model its number of classes, say.
    pub fn link(self, link: Link<M, D>) -> Self {
        Self { link, ..self }
    }

    /// Runs what the process's arguments ask for, and prints the result.
    pub fn main(self) -> ExitCode {
        let presets: Vec<_> = self.presets.iter().map(|(name, _)| *name).collect();
        let program = self.parse(std::env::args_os().skip(1));
        let output = program.and_then(|mut program| program.output(&presets));
        exit_code(output.map(|text| {
            // A reader that has gone away, as `head` does, is no failure.
            let line = text.strip_suffix('\n').unwrap_or(&text);
            let _ = console::is_speaker().then(|| writeln!(std::io::stdout(), "{line}"));
        }))
    }

    /// Reads `arguments`, without the program's name.
    pub fn parse(
        self,
        arguments: impl IntoIterator<Item: Into<OsString>>,
    ) -> Result<Program<M, D>> {
        let Self { defaults, base, presets, link } = self;
        let Arguments { command, assignments: given, config_files } =
            Arguments::parse(arguments.into_iter().map(Into::into), &presets)?;
        let base = yaml::read_text("the defaults", base)?;
        let given_keys: Vec<_> = given
            .iter()
            .filter(|assignment| section_of(assignment) == 0)
            .flat_map(Assignment::paths)
            .map(|path| path[1..].to_vec())
            .collect();
        let is_checkpoint_given = given.iter().any(|assignment| assignment.path[0] == "checkpoint");
        let assignments = [base, given].concat();
        let mut sections: [Vec<Assignment>; 5] = Default::default();
        assignments
            .into_iter()
            .for_each(|assignment| sections[section_of(&assignment)].push(assignment));
        let [for_model, for_data, for_predictions, for_optimizers, for_trainer] = sections;

        let (hparams, data, predictions) =
            (M::Config::default(), D::default(), PathBuf::from("predictions.csv"));
        let mut all = defaults
            .whole(&json::to_value(&hparams)?, Some(&defaults.optimizers_for::<M>(&hparams)))?;
        (all["data"], all["predictions"]) = (json::to_value(&data)?, json!(predictions));

        let hparams = resolve(Some("model"), &hparams, &for_model, &all)?;
        let data = resolve(Some("data"), &data, &for_data, &all)?;
        let predictions = resolve(Some("predictions"), &predictions, &for_predictions, &all)?;
        let optimizer_keys = OptimizerKeys {
            defaults: defaults.optimizers.clone(),
            assignments: for_optimizers,
            all: all.clone(),
        };
        let optimizers = optimizer_keys.resolve::<M>(&hparams)?;
        let mut config = resolve(None, &defaults, &for_trainer, &all)?;
        config.optimizers = Some(optimizers);
        config.data = Some(json::redacted(&json::to_value(&data)?));
        config.resources = defaults.resources;
        config.local_data_keys = data.local_keys();
        config.modernise_data = Some(json::modernise::<D>);
        config.config_files = config_files;
        // Turning checkpoints off contradicts only the user's own settings for them, not the program's.
        if !config.trainer.enable_checkpointing && !is_checkpoint_given {
            config.checkpoint = ModelCheckpoint::new();
        }

        let mut given_hparams = json::to_value(&hparams)?;
        json::retain_paths(
            &mut given_hparams,
            &given_keys.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        );
        Ok(Program {
            command,
            trainer: config.build()?,
            hparams,
            data,
            predictions,
            given_hparams,
            optimizer_keys,
            link,
        })
    }
}
