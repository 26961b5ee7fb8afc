//! A command line that has been read, and running it.

use std::io::IsTerminal;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Command, DataConfig, Invocation, Link, OptimizerKeys, help};
use crate::checkpoint::file::read_header;
use crate::checkpoint::{Archive, Header};
use crate::json::{Keys, abridged};
use crate::run::find_folder;
use crate::trainer::{
    Layout, Report, find_checkpoint, hparams_to_evaluate, initial_model, origin_for_export,
};
use crate::weights::{Places, Pretrained};
use crate::{Error, LightningModule, Model, Result, Trainer, console, ensure_config, json};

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
    pub(super) predictions: PathBuf,
    /// The hyperparameters that were given and not defaults.
    pub(super) given_hparams: Value,
    pub(super) optimizer_keys: OptimizerKeys,
    pub(super) link: Link<M, D>,
}

impl<M: LightningModule<Config: Default>, D: DataConfig<Batch = M::Batch>> Program<M, D> {
    /// The resolved configuration.
    pub fn config(&self) -> Result<Value> {
        let config = &self.trainer.config;
        let mut whole =
            config.whole(&json::to_value(&self.hparams)?, config.optimizers.as_ref())?;
        whole["predictions"] = json::to_value(&self.predictions)?;
        Ok(whole)
    }

    /// Fits, validates, tests or predicts. Asked for help or the configuration, it returns `None`.
    pub fn run(&mut self) -> Result<Option<Report>> {
        if matches!(self.command, Command::Help | Command::PrintConfig) {
            return Ok(None);
        }
        self.protect_export()?;
        // A link may replace these hyperparameters with others that depend on them.
        let places =
            Places::named_in(&self.given_hparams).and(self.trainer.config.weights.as_ref());
        places.provide(|| self.run_command()).map(Some)
    }

    fn run_command(&mut self) -> Result<Report> {
        if self.command == Command::Fit {
            let unlinked = json::to_value(&self.optimizer_keys.resolve::<M>(&self.hparams)?)?;
            self.link_sections(false, None)?;
            // The program may have put others in their place.
            let optimizers = &mut self.trainer.config.optimizers;
            if json::to_value(optimizers)? == unlinked {
                *optimizers = Some(self.optimizer_keys.resolve::<M>(&self.hparams)?);
            }
            return Ok(self.trainer.fit::<M>(&self.hparams, &self.data)?.report);
        }
        let resources = self.trainer.config.resources.clone();
        let model = resources.provide(|| self.trained_model())?;
        let Self { trainer, data, .. } = &*self;
        match self.command {
            Command::Validate => trainer.validate(&model, data),
            Command::Test => trainer.test(&model, data),
            _ => trainer.predict_to_file(&model, data, &self.predictions),
        }
    }

    fn link_sections(
        &mut self,
        are_hparams_saved: bool,
        checkpoint: Option<&Archive>,
    ) -> Result<()> {
        let config = &self.trainer.config;
        let weights = config.weights.as_deref().filter(|_| checkpoint.is_none());
        let header_of_weights = weights.and_then(|path| read_header(path).ok().flatten());
        let run = match checkpoint {
            Some(checkpoint) => Some((checkpoint.path.as_path(), &checkpoint.header)),
            None => weights.zip(header_of_weights.as_ref()),
        };
        let run_dir =
            run.and_then(|(path, header)| find_folder(&config.trainer.root_dir, path, &header.run));
        let invocation = Invocation {
            command: self.command,
            weights: config.weights.as_deref(),
            run_dir: run_dir.as_deref(),
            is_from_checkpoint: checkpoint.is_some(),
            trained_on: run.map(|(_, header)| &header.config["data"]),
            config,
            given_hparams: &self.given_hparams,
            are_hparams_saved,
        };
        (self.link)(&mut self.hparams, &mut self.data, invocation)?;
        self.record_filled_keys()
    }

    /// A link may fill in a local key of the `data` section that was left empty. The run's configuration gets it, so
    /// that later runs can find it there.
    fn record_filled_keys(&mut self) -> Result<()> {
        let linked = json::to_value(&self.data)?;
        let Some(Value::Object(recorded)) = &mut self.trainer.config.data else { return Ok(()) };
        for &key in self.data.local_keys() {
            if let Some(empty @ Value::Null) = recorded.get_mut(key) {
                *empty = linked[key].clone();
            }
        }
        Ok(())
    }

