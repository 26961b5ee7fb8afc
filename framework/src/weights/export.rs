//! What is written for other programs to use.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Pretrained, Weights, peft};
use crate::checkpoint::{self, Tensors};
use crate::nn::{frozen, lora};
use crate::tensors::hash_tensor;
use crate::values::ExportAs;
use crate::{Error, Result, console, ensure_config, files};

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
    /// Where its constants are from, which on the hub may be an older commit than `origin` now names.
    pub(crate) frozen_source: Option<PathBuf>,
    /// Files that must not be left over from an older export.
    exclusive_files: BTreeSet<PathBuf>,
    /// The layers whose adapters cannot be merged.
    unmerged: BTreeSet<String>,
    format: ExportAs,
    gguf_writer: Option<Writer>,
    /// What the module adds to an adapter's configuration.
    adapter_settings: Map<String, Value>,
}

type WriteWeights = dyn Fn(&Path, Tensors) -> Result<()> + Send + Sync;

struct Writer(Arc<WriteWeights>);

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Writer")
    }
}

impl Export {
    /// What the export is for.
    pub fn format(&self) -> ExportAs {
        self.format
    }

    /// Where the weights are that the model started from.
    pub fn source(&self) -> Option<&Path> {
        self.origin.as_ref().map(Weights::source)
    }

    /// Lets the module be exported as GGUF: `write` gets the path and the merged weights.
    pub fn write_gguf_with(
        &mut self,
        write: impl Fn(&Path, Tensors) -> Result<()> + Send + Sync + 'static,
    ) {
        self.gguf_writer = Some(Writer(Arc::new(write)));
    }

    /// Sets a key of `adapter_config.json`, such as `task_type`, for an export as an adapter.
    pub fn describe_adapter(&mut self, key: &str, value: impl Into<Value>) {
        self.adapter_settings.insert(key.into(), value.into());
    }

    /// Replaces the hyperparameters that are recorded, if the exported model needs others than the trained one.
    pub fn record_hparams(&mut self, hparams: &impl Serialize) -> Result<()> {
        self.record(HPARAMS_KEY, &crate::json::to_value(hparams)?)
    }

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

    /// Refuses a folder that has a file of these `names` unless the export replaces it. An older export's
    /// tokenizer, say, would be taken for this model's.
    pub fn refuse_leftovers(&mut self, names: &[&str]) {
        self.exclusive_files.extend(names.iter().map(PathBuf::from));
    }

    /// An export with the metadata that all have.
    pub(crate) fn describing(
        module: &str,
        hparams: &Value,
        class_names: &[String],
        origin: Option<Weights>,
        unmerged: BTreeSet<String>,
        format: ExportAs,
    ) -> Result<Self> {
        let mut export = Self { origin, unmerged, format, ..Self::default() };
        export.metadata.insert(MODULE_KEY.into(), module.into());
        export.record(HPARAMS_KEY, hparams)?;
        if !class_names.is_empty() {
            export.record(CLASS_NAMES_KEY, &class_names)?;
        }
        Ok(export)
    }

    fn weights_path(&self, path: &Path) -> PathBuf {
        match self.format {
            ExportAs::Adapter => path.join(peft::WEIGHTS_FILE),
            ExportAs::Merged if !self.files.is_empty() => path.join(WEIGHTS_FILE),
            _ => path.to_owned(),
        }
    }

    /// The files beside the weights. With a `config.json`, an adapter would pass for a whole model.
    fn companions(&self) -> impl Iterator<Item = (&PathBuf, &Vec<u8>)> {
        self.files.iter().filter(|(name, _)| match self.format {
            ExportAs::Merged => true,
            ExportAs::Adapter => *name != Path::new(CONFIG_FILE),
            ExportAs::Gguf => false,
        })
    }

    /// All the files of an export to `path`.
    pub(crate) fn paths(&self, path: &Path) -> Vec<PathBuf> {
        let others = self.companions().map(|(name, _)| path.join(name));
        others.chain([self.weights_path(path)]).collect()
    }

