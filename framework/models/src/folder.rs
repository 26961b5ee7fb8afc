//! Exports in the layout of Hugging Face's hub.

use std::path::Path;

use candle_lightning::trainer::ExportAs;
use candle_lightning::weights::{Export, Pretrained, Weights};
use candle_lightning::{Error, Result};
use serde_json::{Map, Value, json};

use crate::config::{self, Keys};

pub(crate) const ADAPTER_FILE: &str = "adapter_config.json";
/// An adapter has no `config.json`, so its metadata has what that would change of its base's.
const CHANGES_KEY: &str = "config_changes";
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
    let mut own = Keys::from_iter([("architectures".into(), [class].into())]);
    own.extend(changes.as_object().cloned().unwrap_or_default());
    if export.format() == ExportAs::Adapter {
        export.record(CHANGES_KEY, &own)?;
    }
    keys.extend(own);
    add_json(export, config::FILE, &keys.into());
    Ok(())
}

/// The `config.json` of `source`, with what an adapter that was exported here has changed of it.
pub fn config_of(source: &Path) -> Result<Value> {
    let model = Pretrained::open(source)?;
    let mut keys: Keys = model.json(config::FILE)?;
    if model.adapters()?.is_some() {
        keys.extend(model.recorded::<Keys>(CHANGES_KEY)?.unwrap_or_default());
    }
    Ok(keys.into())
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

/// The names of the outputs of `source`, if its class in `transformers` ends with `head`. PEFT saves no names with
/// a head that it has trained, so that has its base's, or else numbers.
pub fn published_labels(source: &Path, head: &str) -> Result<Vec<String>> {
    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Head {
        architectures: Option<Vec<String>>,
        id2label: std::collections::BTreeMap<usize, String>,
    }
    let Head { architectures, id2label } = serde_json::from_value(config_of(source)?)
        .map_err(|error| Error::Config(format!("the {} of {source:?}: {error}", config::FILE)))?;
    let has_head = architectures.iter().flatten().any(|class| class.ends_with(head));
    let labels = Vec::from_iter(id2label.into_values().filter(|_| has_head));
    Ok(match outputs_of_adapter(source, head)? {
        Some(count) if count != labels.len() => (0..count).map(|id| id.to_string()).collect(),
        _ => labels,
    })
}

/// The outputs of the classifier in a PEFT adapter for this kind of `head`.
fn outputs_of_adapter(source: &Path, head: &str) -> Result<Option<usize>> {
    let task = json_if_any(&Pretrained::open(source)?, ADAPTER_FILE)?["task_type"].take();
    let kinds = [("SEQ_CLS", "SequenceClassification"), ("TOKEN_CLS", "TokenClassification")];
    if !kinds.iter().any(|(name, class)| task == *name && head.ends_with(class)) {
        return Ok(None);
    }
    let weights = Weights::new(source).rename("classifier.out_proj.", "classifier.");
    Ok(weights.tensor("classifier.bias")?.map(|bias| bias.elem_count()))
}

/// The content of a JSON file of `source`, or null if it has no such file.
pub fn json_if_any(source: &Pretrained, name: &str) -> Result<Value> {
    match source.find(name)? {
        Some(_) => source.json(name),
        None => Ok(Value::Null),
    }
}
