//! What is written for other programs to use.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::Pretrained;
use crate::checkpoint::{self, Tensors};
use crate::nn::lora;
use crate::{Error, Result, files};

pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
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
}

impl Export {
    /// Adds `value` to the metadata, as JSON.
    pub fn record(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.metadata.insert(key.into(), serde_json::to_string(value).map_err(Error::other)?);
        Ok(())
    }

    /// Adds a file. The export is then a folder, with the weights in `model.safetensors`.
    pub fn add_file(&mut self, name: impl Into<PathBuf>, content: impl Into<Vec<u8>>) {
        self.files.insert(name.into(), content.into());
    }

    /// [`Self::add_file`] for those of `names` that `source` has: a tokenizer's, say.
    pub fn copy_files(&mut self, source: &Pretrained, names: &[&str]) -> Result<()> {
        for name in names {
            if let Some(path) = source.find(name)? {
                self.add_file(name, std::fs::read(&path).map_err(Error::io("read", &path))?);
            }
        }
        Ok(())
    }

    /// An export with the metadata that all have.
    pub(crate) fn describing(
        module: &str,
        hparams: &Value,
        class_names: &[String],
    ) -> Result<Self> {
        let mut export = Self::default();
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

    pub(crate) fn check_writable(&self, path: &Path) -> Result<()> {
        files::check_writable(&self.weights_path(path))
    }

    /// Any LoRA adapters are merged, so that the result needs none of our code.
    pub(crate) fn write(
        &self,
        path: &Path,
        mut weights: Tensors,
        dtype_of: impl Fn(&str) -> Option<candle_core::DType>,
    ) -> Result<()> {
        lora::merge(&mut weights)?;
        for (name, tensor) in &mut weights {
            if let Some(dtype) = dtype_of(name) {
                *tensor = tensor.to_dtype(dtype)?;
            }
        }
        checkpoint::file::write_plain(&self.weights_path(path), self.metadata.clone(), &weights)?;
        self.files.iter().try_for_each(|(name, content)| {
            files::write_atomically(&path.join(name), |file| file.write_all(content))
        })
    }
}
