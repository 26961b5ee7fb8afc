//! The files that a run leaves at its end.

use std::collections::HashSet;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use candle_core::DType;
use serde_json::{Map, Value};

use super::paths::{check_paths, check_replaceable};
use crate::checkpoint::{Archive, WEIGHTS};
use crate::data::DataModule;
use crate::model::Model;
use crate::module::LightningModule;
use crate::nn::ParamStore;
use crate::nn::internal::lora;
use crate::nn::precision::Half;
use crate::nn::sharding::Access;
use crate::run::versions;
use crate::tensors::{DeferredTensors, constants_of, take_group, weights_of};
use crate::trainer::config::{Layout, TrainerBuilder};
use crate::trainer::report::{Report, predictions};
use crate::values::{ExportDtype, ExportFrom, Resume};
use crate::weights::Export;
use crate::{Error, Result, console, ensure_config, files};

/// The `export` and the `summary`. All outputs are checked before the work, so that none of it is lost.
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
        let mut export = None;
        if let Some(path) = &config.export {
            let mut content = model.start_export(path, config.export_as)?;
            data.on_export(&mut content)?;
            export = Some((path, content));
        }
        let exported = export.as_ref().map(|(path, content)| content.paths(path));
        check_paths(config, model, &exported.unwrap_or_default())?;
        if let Some(path) = &config.summary {
            check_replaceable("summary", path, is_summary)?;
        }
        if let Some(path) = &config.predictions {
            check_replaceable("predictions", path, predictions::is_earlier)?;
        }
        if is_fitting && config.trainer.enable_checkpointing {
            remove_abandoned_files(&config.trainer.root_dir);
        }

        let mut outputs = Self { export: None, summary: config.summary.clone() };
        let Some((path, mut content)) = export else { return Ok(outputs) };
        if config.trainer.is_trial() {
            console::info(format_args!("A trial leaves {path:?} as it is."));
            return Ok(outputs);
        }
        let wants_best = config.export_from == ExportFrom::Best;
        ensure_config!(
            is_fitting || !wants_best || config.resume == Some(Resume::Best),
            "outside `fit`, export_from=best needs resume=best; or give export=null and export_from=last"
        );
        model.prepare_export(&mut content, path)?;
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
            // Something may have been put there during the run.
            check_replaceable("summary", &path, is_summary)?;
            files::write_text(&path, &format!("{:#}\n", report.summary()))?;
        }
        Ok(())
    }
}

fn is_summary(path: &Path) -> bool {
    let read = |file| serde_json::from_reader::<_, Map<String, Value>>(BufReader::new(file)).ok();
    let keys = File::open(path).ok().and_then(read).unwrap_or_default();
    keys.contains_key("global_step") && keys.contains_key("samples_per_s")
}

/// A run that was killed before it had a checkpoint is never resumed, so no one else tidies its folder.
fn remove_abandoned_files(root: &Path) {
    for run in versions(root) {
        files::remove_abandoned_files(&run.dir);
        files::remove_abandoned_files(&run.dir.join("checkpoints"));
    }
}

impl PlannedExport {
    fn write(mut self, store: &ParamStore, report: &Report) -> Result<()> {
        self.content.keep_unmerged(lora::unmergeable_layers(store))?;
        let weights =
            if self.takes_best_checkpoint { best_weights(report)? } else { weights_of(store) };
        // Buffers stay in f32 whatever the precision.
        let buffers: HashSet<_> = store.buffers(0).into_iter().map(|(name, _)| name).collect();
        let dtype_of = |name: &str| self.dtype.filter(|_| !buffers.contains(name));
        let write = || self.content.write(&self.path, weights, constants_of(store), dtype_of);
        store.leased(Access::Read, write)?
    }
}

fn best_weights(report: &Report) -> Result<DeferredTensors> {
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
    Ok(take_group(&mut Archive::open(path)?.tensors, WEIGHTS))
}