    /// Refuses to replace an export with a model that was never trained.
    fn protect_export(&self) -> Result<()> {
        let config = &self.trainer.config;
        ensure_config!(
            self.command == Command::Fit
                || config.export.is_none()
                || config.resume.is_some()
                || config.weights.is_some(),
            "outside `fit`, `export` needs a trained model; give --resume or --weights, or else --export=null"
        );
        Ok(())
    }

    /// The model of `resume`, or else of `weights`, with the hyperparameters saved there.
    fn trained_model(&mut self) -> Result<Model<M>> {
        let config = &self.trainer.config;
        let layout = Layout::resolve(config)?;
        let hparams_for =
            |header: &Header| hparams_to_evaluate::<M>(config, header, &self.given_hparams);
        let objection = |header: &Header| {
            let other_module =
                json::differences(&header.recipe, &json!({ "module": M::name() }), Keys::OfSecond);
            other_module.or_else(|| hparams_for(header).err())
        };
        if let Some(checkpoint) = find_checkpoint(config, &layout.instances, objection)? {
            console::info(format_args!("Using {:?}", checkpoint.path));
            let hparams = layout.instances.from_first(|| Ok(hparams_for(&checkpoint.header)))?;
            let hparams = hparams.map_err(|changes| {
                Error::Config(format!("cannot use {:?}: {changes}", checkpoint.path))
            })?;
            self.hparams = Model::<M>::read_hparams(&checkpoint.path, &hparams)?;
            self.link_sections(true, Some(&checkpoint))?;
            let origin = origin_for_export::<M>(&self.trainer.config, &self.hparams, &checkpoint);
            let model = Model::from_checkpoint(
                &self.hparams,
                checkpoint,
                layout.new_store(0)?,
                &layout.instances,
            )?;
            return Ok(Model { origin, ..model });
        }
        ensure_config!(
            config.resume.is_none(),
            "there is no checkpoint of this model under {:?}",
            config.trainer.root_dir
        );
        let recorded = || {
            config
                .weights
                .as_ref()
                .map_or(Ok(None), |source| Pretrained::open(source)?.hparams_of(M::name()))
        };
        let mut recorded = layout.instances.from_first(recorded)?;
        if let Some(hparams) = &mut recorded {
            json::merge(hparams, &self.given_hparams);
            self.hparams = json::from_value(hparams)?;
        }
        self.link_sections(recorded.is_some(), None)?;
        let model =
            initial_model(&self.trainer.config, &layout, &self.hparams, layout.draw_seed()?)?;
        require_trained(&model)?;
        Ok(model)
    }

    /// Runs the command, and returns what it has to say on standard output.
    pub(super) fn output(&mut self, presets: &[&str]) -> Result<String> {
        let Some(report) = self.run()? else {
            return if self.command == Command::Help {
                Ok(help::text(&self.config()?, presets))
            } else {
                json::to_yaml(&self.config()?)
            };
        };
        let (updates, speed) =
            (counted(report.global_step, "update"), console::rate(report.samples_per_s));
        let mut lines = vec![report.metrics.to_string()];
        match self.command {
            Command::Fit if report.samples_per_s == 0. && report.global_step > 0 => {
                lines.push(format!("The run had already finished, after {updates}"));
            }
            Command::Fit => lines
                .push(format!("{updates} in {}, {speed} samples/s", counted(report.calls, "call"))),
            Command::Predict if !self.trainer.config.trainer.is_trial() => {
                lines.push(format!("Predictions: {}", self.predictions.display()));
            }
            _ => {}
        }
        lines.extend(report.log_dir.map(|dir| format!("Logs: {}", dir.display())));
        let status = lines.join("\n");
        let Some(text) = report.completion else {
            return Ok(console::escape_controls(status.trim_start(), &['\n']));
        };
        // Standard output has the answer alone, and a file or a pipe gets it unchanged.
        console::info(status.trim_start());
        let is_seen = std::io::stdout().is_terminal();
        Ok(if is_seen { console::escape_controls(&text, &['\n', '\t']) } else { text })
    }
}

/// Refuses a model whose answers would come from random weights.
fn require_trained<M>(model: &Model<M>) -> Result<()> {
    const REMEDY: &str = "give --resume=last, --resume=CHECKPOINT or --weights=EXPORT";
    let Some(weights) = &model.origin else {
        ensure_config!(model.store.parameters().is_empty(), "this model is untrained; {REMEDY}");
        return Ok(());
    };
    ensure_config!(
        weights.fresh_layers().is_empty(),
        "[{}] of this model would be untrained, and not from {:?}; {REMEDY}, with the classes that it was \
         trained for and without fresh_layers",
        abridged(weights.fresh_layers(), ", "),
        weights.source()
    );
    Ok(())
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
