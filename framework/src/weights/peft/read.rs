//! Reading what PEFT has saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{CONFIG_FILE, IDS, PREFIX, ROWS, SCALE, factors, layer_of};
use crate::Result;
use crate::nn::internal::lora::Layout;
use crate::nn::internal::{Role, Stored};
use crate::nn::lora::{Adapters, LoraConfig};
use crate::tensors::Tensors;

/// The keys that change nothing in a trained adapter of plain LoRA, or whose effect its tensors show.
const HARMLESS_KEYS: [&str; 14] = [
    "auto_mapping",
    "bias",
    "corda_config",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// When PEFT saves a whole embedding, it also saves the state of the wrapper around that, which has these again.
const DUPLICATES: [&str; 4] =
    [".original_module.", ".modules_to_save.", ".trainable_tokens_original", ".tied_adapter."];

/// An `adapter_config.json`.
#[derive(Deserialize)]
pub struct Config {
    peft_type: String,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    #[serde(default = "eight")]
    r: usize,
    #[serde(default = "eight")]
    lora_alpha: f64,
    #[serde(default)]
    lora_dropout: f32,
    #[serde(default)]
    use_rslora: bool,
    /// Whether most of the adapted layers store their weights as (inputs, outputs). Each layer knows for itself.
    #[serde(default)]
    fan_in_fan_out: bool,
    #[serde(default)]
    init_lora_weights: Value,
    modules_to_save: Option<Vec<String>>,
    trainable_token_indices: Option<TokenIndices>,
    #[serde(default)]
    ensure_weight_tying: bool,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

fn eight<T: From<u8>>() -> T {
    8.into()
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "trainable_token_indices must be ids, or those for each layer")]
enum TokenIndices {
    OfEmbedding(Vec<u32>),
    ByLayer(BTreeMap<String, Vec<u32>>),
}

/// The tensors of an adapter's file, under our names.
#[derive(Default)]
pub struct Imported {
    /// Those that take the place of the base's, and stay tied as those are.
    pub replaced: BTreeMap<String, Stored>,
    pub trained: BTreeMap<String, Stored>,
}

/// What a tensor of an adapter's file is.
enum Part<'a> {
    Factor {
        layer: String,
        name: &'static str,
    },
    Rows {
        layer: String,
        ids: &'a [u32],
    },
    /// Of a layer that is trained in full.
    Copy(String),
    OfBase(String),
    Duplicate,
}

impl Config {
    /// Says why it cannot be used, if it cannot.
    pub fn check(&self) -> Result<(), String> {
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
        Ok(())
    }

    /// The model that it names as its base.
    pub fn base(&self) -> Result<PathBuf, String> {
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

    /// The settings under which a model takes a file with tensors of these `names`.
    pub fn adapters(&self, names: &[String]) -> Adapters {
        let (mut targets, mut whole_layers) = (BTreeSet::new(), BTreeSet::new());
        let mut rows = BTreeMap::new();
        for name in names {
            match self.part(name) {
                Part::Factor { layer, .. } => drop(targets.insert(layer)),
                Part::Copy(tensor) => drop(whole_layers.insert(layer_of(&tensor).to_owned())),
                // A key of a configuration has no dots.
                Part::Rows { layer, ids } => {
                    rows.extend(layer.rsplit('.').next().map(|last| (last.into(), ids.into())));
                }
                Part::OfBase(_) | Part::Duplicate => {}
            }
        }
        let mut adapters = LoraConfig::new(self.r).on(targets);
        adapters.alpha = self.alpha();
        adapters.dropout = self.lora_dropout;
        adapters.modules_to_save = whole_layers.into_iter().collect();
        adapters.trainable_token_indices = Some(rows).filter(|rows| !rows.is_empty());
        // PEFT saves the head's side of all that it has tied.
        adapters.ensure_weight_tying =
            self.ensure_weight_tying && names.iter().any(|name| name.contains("lm_head."));
        adapters
    }

    pub fn import(&self, stored: Tensors) -> Result<Imported> {
        let trained = |values: Tensor| Stored::from(values).with_role(Role::Trained);
        let scale = Tensor::new(&[(self.alpha() / self.r as f64) as f32], &Device::Cpu)?;
        let mut imported = Imported::default();
        for (name, values) in stored {
            match self.part(&name) {
                Part::Factor { layer, name } => {
                    let is_transposed = self.fan_in_fan_out;
                    let values = if is_transposed { values.t()?.contiguous()? } else { values };
                    let factor = Stored::from(values).with_role(Role::Factor { is_transposed });
                    imported.trained.insert(format!("{layer}.{name}"), factor);
                    imported.trained.insert(format!("{layer}.{SCALE}"), trained(scale.clone()));
                }
                Part::Rows { layer, ids } => {
                    let ids = Tensor::new(ids, &Device::Cpu)?.to_dtype(DType::F32)?;
                    imported.trained.insert(format!("{layer}.{}", ROWS.ours), trained(values));
                    imported.trained.insert(format!("{layer}.{IDS}"), trained(ids));
                }
                Part::Copy(name) => drop(imported.trained.insert(name, trained(values))),
                Part::OfBase(name) => drop(imported.replaced.insert(name, trained(values))),
                Part::Duplicate => {}
            }
        }
        Ok(imported)
    }

    fn part(&self, name: &str) -> Part<'_> {
        let name = name.strip_prefix(PREFIX).unwrap_or(name);
        let layer_before = |end: &str| Some(name.strip_suffix(end)?.strip_suffix('.')?.to_owned());
        if DUPLICATES.iter().any(|duplicate| name.contains(duplicate)) {
            return Part::Duplicate;
        }
        for factor in [Layout::Linear, Layout::Embedding].into_iter().flat_map(factors) {
            if let Some(layer) = layer_before(factor.theirs) {
                return Part::Factor { layer, name: factor.ours };
            }
        }
        if let Some(layer) = layer_before(ROWS.theirs) {
            // A head that has no ids of its own is tied to the embedding.
            return self.ids_of(&layer).map_or(Part::Duplicate, |ids| Part::Rows { layer, ids });
        }
        let name = name.replace(".token_adapter.", ".").replace(".base_layer.", ".");
        // Older versions also took `classifier` for `pre_classifier`.
        let mut saved = self.modules_to_save.iter().flatten();
        match saved.any(|layer| name.contains(&format!("{layer}."))) {
            true => Part::Copy(name),
            false => Part::OfBase(name),
        }
    }

    fn ids_of(&self, layer: &str) -> Option<&[u32]> {
        match self.trainable_token_indices.as_ref()? {
            TokenIndices::OfEmbedding(ids) => Some(ids),
            TokenIndices::ByLayer(all) => {
                all.iter().find(|(name, _)| layer.ends_with(*name)).map(|(_, ids)| &ids[..])
            }
        }
    }
}
