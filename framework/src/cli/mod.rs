//! A command line for any module and data module.
//!
//! ```text
//! PROGRAM [fit|validate|test|predict] [--config FILE]... [--section.key=VALUE]... [--print-config]
//! ```
//!
//! A whole `main` is `cli::main::<Classifier, Images>(Trainer::builder().max_epochs(1))`.

mod arguments;
mod help;
mod tree;
mod yaml;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use arguments::Arguments;
pub use arguments::Command;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tree::{Assignment, Tree};

use crate::checkpoint::Header;
use crate::data::DataModule;
use crate::optim::{OptimizerConfig, Optimizers};
use crate::trainer::Report;
use crate::{
    Error, LightningModule, Model, Result, Trainer, TrainerBuilder, console, ensure_config, json,
    module,
};

/// A data module whose fields are the `data` section.
pub trait DataConfig: DataModule + Serialize + DeserializeOwned + Default {}

impl<D: DataModule + Serialize + DeserializeOwned + Default> DataConfig for D {}

/// Runs what the process's arguments ask for, starting from `defaults`, and prints the result.
pub fn main<M, D>(defaults: TrainerBuilder) -> ExitCode
where
    M: LightningModule<Config: Default>,
    D: DataConfig<Batch = M::Batch>,
{
    let output = Program::<M, D>::parse(defaults, std::env::args_os().skip(1))
        .and_then(|program| program.output());
    match output {
        Ok(text) => {
            // A reader that has gone away, as `head` does, is no failure.
            let _ =
                console::is_speaker().then(|| writeln!(std::io::stdout(), "{}", text.trim_end()));
            ExitCode::SUCCESS
        }
        Err(error) => {
            console::error(&error);
            ExitCode::from(error.exit_code())
        }
    }
}

/// A command line that has been read and checked.
#[non_exhaustive]
pub struct Program<M: LightningModule, D> {
    /// What to do.
    pub command: Command,
    /// With the optimizers too.
    pub trainer: Trainer,
    /// The `model` section.
    pub hparams: M::Config,
    /// The `data` section.
    pub data: D,
    predictions: PathBuf,
    /// The hyperparameters that were given and not defaults.
    given_hparams: Value,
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

/// Applies assignments to a value that stands under `key`, or at the top level.
fn resolve<T: Serialize + DeserializeOwned>(
    key: Option<&str>,
    default: &T,
    assignments: &[Assignment],
    all: &Value,
) -> Result<T> {
    let mut tree = Tree::new(key, default, all)?;
    assignments.iter().try_for_each(|assignment| tree.apply(assignment))?;
    tree.finish()
}

impl<M: LightningModule<Config: Default>, D: DataConfig<Batch = M::Batch>> Program<M, D> {
    /// Reads `arguments`, without the program's name.
    pub fn parse(
        defaults: TrainerBuilder,
        arguments: impl IntoIterator<Item: Into<OsString>>,
    ) -> Result<Self> {
        let Arguments { command, assignments } =
            Arguments::parse(arguments.into_iter().map(Into::into))?;
        let mut sections: [Vec<Assignment>; 5] = Default::default();
        assignments
            .into_iter()
            .for_each(|assignment| sections[section_of(&assignment)].push(assignment));
        let [for_model, for_data, for_predictions, for_optimizers, for_trainer] = sections;

        let (hparams, data, predictions) =
            (M::Config::default(), D::default(), PathBuf::from("predictions.csv"));
        let optimizers_for = |hparams: &M::Config| {
            defaults.optimizers.clone().unwrap_or_else(|| M::configure_optimizers(hparams))
        };
        let mut all =
            defaults.whole(&json::to_value(&hparams)?, Some(&optimizers_for(&hparams)))?;
        (all["data"], all["predictions"]) = (json::to_value(&data)?, json!(predictions));

        let hparams = resolve(Some("model"), &hparams, &for_model, &all)?;
        let data = resolve(Some("data"), &data, &for_data, &all)?;
        let predictions = resolve(Some("predictions"), &predictions, &for_predictions, &all)?;
        let optimizers = optimizers_for(&hparams);
        let for_each_optimizer = for_optimizers
            .into_iter()
            .flat_map(|assignment| assignment.for_each_optimizer(optimizers.0.len()));
        let optimizers: Optimizers = resolve(
            Some("optimizers"),
            &optimizers,
            &for_each_optimizer.collect::<Vec<_>>(),
            &all,
        )?;
        let mut config = resolve(None, &defaults, &for_trainer, &all)?;
        (config.optimizers, config.data) = (Some(optimizers), Some(json::to_value(&data)?));

        let mut given_hparams = json::to_value(&hparams)?;
        if let Some(keys) = given_hparams.as_object_mut() {
            keys.retain(|key, _| {
                for_model
                    .iter()
                    .any(|assignment| assignment.path.get(1).is_none_or(|given| given == key))
            });
        }
        Ok(Self { command, trainer: config.build()?, hparams, data, predictions, given_hparams })
    }

