//! Adapters as the `peft` library stores them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::nn::lora::{self, Adapters, LoraConfig};
use crate::tensors::Tensors;
use crate::{Error, Result, ensure_config};

pub(super) const CONFIG_FILE: &str = "adapter_config.json";
pub(super) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
pub(super) const PICKLE_FILE: &str = "adapter_model.bin";
const PREFIX: &str = "base_model.model.";
const FACTORS: [&str; 2] = ["lora_A", "lora_B"];

/// The keys that change nothing in a trained adapter of plain LoRA, or whose effect its tensors show.
const HARMLESS_KEYS: [&str; 15] = [
    "auto_mapping",
    "bias",
    "corda_config",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// An `adapter_config.json`.
#[derive(Deserialize)]
pub(super) struct Config {
    peft_type: String,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: usize,
    lora_alpha: f64,
    #[serde(default)]
    lora_dropout: f32,
    #[serde(default)]
    use_rslora: bool,
    /// Whether the adapted layers store their weights as (inputs, outputs).
    #[serde(default)]
    fan_in_fan_out: bool,
    #[serde(default)]
    init_lora_weights: Value,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Config {
    /// The model that it adapts, or else why it cannot be used.
    pub fn base(&self) -> Result<PathBuf, String> {
        if self.peft_type != "LORA" {
            return Err(format!("its peft_type is {:?}, and only LORA is read", self.peft_type));
        }
        // The others, such as PiSSA, also change the base's weights.
        let init = &self.init_lora_weights;
        if init.as_str().is_some_and(|init| !["gaussian", "eva", "orthogonal"].contains(&init)) {
            return Err(format!("its init_lora_weights is {init}; convert it to plain LoRA"));
        }
        let is_unset =
            |value: &Value| [json!(null), json!(false), json!({}), json!([])].contains(value);
        for (key, value) in &self.others {
            if !HARMLESS_KEYS.contains(&key.as_str()) && !is_unset(value) {
                return Err(format!("its {key} is {value}, and only plain LoRA is read"));
            }
        }
        let name = self.base_model_name_or_path.as_deref().filter(|name| !name.is_empty());
        let name = name.ok_or(format!("its {CONFIG_FILE} has no base_model_name_or_path"))?;
        Ok(match &self.revision {
            Some(revision) => format!("{name}@{revision}").into(),
            None => name.into(),
        })
    }

    fn alpha(&self) -> f64 {
        if self.use_rslora { self.lora_alpha * (self.r as f64).sqrt() } else { self.lora_alpha }
    }

    /// The settings under which a model takes these [imported](Self::import) tensors.
    pub fn adapters(&self, tensors: &Tensors) -> Adapters {
        let mut config = LoraConfig::new(self.r);
        config.alpha = self.alpha();
        config.dropout = self.lora_dropout;
        config.on(lora::adapted_layers(tensors).iter().map(|layer| layer.trim_end_matches('.')))
    }

    /// The tensors of its file, under our names and in our layout.
    pub fn import(&self, stored: Tensors) -> Result<Tensors> {
        let scale = Tensor::new(&[(self.alpha() / self.r as f64) as f32], &Device::Cpu)?;
        let mut tensors = Tensors::new();
        for (name, tensor) in stored {
            let name = name.strip_prefix(PREFIX).unwrap_or(&name).replace(".base_layer.", ".");
            let Some(factor) = name.strip_suffix(".weight").filter(|name| lora::is_adapter(name))
            else {
                tensors.insert(name, tensor);
                continue;
            };
            if let Some(layer) = factor.strip_suffix(FACTORS[0]) {
                tensors.insert(format!("{layer}lora_scale"), scale.clone());
            }
            let tensor = if self.fan_in_fan_out { tensor.t()?.contiguous()? } else { tensor };
            tensors.insert(factor.to_owned(), tensor);
        }
        Ok(tensors)
    }
}

/// The two files of an adapter.
pub(super) struct Exported {
    pub config: Value,
    pub tensors: Tensors,
}

/// The adapters among a model's `weights`, and the whole of each layer that has a `changed` tensor.
pub(super) fn export(weights: &Tensors, changed: &[String], base: &str) -> Result<Exported> {
    let (base, revision) = match base.split_once('@') {
        Some((id, revision)) if !std::path::Path::new(base).exists() => (id, Some(revision)),
        _ => (base, None),
    };
    let layers = lora::adapted_layers(weights);
    let mut tensors = Tensors::new();
    let mut settings = None;
    for layer in &layers {
        let down = &weights[&format!("{layer}{}", FACTORS[0])];
        let (rows, cols) = down.dims2()?;
        let scale =
            weights[&format!("{layer}lora_scale")].to_dtype(DType::F32)?.to_vec1::<f32>()?;
        // The rank is below the number of inputs.
        let rank = rows.min(cols);
        let is_transposed = rows > cols;
        let own = json!({
            "r": rank,
            "lora_alpha": scale[0] * rank as f32,
            "fan_in_fan_out": is_transposed,
        });
        ensure_config!(
            *settings.get_or_insert(own.clone()) == own,
            "export_as=adapter needs one rank, alpha and layout for all adapters, but {layer} differs"
        );
        for factor in FACTORS {
            let values = &weights[&format!("{layer}{factor}")];
            let values = if is_transposed { values.t()?.contiguous()? } else { values.clone() };
            tensors.insert(format!("{PREFIX}{layer}{factor}.weight"), values);
        }
    }
    let mut config = settings.ok_or_else(|| {
        Error::Config("export_as=adapter needs a model with LoRA adapters".into())
    })?;

    let layer_of = |name: &str| name.rsplit_once('.').map_or("", |(layer, _)| layer).to_owned();
    let whole_layers: BTreeSet<_> = changed.iter().map(|name| layer_of(name)).collect();
    for (name, tensor) in weights.iter().filter(|(name, _)| whole_layers.contains(&layer_of(name)))
    {
        ensure_config!(
            !lora::is_adapter(name),
            "{} is trained and has an adapter too, which PEFT cannot store; use export_as=merged",
            layer_of(name)
        );
        tensors.insert(format!("{PREFIX}{name}"), tensor.clone());
    }
    config["peft_type"] = json!("LORA");
    config["base_model_name_or_path"] = json!(base);
    config["revision"] = json!(revision);
    config["target_modules"] = layers.iter().map(|layer| layer.trim_end_matches('.')).collect();
    config["modules_to_save"] = json!(Some(whole_layers).filter(|layers| !layers.is_empty()));
    Ok(Exported { config, tensors })
}

/// What the model calls a tensor of an exported adapter.
pub(super) fn name_in_model(name: &str) -> &str {
    let name = name.strip_prefix(PREFIX).unwrap_or(name);
    name.strip_suffix(".weight").filter(|factor| lora::is_adapter(factor)).unwrap_or(name)
}
