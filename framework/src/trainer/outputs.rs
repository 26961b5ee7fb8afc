//! The weights that a run starts from, and the files that it leaves at its end.

use std::collections::HashSet;

use super::numerics::Numerics;
use super::plan::any_of;
use super::{ExportFrom, Report, Resume, Trainer, TrainerBuilder};
use crate::callbacks::ModelCheckpoint;
use crate::model::weights_of;
use crate::nn::ParamStore;
use crate::weights::{Export, Pretrained, Weights};
use crate::{Error, LightningModule, Model, Result, console, ensure_config, files};

impl TrainerBuilder {
    pub(super) fn validate_export(&self) -> Result<()> {
        let mut checkpoints =
            any_of::<ModelCheckpoint>(&self.trainer.callbacks).chain([&self.checkpoint]);
        ensure_config!(
            self.export_from == ExportFrom::Last
                || (self.export.is_some()
                    && checkpoints.any(|checkpoint| checkpoint.monitor.is_some())),
            "export_from=best needs an `export` to write, and a checkpoint.monitor to say which is best"
        );
        Ok(())
    }
}

impl Trainer {
    /// A new model, with the `weights` or else the module's own choice of them.
    pub(crate) fn initial_model<M: LightningModule>(
        &self,
        hparams: &M::Config,
        seed: u64,
    ) -> Result<Model<M>> {
        let (config, store) = (&self.config, self.config.new_store(seed)?);
        let chosen = config
            .weights
            .as_ref()
            .map_or_else(|| M::pretrained(hparams), |source| Ok(Some(Weights::new(source))));
        let Some(weights) = chosen? else {
            ensure_config!(
                config.rename_weights.is_empty(),
                "rename_weights is given, but no weights are"
            );
            return Model::build(hparams, store);
        };
        let renamed = config
            .rename_weights
            .iter()
            .fold(weights, |weights, (prefix, replacement)| weights.rename(prefix, replacement));
        renamed.fresh(&config.fresh_layers).unused(&config.unused_weights).load(
            hparams,
            store,
            &config.instances()?,
        )
    }

    /// Checks before the work that its results can be written.
    pub(super) fn plan_outputs<M: LightningModule>(
        &self,
        model: &Model<M>,
        is_fitting: bool,
    ) -> Result<Option<Export>> {
        if !self.config.instances()?.is_first() {
            return Ok(None);
        }
        self.config.summary.iter().try_for_each(|path| files::check_writable(path))?;
        let Some(path) = &self.config.export else { return Ok(None) };
        if self.config.trainer.is_trial() {
            console::info(format_args!("A trial leaves {path:?} as it is."));
            return Ok(None);
        }
        ensure_config!(
            is_fitting
                || self.config.export_from == ExportFrom::Last
                || matches!(self.config.resume, Some(Resume::Best)),
            "outside `fit`, export_from=best needs resume=best; or give export=null and export_from=last"
        );
        let export = Export::of(model)?;
        export.check_writable(path).map(|()| Some(export))
    }

    pub(super) fn write_outputs(
        &self,
        export: Option<Export>,
        store: &ParamStore,
        (report, is_fitting): (&Report, bool),
    ) -> Result<()> {
        if let Some((export, path)) = export.zip(self.config.export.as_ref()) {
            let weights =
                match (self.config.export_from, &report.best_model_path, report.best_model_score) {
                    (ExportFrom::Best, Some(best), Some(_)) => {
                        console::info(format_args!("Exporting the weights of {best:?}"));
                        Pretrained::open(best)?.tensors()?
                    }
                    (ExportFrom::Best, ..) if is_fitting => {
                        return Err(Error::Config(
                            "export_from=best, but this run has ranked no checkpoint".into(),
                        ));
                    }
                    _ => weights_of(store),
                };
            let (format, parameters) = (Numerics::new(&self.config)?.weights, store.parameters());
            let parameters: HashSet<_> =
                parameters.iter().map(|parameter| parameter.name()).collect();
            export.write(path, weights, |name| {
                format.filter(|_| parameters.contains(name)).map(|format| format.dtype())
            })?;
        }
        let is_first = self.config.instances()?.is_first();
        self.config
            .summary
            .iter()
            .filter(|_| is_first)
            .try_for_each(|path| files::write_text(path, &format!("{:#}\n", report.summary())))
    }
}
