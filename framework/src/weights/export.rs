//! What is written for other programs to use.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Shape};
use serde::Serialize;
use serde_json::{Map, Value};

use super::layout::{
    BASE_KEY, CARRIED_KEY, CLASS_NAMES_KEY, CONFIG_FILE, FILES_KEY, HPARAMS_KEY, MODULE_KEY,
    WEIGHTS_FILE,
};
use super::replacing::Footprint;
use super::{Contents, Pretrained, Weights, peft};
use crate::checkpoint::{self, FrozenReference, Tensors};
use crate::files::Bundle;
use crate::nn::internal::lora::Layout;
use crate::nn::internal::{frozen, lora};
use crate::nn::lora::Adapters;
use crate::tensors::{Deferred, DeferredTensors, hash_tensor, read_all};
use crate::values::ExportAs;
use crate::{Error, Result, console, ensure_config, files, json};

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
    /// The layers of `origin` that the published configuration has and the model has not.
    unused: Tensors,
    /// What an adapter is trained on.
    base: Option<Base>,
    /// Files that must not be left over from an older export.
    exclusive_files: BTreeSet<PathBuf>,
    /// The layers whose adapters cannot be merged.
    unmerged: BTreeSet<String>,
    layouts: BTreeMap<String, Layout>,
    format: ExportAs,
    gguf_writer: Option<Writer>,
    /// What the module adds to an adapter's configuration.
    adapter_settings: Map<String, Value>,
    /// What the model was built with, if the module says so.
    adapters: Option<Adapters>,
    /// Further tensors of an adapter, each with the name of the model's that it is.
    adapter_extras: BTreeMap<String, String>,
}

#[derive(Debug)]
struct Base {
    reference: FrozenReference,
    /// The hashes of its tensors that the model may have changed.
    hashes: BTreeMap<String, u64>,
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

    /// Gives an export as an adapter the dropout and the `modules_to_save` that the model was built with.
    pub fn follow_adapters(&mut self, adapters: &Adapters) {
        self.describe_adapter("lora_dropout", adapters.dropout);
        self.adapters = Some(adapters.clone());
    }

    /// Puts the model's `tensor` into an export as an adapter, under this `name` and even if it is frozen. PEFT needs
    /// a resized embedding, and a tied layer under both of its names.
    pub fn add_to_adapter(&mut self, name: impl Into<String>, tensor: impl Into<String>) {
        self.adapter_extras.insert(name.into(), tensor.into());
    }

    /// Replaces the hyperparameters that are recorded, if the exported model needs others than the trained one.
    pub fn record_hparams(&mut self, hparams: &impl Serialize) -> Result<()> {
        self.record(HPARAMS_KEY, &json::redacted(&json::to_value(hparams)?))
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
        layouts: BTreeMap<String, Layout>,
        format: ExportAs,
    ) -> Result<Self> {
        let mut export = Self { origin, unmerged, layouts, format, ..Self::default() };
        export.metadata.insert(MODULE_KEY.into(), module.into());
        export.record_hparams(hparams)?;
        if !class_names.is_empty() {
            export.record(CLASS_NAMES_KEY, &class_names)?;
        }
        Ok(export)
    }

