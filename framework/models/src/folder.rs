//! Exports in the layout of Hugging Face's hub.

use std::path::{Path, PathBuf};

use candle_lightning::Result;
use candle_lightning::weights::{Export, Pretrained};
use serde_json::{Map, Value, json};

use crate::config::{self, Keys};

pub(crate) const GENERATION_FILE: &str = "generation_config.json";

pub(crate) const TOKENIZER_FILES: [&str; 10] = [
    "chat_template.jinja",
    GENERATION_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];

/// Makes `export` a folder that `transformers` loads as `class`. Its `config.json` is that of `source`
/// with the keys of `changes`.
pub fn add_config(export: &mut Export, source: &Path, class: &str, changes: Value) -> Result<()> {
    let mut keys: Keys = Pretrained::open(source)?.json(config::FILE)?;
    // These described the published weights, and not ours.
    for key in ["dtype", "torch_dtype", "_num_labels", "num_labels"] {
        keys.shift_remove(key);
    }
    keys.insert("architectures".into(), [class].into());
    keys.extend(changes.as_object().cloned().unwrap_or_default());
    add_json(export, config::FILE, &keys.into());
    Ok(())
}

/// Adds a JSON file.
pub fn add_json(export: &mut Export, name: &str, content: &Value) {
    export.add_file(name, format!("{content:#}\n"));
}

/// The keys of a `config.json` that name a head's outputs.
pub fn label_keys(labels: &[String]) -> Value {
    let numbered = || labels.iter().enumerate();
    let id2label: Map<_, _> = numbered().map(|(id, name)| (id.to_string(), json!(name))).collect();
    let label2id: Map<_, _> = numbered().map(|(id, name)| (name.clone(), json!(id))).collect();
    json!({ "id2label": id2label, "label2id": label2id })
}

/// The names of the outputs of `source`, if its class in `transformers` ends with `head`.
pub fn published_labels(source: &Path, head: &str) -> Result<Vec<String>> {
    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Head {
        architectures: Option<Vec<String>>,
        id2label: std::collections::BTreeMap<usize, String>,
    }
    let Head { architectures, id2label } = Pretrained::open(source)?.json(config::FILE)?;
    let has_head = architectures.iter().flatten().any(|class| class.ends_with(head));
    Ok(id2label.into_values().filter(|_| has_head).collect())
}

/// Makes `weights` the `pretrained` model if it is a folder that stands for a whole one, as an export
/// does. That has all that its published model had, and needs no network.
pub fn prefer_weights(pretrained: &mut PathBuf, weights: Option<&Path>) {
    let is_whole = |folder: &&Path| {
        [config::FILE, "adapter_config.json"].iter().any(|name| folder.join(name).is_file())
    };
    if let Some(folder) = weights.filter(is_whole) {
        *pretrained = folder.to_owned();
    }
}

/// The content of a JSON file of `source`, or null if it has no such file.
pub fn json_if_any(source: &Pretrained, name: &str) -> Result<Value> {
    match source.find(name)? {
        Some(_) => source.json(name),
        None => Ok(Value::Null),
    }
}
