//! What is written for other programs to use.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use candle_core::DType;
use serde::Serialize;
use serde_json::Value;

use super::{Pretrained, Weights};
use crate::checkpoint::{self, Tensors};
use crate::nn::lora;
use crate::{Error, Result, console, files};

pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
pub(super) const CONFIG_FILE: &str = "config.json";
pub(super) const CARRIED_KEY: &str = "carried_over";
pub(super) const CLASS_NAMES_KEY: &str = "class_names";
pub(super) const MODULE_KEY: &str = "module";
pub(super) const HPARAMS_KEY: &str = "hparams";

/// What goes with the exported weights, for a module's `on_export` to add to.
///
/// The safetensors metadata always has the `module`, its `hparams` and any `class_names`, as JSON.
#[derive(Debug, Default)]
pub struct Export {
    metadata: BTreeMap<String, String>,
    files: BTreeMap<PathBuf, Vec<u8>>,
    /// Whether `config.json` is that of the published model, and so describes all of its layers.
    has_published_config: bool,
    /// The weights that the model started from.
    origin: Option<Weights>,
    /// The layers whose adapters cannot be merged.
    unmerged: BTreeSet<String>,
}

impl Export {
    /// Adds `value` to the metadata, as JSON.
    pub fn record(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.metadata.insert(key.into(), serde_json::to_string(value).map_err(Error::other)?);
        Ok(())
    }

    /// Adds a file. The export is then a folder, with the weights in `model.safetensors`.
    pub fn add_file(&mut self, name: impl Into<PathBuf>, content: impl Into<Vec<u8>>) {
        let name = name.into();
        self.has_published_config &= name != Path::new(CONFIG_FILE);
        self.files.insert(name, content.into());
    }

    /// [`Self::add_file`] for those of `names` that `source` has: a tokenizer's, say. With its
    /// `config.json`, the export also gets the layers that the model left [unused](Weights::unused).
    pub fn copy_files(&mut self, source: &Pretrained, names: &[&str]) -> Result<()> {
        for name in names {
            if let Some(path) = source.find(name)? {
                self.add_file(name, std::fs::read(&path).map_err(Error::io("read", &path))?);
                self.has_published_config |= *name == CONFIG_FILE;
            }
        }
        Ok(())
    }

    /// An export with the metadata that all have.
    pub(crate) fn describing(
        module: &str,
        hparams: &Value,
        class_names: &[String],
        origin: Option<Weights>,
        unmerged: BTreeSet<String>,
    ) -> Result<Self> {
        let mut export = Self { origin, unmerged, ..Self::default() };
        export.metadata.insert(MODULE_KEY.into(), module.into());
        export.record(HPARAMS_KEY, hparams)?;
        if !class_names.is_empty() {
            export.record(CLASS_NAMES_KEY, &class_names)?;
        }
        Ok(export)
    }

    fn weights_path(&self, path: &Path) -> PathBuf {
        if self.files.is_empty() { path.to_owned() } else { path.join(WEIGHTS_FILE) }
    }

    /// All the files of an export to `path`.
    pub(crate) fn paths(&self, path: &Path) -> Vec<PathBuf> {
        let others = self.files.keys().map(|name| path.join(name));
        others.chain([self.weights_path(path)]).collect()
    }

    pub(crate) fn check_writable(&self, path: &Path) -> Result<()> {
        files::check_writable(&self.weights_path(path))
    }

    pub(crate) fn warn_of_unmerged_adapters(&self) {
        for layer in &self.unmerged {
            console::warn(format_args!(
                "the weight under {layer}lora_A is also used elsewhere, as a tied head's is, so the export keeps that \
                 adapter unmerged; only this module can load it"
            ));
        }
    }

    /// LoRA adapters are merged where they can be, so that the result needs none of our code.
    pub(crate) fn write(
        &self,
        path: &Path,
        mut weights: Tensors,
        dtype_of: impl Fn(&str) -> Option<DType>,
    ) -> Result<()> {
        lora::merge_except(&mut weights, &self.unmerged)?;
        for (name, tensor) in &mut weights {
            if let Some(dtype) = dtype_of(name) {
                *tensor = tensor.to_dtype(dtype)?;
            }
        }
        let largest = weights.values().max_by_key(|tensor| tensor.elem_count());
        let dtype = largest.map_or(DType::F32, |tensor| tensor.dtype());
        let mut metadata = self.metadata.clone();
        let carried = self.carry_over(&mut weights, dtype)?;
        if !carried.is_empty() {
            metadata.insert(CARRIED_KEY.into(), Value::from(carried).to_string());
        }
        if self.files.is_empty() {
            return checkpoint::file::write_plain(path, metadata, &weights);
        }
        files::write_folder(path, |folder| {
            for (name, content) in &self.files {
                let retyped =
                    (name == Path::new(CONFIG_FILE)).then(|| with_dtype(content, dtype)).flatten();
                let content = retyped.as_ref().unwrap_or(content);
                files::write_atomically(&folder.join(name), |file| file.write_all(content))?;
            }
            checkpoint::file::write_plain(&folder.join(WEIGHTS_FILE), metadata, &weights)
        })
    }

    /// Adds the layers that the published configuration has and the model has not. Returns their names.
    fn carry_over(&self, weights: &mut Tensors, dtype: DType) -> Result<Vec<String>> {
        let Some(origin) = self.origin.as_ref().filter(|_| self.has_published_config) else {
            return Ok(Vec::new());
        };
        // Hours of training are not given up for these.
        let unused = origin.read_unused().unwrap_or_else(|error| {
            console::warn(format_args!(
                "the export lacks the layers that the model left unused: {error}"
            ));
            Tensors::new()
        });
        let mut names = Vec::new();
        for (name, tensor) in unused {
            if !weights.contains_key(&name) {
                let tensor =
                    if tensor.dtype().is_float() { tensor.to_dtype(dtype)? } else { tensor };
                weights.insert(name.clone(), tensor);
                names.push(name);
            }
        }
        Ok(names)
    }
}

/// A `config.json` that names the type of these weights, if it names another. `transformers` would
/// convert them to that as it loads them.
fn with_dtype(config: &[u8], dtype: DType) -> Option<Vec<u8>> {
    let name = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::F64 => "float64",
        _ => "float32",
    };
    let mut config: Value = serde_json::from_slice(config).ok()?;
    let mut has_changed = false;
    for key in ["dtype", "torch_dtype"] {
        if let Some(named) = config.get_mut(key).filter(|named| **named != name) {
            *named = name.into();
            has_changed = true;
        }
    }
    has_changed.then(|| format!("{config:#}\n").into_bytes())
}
