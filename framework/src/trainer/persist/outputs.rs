//! The weights that a run starts from, and the files that it leaves at its end.

use std::collections::HashSet;
use std::path::PathBuf;

use super::paths::{check_paths, start_export};
use candle_core::DType;

use crate::checkpoint::{Checkpoint, WEIGHTS};
use crate::data::DataModule;
use crate::model::{Model, constants_of, weights_of};
use crate::module::LightningModule;
use crate::nn::ParamStore;
use crate::nn::precision::Half;
use crate::tensors::{Tensors, take_group};
use crate::trainer::config::{Layout, TrainerBuilder};
use crate::trainer::report::Report;
use crate::values::{ExportDtype, ExportFrom, Resume};
use crate::weights::{Export, Weights};
use crate::{Error, Result, console, ensure_config, files};

/// The configured `weights` or else the module's own choice of them, with the configured rules.
fn chosen_weights<M: LightningModule>(
    config: &TrainerBuilder,
    hparams: &M::Config,
) -> Result<Option<Weights>> {
    let chosen = match &config.weights {
        Some(source) => Some(Weights::in_place_of(source, || M::pretrained(hparams))?),
        None => M::pretrained(hparams)?,
    };
    Ok(chosen.map(|weights| with_rules(weights, config)))
}

fn with_rules(mut weights: Weights, config: &TrainerBuilder) -> Weights {
    for (prefix, replacement) in &config.rename_weights {
        weights = weights.rename(prefix, replacement);
    }
    weights.fresh(&config.fresh_layers).unused(&config.unused_weights)
}

/// What a model from a checkpoint once started from. Only an export needs it, and it may be gone.
pub(crate) fn origin_for_export<M: LightningModule>(
    config: &TrainerBuilder,
    hparams: &M::Config,
    saved: &Checkpoint,
) -> Option<Weights> {
    config.export.as_ref()?;
    if let Some(earlier) = &config.handover {
        return earlier.origin.clone();
    }
    if let Some(source) = saved.config()["weights"].as_str().filter(|_| config.weights.is_none()) {
        return chosen_weights::<M>(&config.clone().weights(source), hparams).ok()?;
    }
    chosen_weights::<M>(config, hparams).ok()?
}

/// A new model, with the [chosen weights](chosen_weights) if there are any.
pub(crate) fn initial_model<M: LightningModule>(
    config: &TrainerBuilder,
    layout: &Layout,
    hparams: &M::Config,
    seed: u64,
) -> Result<Model<M>> {
    let store = layout.new_store(seed);
    if let Some(earlier) = &config.handover {
        let rules = with_rules(Weights::new("the earlier model"), config);
        return Model::from_handover(hparams, earlier, &rules, store, &layout.instances);
    }
    if let Some(weights) = chosen_weights::<M>(config, hparams)? {
        return Model::from_weights(hparams, &weights, store, &layout.instances);
    }
    ensure_config!(config.rename_weights.is_empty(), "rename_weights is given, but no weights are");
    for (key, patterns) in
        [("fresh_layers", &config.fresh_layers), ("unused_weights", &config.unused_weights)]
    {
        if !patterns.is_empty() {
            console::warn_on_first_rank(format_args!(
                "{key} has no effect without weights to start from"
            ));
        }
    }
    Model::build(hparams, store)
}

/// The `export` and the `summary`, which are checked before the work so that none of it is lost.
#[derive(Default)]
pub struct PlannedOutputs {
    export: Option<PlannedExport>,
    summary: Option<PathBuf>,
}

struct PlannedExport {
    path: PathBuf,
    content: Export,
    /// Otherwise it takes the weights that the model has at the end.
    takes_best_checkpoint: bool,
    dtype: Option<DType>,
}

impl PlannedOutputs {
    pub fn new<M: LightningModule>(
        config: &TrainerBuilder,
        layout: &Layout,
        model: &Model<M>,
        data: &impl DataModule,
        is_fitting: bool,
    ) -> Result<Self> {
        if !layout.instances.is_first() {
            return Ok(Self::default());
        }
        check_paths(config, model, data, None)?;
        if let Some(path) = &config.summary {
            files::check_writable(path)?;
        }
        let mut outputs = Self { export: None, summary: config.summary.clone() };
        let Some(path) = &config.export else { return Ok(outputs) };
        if config.trainer.is_trial() {
            console::info(format_args!("A trial leaves {path:?} as it is."));
            return Ok(outputs);
        }
        let wants_best = config.export_from == ExportFrom::Best;
        ensure_config!(
            is_fitting || !wants_best || config.resume == Some(Resume::Best),
            "outside `fit`, export_from=best needs resume=best; or give export=null and export_from=last"
        );
        let content = start_export(config, model, data)?;
        content.check(path, &weights_of(&model.store))?;
        content.warn_of_unmerged_adapters();
        outputs.export = Some(PlannedExport {
            path: path.clone(),
            content,
            takes_best_checkpoint: is_fitting && wants_best,
            dtype: config
                .export_dtype
                .map(ExportDtype::dtype)
                .or(layout.numerics.weights.map(Half::dtype)),
        });
        Ok(outputs)
    }

    pub fn write(self, store: &ParamStore, report: &Report) -> Result<()> {
        if let Some(export) = self.export {
            export.write(store, report)?;
        }
        if let Some(path) = self.summary {
            files::write_text(&path, &format!("{:#}\n", report.summary()))?;
        }
        Ok(())
    }
}

impl PlannedExport {
    fn write(self, store: &ParamStore, report: &Report) -> Result<()> {
        let weights =
            if self.takes_best_checkpoint { best_weights(report)? } else { weights_of(store) };
        // Buffers stay in f32 whatever the precision.
        let buffers: HashSet<_> = store.buffers(0).into_iter().map(|(name, _)| name).collect();
        let dtype_of = |name: &str| self.dtype.filter(|_| !buffers.contains(name));
        self.content.write(&self.path, weights, constants_of(store), dtype_of)
    }
}

fn best_weights(report: &Report) -> Result<Tensors> {
    let Report {
        best_model_path: Some(path),
        best_model_score: Some(score),
        best_model_merit: Some(merit),
        ..
    } = report
    else {
        return Err(Error::Config(
            "export_from=best, but this run has ranked no checkpoint".into(),
        ));
    };
    console::info(format_args!("Exporting the weights of {path:?}, with {merit}, {score:.4}"));
    Ok(take_group(&mut Checkpoint::read(path)?.tensors, WEIGHTS))
}
