//! Writing what PEFT loads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{DType, Tensor};
use serde_json::{Map, Value, json};

use super::{IDS, PREFIX, ROWS, SCALE, factors, layer_of};
use crate::nn::internal::lora;
use crate::nn::internal::lora::Layout;
use crate::tensors::DeferredTensors;
use crate::{Error, Result, ensure_config};

/// A model with adapters.
pub struct Trained<'a> {
    pub weights: &'a DeferredTensors,
    /// Of the adapted layers, by their prefixes. Any that is missing is a plain linear one.
    pub layouts: &'a BTreeMap<String, Layout>,
    /// The names of the `weights` that its base does not have as they are.
    pub changed: &'a [String],
    /// The layers that PEFT is to train copies of; by default all that have changed and have no adapter.
    pub whole_layers: Option<Vec<String>>,
}

/// The two files of an adapter.
pub struct Exported {
    pub config: Value,
    /// By their names in the file.
    pub tensors: BTreeMap<String, Entry>,
}

pub struct Entry {
    pub name_in_model: String,
    pub values: Tensor,
}

impl Trained<'_> {
    pub fn export(&self, base: &str) -> Result<Exported> {
        let mut exported = Exported { config: Value::Null, tensors: BTreeMap::new() };
        let mut targets = Vec::new();
        let mut rows = Map::new();
        for prefix in lora::adapted_layers(self.weights) {
            let layer = prefix.trim_end_matches('.').to_owned();
            if let Some(ids) = self.weights.get(&format!("{prefix}{IDS}")) {
                rows.insert(layer, json!(lora::ids_in(&ids.read()?)?));
                let name = format!("{prefix}{}", ROWS.ours);
                exported.add(
                    format!("{prefix}{}", ROWS.theirs),
                    &name,
                    &self.weights[&name].read()?,
                );
            } else {
                self.add_factors(&prefix, &mut exported)?;
                targets.push(layer);
            }
        }
        if targets.is_empty() {
            return Err(Error::Config("export_as=adapter needs a model with LoRA adapters".into()));
        }

        let wrapper_of = |layer: &str| match rows.contains_key(layer) {
            true => "token_adapter.base_layer.",
            false if targets.iter().any(|target| target == layer) => "base_layer.",
            false => "",
        };
        let changed_layers = BTreeSet::from_iter(self.changed.iter().map(|name| layer_of(name)));
        for (name, values) in self.weights.iter().filter(|(name, _)| !lora::is_adapter(name)) {
            let layer = layer_of(name);
            if changed_layers.contains(layer) {
                let (prefix, last) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
                exported.add(format!("{prefix}{}{last}", wrapper_of(layer)), name, &values.read()?);
            }
        }
        let plain_layers = changed_layers.into_iter().filter(|layer| wrapper_of(layer).is_empty());
        let whole_layers =
            self.whole_layers.clone().unwrap_or_else(|| plain_layers.map(String::from).collect());

        let (base, revision) = match base.split_once('@') {
            Some((id, revision)) if !Path::new(base).exists() => (id, Some(revision)),
            _ => (base, None),
        };
        let config = &mut exported.config;
        config["fan_in_fan_out"] =
            json!(self.layouts.values().any(|&one| one == Layout::Transposed));
        config["peft_type"] = json!("LORA");
        config["base_model_name_or_path"] = json!(base);
        config["revision"] = json!(revision);
        config["target_modules"] = json!(targets);
        config["modules_to_save"] = json!(Some(whole_layers).filter(|layers| !layers.is_empty()));
        if !rows.is_empty() {
            config["trainable_token_indices"] = rows.into();
        }
        Ok(exported)
    }

    fn add_factors(&self, prefix: &str, exported: &mut Exported) -> Result<()> {
        let layout = self.layouts.get(prefix).copied().unwrap_or(Layout::Linear);
        let [down, _] = factors(layout);
        let down = &self.weights[&format!("{prefix}{}", down.ours)];
        let rank = down.shape.dim(usize::from(layout.is_transposed()))?;
        let scale = self.weights[&format!("{prefix}{SCALE}")].read()?.to_dtype(DType::F32)?;
        let settings = json!({ "r": rank, "lora_alpha": scale.to_vec1::<f32>()?[0] * rank as f32 });
        ensure_config!(
            exported.config.is_null() || exported.config == settings,
            "export_as=adapter needs one rank and alpha for all adapters, but {prefix} differs"
        );
        exported.config = settings;
        for factor in factors(layout) {
            let name = format!("{prefix}{}", factor.ours);
            let values = &self.weights[&name].read()?;
            let values = if layout.is_transposed() { &values.t()?.contiguous()? } else { values };
            exported.add(format!("{prefix}{}", factor.theirs), &name, values);
        }
        Ok(())
    }
}

impl Exported {
    fn add(&mut self, name: String, name_in_model: &str, values: &Tensor) {
        let entry = Entry { name_in_model: name_in_model.into(), values: values.clone() };
        self.tensors.insert(format!("{PREFIX}{name}"), entry);
    }
}