    /// The resolved configuration.
    pub fn config(&self) -> Result<Value> {
        let config = &self.trainer.config;
        let mut whole =
            config.whole(&json::to_value(&self.hparams)?, config.optimizers.as_ref())?;
        whole["predictions"] = json::to_value(&self.predictions)?;
        Ok(whole)
    }

    /// Fits, validates, tests or predicts. Asked for help or the configuration, it returns `None`.
    pub fn run(&self) -> Result<Option<Report>> {
        let (trainer, data) = (&self.trainer, &self.data);
        Ok(Some(match self.command {
            Command::Fit => trainer.fit::<M>(&self.hparams, data)?.report,
            Command::Validate => trainer.validate(&self.trained_model()?, data)?,
            Command::Test => trainer.test(&self.trained_model()?, data)?,
            Command::Predict => {
                trainer.predict_to_file(&self.trained_model()?, data, &self.predictions)?
            }
            Command::Help | Command::PrintConfig => return Ok(None),
        }))
    }

    /// The model of `resume`, with the hyperparameters saved there, or else that of `weights`.
    fn trained_model(&self) -> Result<Model<M>> {
        let (config, given) = (&self.trainer.config, json!({ "model": self.given_hparams }));
        let changes = |header: &Header| json::differences(&header.config, &given);
        let other_module = |header: &Header| {
            json::differences(&header.recipe, &json!({ "module": module::name_of::<M>() }))
        };
        if let Some(checkpoint) =
            config.find_checkpoint(|header| other_module(header).or_else(|| changes(header)))?
        {
            console::info(format_args!("Using {:?}", checkpoint.path));
            return match changes(&checkpoint.header) {
                Some(changes) => {
                    Err(Error::Config(format!("cannot use {:?}: {changes}", checkpoint.path)))
                }
                None => Model::from_checkpoint(checkpoint, config.new_store(0)?),
            };
        }
        ensure_config!(
            config.resume.is_none(),
            "there is no checkpoint of this model under {:?}",
            config.trainer.root_dir
        );
        if config.weights.is_none() {
            console::warn(
                "this model is untrained; give --resume=last, --resume=CHECKPOINT or --weights=FILE",
            );
        }
        self.trainer.initial_model(&self.hparams, self.trainer.draw_seed()?)
    }

    /// Runs the command, and returns what it has to say on standard output.
    fn output(&self) -> Result<String> {
        let Some(report) = self.run()? else {
            return if self.command == Command::Help {
                Ok(help::text(&self.config()?))
            } else {
                json::to_yaml(&self.config()?)
            };
        };
        let speed = indicatif::HumanCount(report.samples_per_s as u64);
        let mut lines = vec![report.metrics.to_string()];
        match self.command {
            Command::Fit => lines.push(format!(
                "{} updates in {} calls, {speed} samples/s",
                report.global_step, report.calls
            )),
            Command::Predict => lines.push(format!("Predictions: {}", self.predictions.display())),
            _ => {}
        }
        lines.extend(report.log_dir.map(|dir| format!("Logs: {}", dir.display())));
        Ok(console::escape_controls(lines.join("\n").trim_start(), &['\n']))
    }
}
