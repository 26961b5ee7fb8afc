//! How a text becomes an embedding, as the files of `sentence-transformers` say it.

use std::path::Path;

use candle_lightning::weights::{Export, Pretrained};
use candle_lightning::{Error, Result, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::encoder::{EncoderConfig, Pooling};
use crate::folder::{add_json, json_if_any};

const MODULES_FILE: &str = "modules.json";
const ENCODER_FILE: &str = "sentence_bert_config.json";
const MODEL_FILE: &str = "config_sentence_transformers.json";

/// What comes before and after the encoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Recipe {
    /// A longer text keeps its start.
    pub max_length: usize,
    /// `mean` or `cls`.
    pub pooling: Pooling,
    /// Whether embeddings have a length of 1.
    pub normalize: bool,
    /// The texts by name that the model was published to be prompted with. An export keeps them.
    pub prompts: Value,
}

impl Recipe {
    /// That of a folder or a hub id with this `encoder`. As in `sentence-transformers`, a plain encoder gets the mean.
    pub fn read(source: &Path, encoder: &EncoderConfig) -> Result<Self> {
        let model = Pretrained::open(source)?;
        let refusal = |why: String| Error::Config(format!("{source:?} {why}"));
        let (settings, whole) =
            (json_if_any(&model, ENCODER_FILE)?, json_if_any(&model, MODEL_FILE)?);
        ensure_config!(
            settings["do_lower_case"] != true,
            "the {ENCODER_FILE} of {source:?} has do_lower_case, which is not supported"
        );
        ensure_config!(
            whole["default_prompt_name"].is_null(),
            "{source:?} has a default_prompt_name, which is not supported"
        );
        let of_tokenizer =
            json_if_any(&model, "tokenizer_config.json")?["model_max_length"].as_u64();
        let max_length = settings["max_seq_length"].as_u64().or(of_tokenizer).unwrap_or(u64::MAX);
        let mut recipe = Self {
            max_length: max_length.min(encoder.max_positions() as u64) as usize,
            pooling: Pooling::Mean,
            normalize: false,
            prompts: whole["prompts"].clone(),
        };
        for module in json_if_any(&model, MODULES_FILE)?.as_array().into_iter().flatten() {
            let (kind, path) = (
                module["type"].as_str().unwrap_or_default(),
                module["path"].as_str().unwrap_or_default(),
            );
            match kind.rsplit('.').next() {
                Some("Transformer") if path.is_empty() => {}
                Some("Normalize") => recipe.normalize = true,
                Some("Pooling") if !path.contains(['.', '/', '\\']) => {
                    recipe.pooling = pooling_in(&model.json(&format!("{path}/config.json"))?)
                        .map_err(refusal)?;
                }
                _ => {
                    return Err(refusal(format!(
                        "has the module {kind:?} in {path:?}; only a Transformer, Pooling and Normalize are supported"
                    )));
                }
            }
        }
        Ok(recipe)
    }

    /// Adds the files, in the form that every release of `sentence-transformers` since the second reads.
    pub fn add_to(&self, export: &mut Export, width: usize) {
        let kinds =
            ["Transformer", "Pooling"].into_iter().chain(self.normalize.then_some("Normalize"));
        let module = |(index, kind)| {
            let path = if index == 0 { String::new() } else { format!("{index}_{kind}") };
            json!({ "idx": index, "name": format!("{index}"), "path": path, "type": format!("sentence_transformers.models.{kind}") })
        };
        add_json(export, MODULES_FILE, &kinds.enumerate().map(module).collect());
        add_json(
            export,
            ENCODER_FILE,
            &json!({ "max_seq_length": self.max_length, "do_lower_case": false }),
        );
        let prompts = self.prompts.as_object().cloned().unwrap_or_default();
        add_json(
            export,
            MODEL_FILE,
            &json!({ "prompts": prompts, "similarity_fn_name": "cosine" }),
        );
        let pooling = json!({
            "word_embedding_dimension": width,
            "pooling_mode_cls_token": self.pooling == Pooling::First,
            "pooling_mode_mean_tokens": self.pooling == Pooling::Mean,
        });
        add_json(export, "1_Pooling/config.json", &pooling);
    }
}

/// Older files have a flag for each mode.
fn pooling_in(keys: &Value) -> Result<Pooling, String> {
    let flags = keys.as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
    let mut modes = Vec::from_iter(flags.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")));
    match &keys["pooling_mode"] {
        Value::Array(listed) => modes.extend(listed.iter().filter_map(Value::as_str)),
        single => modes.extend(single.as_str()),
    }
    match modes[..] {
        _ if keys["include_prompt"] == false => {
            Err("pools without include_prompt, which is not supported".into())
        }
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::First),
        _ => Err(format!("pools by {modes:?}, but only mean or cls is supported")),
    }
}
