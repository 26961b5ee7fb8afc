//! Holding all that a run will write against what it reads, before any of it is written.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::file::read_header;
use crate::data::DataModule;
use crate::model::Model;
use crate::module::LightningModule;
use crate::trainer::config::TrainerBuilder;
use crate::weights::{Export, Pretrained};
use crate::{Error, Result, ensure_config, files, json};

const EXPORT: &str = "export";

/// A file, under the one spelling that all paths to it share.
struct Use {
    /// The key that names it.
    key: String,
    path: PathBuf,
}

#[derive(Default)]
struct Uses(Vec<Use>);

impl Uses {
    fn add(&mut self, key: &str, path: &Path) {
        if let Some(path) = files::real_path(path) {
            self.0.push(Use { key: key.into(), path });
        }
    }

    /// Adds each text in a section of the configuration that names a file.
    fn add_named_files(&mut self, key: &str, section: &Value) {
        match section {
            Value::String(text) if Path::new(text).is_file() => self.add(key, Path::new(text)),
            Value::Array(items) => {
                for item in items {
                    self.add_named_files(key, item);
                }
            }
            Value::Object(entries) => {
                for (name, value) in entries {
                    self.add_named_files(&json::join(key, name), value);
                }
            }
            _ => {}
        }
    }

    fn find(&self, path: &Path) -> Option<&Use> {
        self.0.iter().find(|known| known.path == path)
    }
}

/// All of an export but the weights.
pub(super) fn start_export<M: LightningModule>(
    config: &TrainerBuilder,
    model: &Model<M>,
    data: &impl DataModule,
) -> Result<Export> {
    let mut export = model.start_export(config.export_as)?;
    data.on_export(&mut export)?;
    Ok(export)
}

/// Refuses outputs that would replace each other, an input or a checkpoint. Only an export may replace
/// the model that the run started from, since that is how one is tuned in place.
pub fn check_paths<M: LightningModule>(
    config: &TrainerBuilder,
    model: &Model<M>,
    data: &impl DataModule,
    predictions: Option<&Path>,
) -> Result<()> {
    let mut outputs = Uses::default();
    if let Some(path) = &config.export {
        for file in start_export(config, model, data)?.paths(path) {
            outputs.add(EXPORT, &file);
        }
    }
    for (key, path) in [("summary", config.summary.as_deref()), ("predictions", predictions)] {
        if let Some(path) = path {
            outputs.add(key, path);
        }
    }
    if outputs.0.is_empty() {
        return Ok(());
    }

    let mut inputs = Uses::default();
    inputs.add_named_files("data", &config.data.clone().unwrap_or_default());
    for path in &config.config_files {
        inputs.add("the configuration", path);
    }
    let frozen_source = model.frozen.source.iter().filter(|_| !model.frozen.tensors.is_empty());
    for path in frozen_source.flat_map(|source| Pretrained::local_files(source)) {
        inputs.add("the source of the frozen weights, which checkpoints refer to", &path);
    }
    let mut model_files = Uses::default();
    for path in model.origin.iter().flat_map(|weights| Pretrained::local_files(weights.source())) {
        model_files.add("the model", &path);
    }

    for (index, Use { key, path }) in outputs.0.iter().enumerate() {
        if let Some(earlier) = outputs.0[..index].iter().find(|earlier| earlier.path == *path) {
            ensure_config!(
                earlier.key == *key,
                "{} and {key} would both write {path:?}",
                earlier.key
            );
        }
        let of_model = model_files.find(path).filter(|_| key != EXPORT);
        if let Some(input) = inputs.find(path).or(of_model) {
            return Err(Error::Config(format!(
                "{path:?} is {}, and would be overwritten; choose another {key}",
                input.key
            )));
        }
        ensure_config!(
            !matches!(read_header(path), Ok(Some(_))),
            "{path:?} is a checkpoint, and would be overwritten; choose another {key}"
        );
    }
    Ok(())
}