    /// The folder at `path`, unless the export is one file.
    fn bundle<'a>(&self, path: &'a Path) -> Option<Bundle<'a>> {
        let keystone = match self.format {
            ExportAs::Adapter => peft::WEIGHTS_FILE,
            ExportAs::Merged if !self.files.is_empty() => WEIGHTS_FILE,
            _ => return None,
        };
        Some(Bundle { folder: path, keystone })
    }

    /// The files beside the weights. With a `config.json`, an adapter would pass for a whole model.
    fn companions(&self) -> impl Iterator<Item = (&PathBuf, &Vec<u8>)> {
        self.files.iter().filter(|(name, _)| match self.format {
            ExportAs::Merged => true,
            ExportAs::Adapter => *name != Path::new(CONFIG_FILE),
            ExportAs::Gguf => false,
        })
    }

    fn footprint(&self, path: &Path) -> Footprint {
        let is_adapter = self.format == ExportAs::Adapter;
        let names = self.companions().map(|(name, _)| name.clone());
        Footprint {
            weights: self.bundle(path).map_or(path.into(), |bundle| path.join(bundle.keystone)),
            is_gguf: self.format == ExportAs::Gguf,
            companions: names.chain(is_adapter.then(|| peft::CONFIG_FILE.into())).collect(),
            misleading: self.exclusive_files.clone(),
        }
    }

    /// All the files of an export to `path`, and any folder of its own.
    pub(crate) fn paths(&self, path: &Path) -> Vec<PathBuf> {
        let Footprint { weights, companions, .. } = self.footprint(path);
        let folder = self.bundle(path).map(|_| path.into());
        folder
            .into_iter()
            .chain(companions.iter().map(|name| path.join(name)))
            .chain([weights])
            .collect()
    }

    /// Fails now, and not after training, if a model with these `trained` tensors and `constants`, which are
    /// from `frozen`, cannot be written. It takes all that it needs from the published model, which may be gone by then.
    pub(crate) fn prepare(
        &mut self,
        path: &Path,
        trained: &DeferredTensors,
        constants: &DeferredTensors,
        frozen: &Contents,
    ) -> Result<()> {
        match self.format {
            ExportAs::Merged => {
                ensure_config!(
                    !path.join(peft::CONFIG_FILE).exists(),
                    "{path:?} holds an adapter, which `transformers` would apply again; choose another export"
                );
                if let Some(origin) = self.origin.as_ref().filter(|_| self.has_published_config) {
                    self.unused = origin.read_unused()?;
                }
            }
            ExportAs::Adapter => {
                self.base = self.read_base(trained, frozen)?;
                self.adapter(trained, constants)?;
                ensure_config!(
                    !path.join(CONFIG_FILE).exists(),
                    "{path:?} holds a whole model; choose another export for an adapter"
                );
            }
            ExportAs::Gguf => ensure_config!(
                self.gguf_writer.is_some(),
                "this model cannot be exported as GGUF; use export_as=merged, and a name that does not end in .gguf"
            ),
        }
        self.check_unmerged(&self.unmerged)?;
        self.check_place(path)?;
        files::check_writable(&self.footprint(path).weights)
    }

    fn check_place(&self, path: &Path) -> Result<()> {
        if let Some(bundle) = self.bundle(path) {
            bundle.finish()?;
        }
        self.footprint(path).check()
    }

    fn read_base(&self, trained: &DeferredTensors, frozen: &Contents) -> Result<Option<Base>> {
        let Some(origin) = &self.origin else { return Ok(None) };
        let (published, _) = origin.contents()?.split();
        // On the hub, the constants may be from an older commit than `origin` now names.
        let reference =
            frozen.reference().transpose().or_else(|| published.reference().transpose());
        let Some(mut reference) = reference.transpose()? else { return Ok(None) };
        reference.source = reference.source.canonicalize().unwrap_or(reference.source);
        let mut hashes = BTreeMap::new();
        for (name, tensor) in trained {
            if let Some(original) = published.read(name)? {
                hashes.insert(name.clone(), hash_tensor(&original.to_dtype(tensor.dtype)?));
            }
        }
        Ok(Some(Base { reference, hashes }))
    }

    /// Takes note of adapters that have turned out to be on tied weights, as some do only once the model runs.
    pub(crate) fn keep_unmerged(&mut self, mut layers: BTreeSet<String>) -> Result<()> {
        layers.retain(|layer| !self.unmerged.contains(layer));
        self.check_unmerged(&layers)?;
        self.unmerged.extend(layers);
        Ok(())
    }

    /// llama.cpp, and with a `config.json` `transformers`, would load the weights and pass over such an adapter.
    fn check_unmerged(&self, layers: &BTreeSet<String>) -> Result<()> {
        for layer in layers.iter().filter(|_| self.format != ExportAs::Adapter) {
            let cause =
                format!("the adapted {layer}weight is also used elsewhere, as a tied head's is");
            ensure_config!(
                self.format == ExportAs::Merged && !self.files.contains_key(Path::new(CONFIG_FILE)),
                "{cause}, so that adapter cannot be merged; use export_as=adapter, or adapt other layers"
            );
            console::warn(format_args!(
                "{cause}, so the export keeps that adapter unmerged; only this module can load it"
            ));
        }
        Ok(())
    }

    /// Writes a model's parameters and buffers, which are `trained`, and its `constants`.
    pub(crate) fn write(
        &self,
        path: &Path,
        trained: DeferredTensors,
        constants: DeferredTensors,
        dtype_of: impl Fn(&str) -> Option<DType>,
    ) -> Result<()> {
        // Something may have been put there during the run.
        self.check_place(path)?;
        let convert = |name: &str, tensor: Deferred| {
            let wide = constants.contains_key(name).then_some(DType::F32);
            let dtype = dtype_of(name).or(wide).unwrap_or(tensor.dtype);
            Deferred::new(dtype, shape_of_values(&tensor), move || {
                Ok(frozen::values_of(&tensor.read()?.to_device(&Device::Cpu)?, dtype)?)
            })
        };
        if self.format == ExportAs::Adapter {
            let peft::Exported { config, tensors } = self.adapter(&trained, &constants)?;
            let mut converted = DeferredTensors::new();
            for (name, entry) in tensors {
                let original = self.adapter_extras.get(&entry.name_in_model);
                converted.insert(
                    name,
                    convert(original.unwrap_or(&entry.name_in_model), (&entry.values).into()),
                );
            }
            return self.write_adapter(path, config, converted);
        }
        let mut weights = trained;
        weights.extend(constants.clone());
        for layer in lora::adapted_layers(&weights) {
            if !self.unmerged.contains(&layer) {
                self.merge_layer(&mut weights, layer)?;
            }
        }
        for (name, tensor) in &mut weights {
            *tensor = convert(name, tensor.clone());
        }
        match self.gguf_writer.as_ref().filter(|_| self.format == ExportAs::Gguf) {
            Some(Writer(write)) => write(path, read_all(&weights)?),
            None => self.write_merged(path, weights),
        }
    }

    /// Replaces the weight and the adapter of the `layer` with this prefix by a weight that is merged when it is read.
    fn merge_layer(&self, weights: &mut DeferredTensors, layer: String) -> Result<()> {
        let name = format!("{layer}weight");
        let is_of_adapter = |other: &str| {
            lora::is_adapter(other)
                && other.strip_prefix(&layer).is_some_and(|last| !last.contains('.'))
        };
        let parts: DeferredTensors =
            weights.extract_if(.., |other, _| *other == name || is_of_adapter(other)).collect();
        let shape = parts.get(&name).map(shape_of_values);
        let (layout, key) = (self.layouts.get(&layer).copied(), name.clone());
        let merge = move || {
            let mut parts = read_all(&parts)?;
            for part in parts.values_mut() {
                *part = part.to_device(&Device::Cpu)?;
            }
            lora::merge_layer(&mut parts, &layer, layout)?;
            Ok(parts[&key].to_dtype(DType::F32)?)
        };
        // Without a weight, merging says what is wrong.
        let shape = shape.map_or_else(|| merge().map(|merged| merged.shape().clone()), Ok)?;
        weights.insert(name, Deferred::new(DType::F32, shape, merge));
        Ok(())
    }

    /// The adapters, and the layers that differ from those of the published model.
    fn adapter(
        &self,
        trained: &DeferredTensors,
        constants: &DeferredTensors,
    ) -> Result<peft::Exported> {
        let Some(Base { reference, hashes }) = &self.base else {
            return Err(Error::Config(
                "export_as=adapter needs a model that starts from published weights".into(),
            ));
        };
        let is_whole =
            |name: &str| self.adapters.as_ref().is_some_and(|all| all.trains_in_full(name));
        let mut changed = Vec::from_iter(self.adapter_extras.keys().cloned());
        for (name, tensor) in trained.iter().filter(|(name, _)| !lora::is_adapter(name)) {
            if is_whole(name) || hashes.get(name) != Some(&hash_tensor(&tensor.read()?)) {
                changed.push(name.clone());
            }
        }
        changed.retain(|name| !lora::is_adapter(name));
        let mut weights = trained.clone();
        for (name, original) in &self.adapter_extras {
            let tensor = trained.get(original).or(constants.get(original));
            let missing =
                || Error::Config(format!("the model has no {original} to add to its adapter"));
            weights.insert(name.clone(), tensor.ok_or_else(missing)?.clone());
        }
        let whole_layers = self.adapters.as_ref().map(|adapters| adapters.modules_to_save.clone());
        peft::Trained { weights: &weights, layouts: &self.layouts, changed: &changed, whole_layers }
            .export(&reference.source.to_string_lossy())
    }

    fn write_adapter(
        &self,
        path: &Path,
        mut config: Value,
        tensors: DeferredTensors,
    ) -> Result<()> {
        json::merge(&mut config, &self.adapter_settings.clone().into());
        let config = (peft::CONFIG_FILE, format!("{config:#}\n").into_bytes());
        let base = json::to_value(&self.base.as_ref().map(|base| &base.reference))?;
        self.write_files(path, tensors, Some(config), Some((BASE_KEY, base)))
    }

    fn write_merged(&self, path: &Path, mut weights: DeferredTensors) -> Result<()> {
        let largest = weights.values().max_by_key(|tensor| tensor.shape.elem_count());
        let dtype = largest.map_or(DType::F32, |tensor| tensor.dtype);
        let mut carried = Vec::new();
        for (name, tensor) in &self.unused {
            if !weights.contains_key(name) {
                let dtype = if tensor.dtype().is_float() { dtype } else { tensor.dtype() };
                weights.insert(name.clone(), (&tensor.to_dtype(dtype)?).into());
                carried.push(name.clone());
            }
        }
        let config =
            self.files.get(Path::new(CONFIG_FILE)).and_then(|config| with_dtype(config, dtype));
        let carried = (!carried.is_empty()).then(|| (CARRIED_KEY, carried.into()));
        self.write_files(path, weights, config.map(|config| (CONFIG_FILE, config)), carried)
    }

    /// Writes safetensors and their companions, with the `config` and the `record` of their format.
    fn write_files(
        &self,
        path: &Path,
        weights: DeferredTensors,
        config: Option<(&str, Vec<u8>)>,
        record: Option<(&str, Value)>,
    ) -> Result<()> {
        let mut companions: BTreeMap<_, _> =
            self.companions().map(|(name, content)| (name.as_path(), content)).collect();
        companions.extend(config.iter().map(|(name, content)| (Path::new(name), content)));
        let names = json::to_value(&Vec::from_iter(companions.keys()))?;
        let mut metadata = self.metadata.clone();
        for (key, value) in record.into_iter().chain([(FILES_KEY, names)]) {
            metadata.insert(key.into(), value.to_string());
        }
        let Some(bundle) = self.bundle(path) else {
            return checkpoint::file::write_plain(path, metadata, weights);
        };
        bundle.write(|folder| {
            for (name, content) in companions {
                files::write_atomically(&folder.join(name), |file| file.write_all(content))?;
            }
            checkpoint::file::write_plain(&folder.join(bundle.keystone), metadata, weights)
        })
    }
}

fn shape_of_values(tensor: &Deferred) -> Shape {
    frozen::quantized_shape(tensor.dtype, tensor.shape.dims())
        .unwrap_or_else(|| tensor.shape.clone())
}

/// The `format`, unless that is the default and the `path` is that of a GGUF file.
pub(crate) fn format_for(path: &Path, format: ExportAs) -> ExportAs {
    let is_gguf = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    if is_gguf && format == ExportAs::Merged { ExportAs::Gguf } else { format }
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