    /// Fails now, and not after training, if a model with these `trained` tensors cannot be written.
    pub(crate) fn check(&self, path: &Path, trained: &Tensors) -> Result<()> {
        match self.format {
            ExportAs::Merged => ensure_config!(
                !path.join(peft::CONFIG_FILE).exists(),
                "{path:?} holds an adapter, which `transformers` would apply again; choose another export"
            ),
            ExportAs::Adapter => {
                self.adapter(trained)?;
                ensure_config!(
                    !path.join(CONFIG_FILE).exists(),
                    "{path:?} holds a whole model; choose another export for an adapter"
                );
            }
            ExportAs::Gguf => ensure_config!(
                self.gguf_writer.is_some() && self.unmerged.is_empty(),
                "this model cannot be exported as GGUF; use export_as=merged"
            ),
        }
        for name in self.exclusive_files.iter().filter(|name| !self.files.contains_key(*name)) {
            ensure_config!(
                !path.join(name).exists(),
                "{path:?} holds the {name:?} of another model; remove that, or choose another export"
            );
        }
        files::check_writable(&self.weights_path(path))
    }

    pub(crate) fn warn_of_unmerged_adapters(&self) {
        for layer in self.unmerged.iter().filter(|_| self.format == ExportAs::Merged) {
            console::warn(format_args!(
                "the weight under {layer}lora_A is also used elsewhere, as a tied head's is, so the export keeps that \
                 adapter unmerged; only this module can load it"
            ));
        }
    }

    /// Writes a model's parameters and buffers, which are `trained`, and its `constants`.
    pub(crate) fn write(
        &self,
        path: &Path,
        trained: Tensors,
        constants: Tensors,
        dtype_of: impl Fn(&str) -> Option<DType>,
    ) -> Result<()> {
        let convert = |name: &str, tensor: &Tensor| {
            let wide = constants.contains_key(name).then_some(DType::F32);
            let dtype = dtype_of(name).or(wide).unwrap_or(tensor.dtype());
            Ok(frozen::values_of(&tensor.to_device(&Device::Cpu)?, dtype)?)
        };
        if self.format == ExportAs::Adapter {
            return self.write_adapter(path, convert_all(trained, convert)?);
        }
        let mut weights = trained;
        weights.extend(constants.clone());
        // One at a time, since a merged weight is in f32.
        for layer in lora::adapted_layers(&weights) {
            if !self.unmerged.contains(&layer) {
                lora::merge_layer(&mut weights, &layer)?;
                let name = format!("{layer}weight");
                weights.insert(name.clone(), convert(&name, &weights[&name])?);
            }
        }
        let weights = convert_all(weights, convert)?;
        match self.gguf_writer.as_ref().filter(|_| self.format == ExportAs::Gguf) {
            Some(Writer(write)) => write(path, weights),
            None => self.write_merged(path, weights),
        }
    }

    /// The adapters, and the layers that differ from those of the published model.
    fn adapter(&self, trained: &Tensors) -> Result<peft::Exported> {
        let no_base = || {
            Error::Config(
                "export_as=adapter needs a model that starts from published weights".into(),
            )
        };
        let published = self.origin.as_ref().ok_or_else(no_base)?.contents()?;
        let base =
            self.frozen_source.as_deref().or(published.source.as_deref()).ok_or_else(no_base)?;
        let base = std::fs::canonicalize(base).unwrap_or(base.to_owned());
        let mut changed = Vec::new();
        for (name, tensor) in trained.iter().filter(|(name, _)| !lora::is_adapter(name)) {
            let is_published =
                published.tensors.get(name).is_some_and(|offer| offer.values.is_published());
            let original = published.read(name)?.filter(|_| is_published);
            let original = original.map(|values| values.to_dtype(tensor.dtype())).transpose()?;
            if original.is_none_or(|original| hash_tensor(&original) != hash_tensor(tensor)) {
                changed.push(name.clone());
            }
        }
        peft::export(trained, &changed, &base.to_string_lossy())
    }

    fn write_adapter(&self, path: &Path, trained: Tensors) -> Result<()> {
        let peft::Exported { mut config, tensors } = self.adapter(&trained)?;
        crate::json::merge(&mut config, &self.adapter_settings.clone().into());
        files::write_folder(path, |folder| {
            for (name, content) in self.companions() {
                files::write_atomically(&folder.join(name), |file| file.write_all(content))?;
            }
            files::write_text(&folder.join(peft::CONFIG_FILE), &format!("{config:#}\n"))?;
            let weights_path = folder.join(peft::WEIGHTS_FILE);
            checkpoint::file::write_plain(&weights_path, self.metadata.clone(), &tensors)
        })
    }

    fn write_merged(&self, path: &Path, mut weights: Tensors) -> Result<()> {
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

fn convert_all(
    tensors: Tensors,
    convert: impl Fn(&str, &Tensor) -> Result<Tensor>,
) -> Result<Tensors> {
    let convert = |(name, tensor): (String, Tensor)| Ok((name.clone(), convert(&name, &tensor)?));
    tensors.into_iter().map(convert).collect()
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
