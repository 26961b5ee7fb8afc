//! Holding all that a run will write against what it reads, before any of it is written.
//!
//! Not every input can be known, such as a file that a module opens by itself. So each output also
//! replaces only an earlier one of its kind.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::callbacks::Callback;
use crate::checkpoint::file::read_header;
use crate::data::FileSet;
use crate::model::Model;
use crate::module::LightningModule;
use crate::trainer::config::TrainerBuilder;
use crate::weights::Pretrained;
use crate::{Error, Result, ensure_config, files, json};

const EXPORT: &str = "export";

/// A file or a folder, under the one spelling that all paths to it share.
struct Use {
    /// The key that names it.
    key: String,
    path: PathBuf,
}

#[derive(Default)]
struct Uses(Vec<Use>);

impl Uses {
    fn add(&mut self, key: &str, paths: impl IntoIterator<Item: AsRef<Path>>) {
        let real = paths.into_iter().filter_map(|path| files::real_path(path.as_ref()));
        self.0.extend(real.map(|path| Use { key: key.into(), path }));
    }

    /// Adds each text in a section of the configuration that names a file, a folder or a set of files. `read` reads the
    /// section as its type.
    fn add_named(&mut self, name: &str, section: &Value, read: fn(&Value) -> Option<Value>) {
        // A choice such as `arch: mlp` is no path, even if an export has that name too.
        let is_choice = |key: &str| {
            let mut changed = section.clone();
            if let Some(text) = json::at_key(&mut changed, key) {
                *text = "any other text".into();
            }
            read(&changed).is_none() && read(section).is_some()
        };
        for (key, text) in json::texts(section) {
            // These folders hold all sorts of files, and may hold outputs too.
            let is_shared = key == "dir" && name == "data" || key.ends_with("dirpath");
            if !is_shared && Path::new(text).exists() && !is_choice(&key) {
                self.add(&json::join(name, &key), [text]);
            }
        }
        for (key, _) in json::leaves(section) {
            if let Some(set) = FileSet::at_key(section, &key, read) {
                self.add(&json::join(name, &key), set.paths().unwrap_or_default());
            }
        }
    }

    fn find(&self, path: &Path) -> Option<&Use> {
        self.0.iter().find(|known| known.path == path)
    }
}

/// Whether the export takes the place of the weights at `source`.
pub(super) fn is_tuned_in_place(config: &TrainerBuilder, source: &Path) -> bool {
    let export = config.export.as_deref().and_then(files::real_path);
    export.zip(files::real_path(source)).is_some_and(|(export, source)| {
        source == export || (source.is_file() && source.parent() == Some(&export))
    })
}

/// Refuses outputs that would replace each other, an input or a checkpoint. Only an export may replace
/// the model that the run started from, since that is how one is tuned in place.
pub(super) fn check_paths<M: LightningModule>(
    config: &TrainerBuilder,
    model: &Model<M>,
    export: &[PathBuf],
) -> Result<()> {
    let mut outputs = Uses::default();
    outputs.add(EXPORT, export);
    outputs.add("summary", &config.summary);
    outputs.add("predictions", &config.predictions);
    if outputs.0.is_empty() {
        return Ok(());
    }

    let mut inputs = Uses::default();
    inputs.add("the configuration", &config.config_files);
    let data = config.data.clone().unwrap_or_default();
    inputs.add_named("data", &data, config.modernise_data.unwrap_or(|_| None));
    let callbacks = json::to_value(&config.trainer.callbacks)?;
    inputs.add_named("trainer.callbacks", &callbacks, json::modernise::<Vec<Box<dyn Callback>>>);
    let frozen_source = model.frozen.source.iter().filter(|_| !model.frozen.tensors.is_empty());
    inputs.add(
        "the source of the frozen weights, which checkpoints refer to",
        frozen_source.flat_map(|source| Pretrained::local_files(source)),
    );
    let origin = model.origin.as_ref().map(|weights| weights.source());
    let is_in_place = origin.is_some_and(|source| is_tuned_in_place(config, source));
    let mut model_files = Uses::default();
    model_files.add("the model", origin.into_iter().flat_map(Pretrained::local_files));
    model_files.add_named("model", &model.hparams, json::modernise::<M::Config>);

    for (index, Use { key, path }) in outputs.0.iter().enumerate() {
        let clash = outputs.0[..index].iter().find(|earlier| {
            // Other outputs may lie in an export's folder, but no file can be a folder too.
            let is_folder = earlier.key == EXPORT && export.len() > 1;
            let is_inside = !is_folder && path.starts_with(&earlier.path);
            earlier.key != *key && (is_inside || earlier.path.starts_with(path))
        });
        if let Some(earlier) = clash {
            return Err(Error::Config(format!(
                "{} and {key} would both write {path:?}",
                earlier.key
            )));
        }
        let of_model = model_files.find(path).filter(|_| key != EXPORT || !is_in_place);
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

/// Refuses a file at `path` unless it `is_earlier` output of the same `key`.
pub(super) fn check_replaceable(
    key: &str,
    path: &Path,
    is_earlier: fn(&Path) -> bool,
) -> Result<()> {
    ensure_config!(
        !files::would_replace(path) || is_earlier(path),
        "{path:?} is no earlier file of {key}, and would be overwritten; remove it, or choose another {key}"
    );
    files::check_writable(path)
}
