use std::path::{Path, PathBuf};

use candle_lightning::nn::Init;
use candle_lightning::weights::{Pretrained, Weights};
use candle_lightning::{Error, Result};
use serde::Serialize;
use serde_json::{Value, json};

use super::gpt2::Gpt2Config;
use super::llama_config::{Family, LlamaConfig};
use crate::config::{self, Keys, deserialize_from_keys};
use crate::folder::json_if_any;

/// The keys of a decoder's `config.json` that shape it. Without a `model_type` they are GPT-2's.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum DecoderConfig {
    /// Llama, Mistral, Qwen2 or Qwen3.
    Llama(LlamaConfig),
    /// GPT-2.
    Gpt2(Gpt2Config),
}

deserialize_from_keys!(DecoderConfig);

impl DecoderConfig {
    /// That of a folder or a hub id. A key that asks for other arithmetic than the model's is refused.
    pub fn read(source: impl AsRef<Path>) -> Result<Self> {
        let config = config::read(source.as_ref(), Self::from_keys)?;
        config.check_adapter(source.as_ref())?;
        Ok(config)
    }

    /// Refuses to export a model of this shape with the `config.json` of `source`, if that describes another.
    pub fn check_described_by(&self, source: &Path) -> Result<()> {
        config::check_same(self, &Self::read(source)?, source)
    }

    /// PEFT trains a copy of such a layer, and so unties it.
    fn check_adapter(&self, source: &Path) -> Result<()> {
        let adapter = json_if_any(&Pretrained::open(source)?, "adapter_config.json")?;
        let is_tied = |layer: &&str| {
            ["lm_head", "embed_tokens", "wte"].iter().any(|name| layer.ends_with(name))
        };
        let saved = adapter["modules_to_save"].as_array().into_iter().flatten();
        match saved.filter_map(Value::as_str).find(is_tied).filter(|_| self.has_tied_head()) {
            None => Ok(()),
            Some(layer) => Err(Error::Config(format!(
                "{source:?} has its own {layer}, which its base ties to another layer; merge it with peft first"
            ))),
        }
    }

    fn from_keys(keys: Keys) -> Result<Self> {
        config::refuse_other_than(&keys, json!({ "is_causal": true }))?;
        let family = match keys.get("model_type").and_then(Value::as_str).unwrap_or("gpt2") {
            "gpt2" => return Gpt2Config::from_keys(keys).map(Self::Gpt2),
            "llama" => Family::Llama,
            "mistral" => Family::Mistral,
            "qwen2" => Family::Qwen2,
            "qwen3" => Family::Qwen3,
            other => {
                let known = "llama, mistral, qwen2, qwen3 and gpt2";
                return Err(config::unknown_type(other, "a decoder's", known));
            }
        };
        LlamaConfig::from_keys(family, keys).map(Self::Llama)
    }

    /// The weights of `source`, whether they were saved with the output layer or without.
    pub fn weights(&self, source: impl Into<PathBuf>) -> Weights {
        let (prefix, layers) = match self {
            Self::Llama(_) => ("model", &["embed_tokens.", "layers.", "norm."][..]),
            Self::Gpt2(_) => ("transformer", &["wte.", "wpe.", "h.", "ln_f."][..]),
        };
        let mut weights = Weights::new(source);
        for layer in layers {
            weights = weights.rename(*layer, format!("{prefix}.{layer}"));
        }
        // Old files hold constants: GPT-2's causal mask, and Llama's frequencies.
        let constants = ["*.attn.bias", "*.attn.masked_bias", "*.rotary_emb.inv_freq"];
        weights.unused(constants).unused(self.has_tied_head().then_some("lm_head"))
    }

    /// With `rate` in place of every dropout rate, if it is given.
    pub fn with_dropout(mut self, rate: Option<f32>) -> Self {
        match (&mut self, rate) {
            (_, None) => {}
            (Self::Llama(config), Some(rate)) => config.attention_dropout = rate,
            (Self::Gpt2(config), Some(rate)) => config.set_dropout(rate),
        }
        self
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        match self {
            Self::Llama(config) => config.vocab_size,
            Self::Gpt2(config) => config.vocab_size,
        }
    }

    /// The most tokens that a text may have.
    pub fn max_positions(&self) -> usize {
        match self {
            Self::Llama(config) => config.max_positions(),
            Self::Gpt2(config) => config.n_positions,
        }
    }

    /// The ids that end a text.
    pub fn eos_tokens(&self) -> Vec<u32> {
        let ids = match self {
            Self::Llama(config) => &config.eos_token_id,
            Self::Gpt2(config) => &config.eos_token_id,
        };
        config::token_ids(ids)
    }

    /// The name of its class in `transformers`.
    pub fn class(&self) -> &'static str {
        match self {
            Self::Llama(config) => match config.model_type {
                Family::Llama => "LlamaForCausalLM",
                Family::Mistral => "MistralForCausalLM",
                Family::Qwen2 => "Qwen2ForCausalLM",
                Family::Qwen3 => "Qwen3ForCausalLM",
            },
            Self::Gpt2(_) => "GPT2LMHeadModel",
        }
    }

    /// The layers that PEFT adapts by default.
    pub fn usual_lora_targets(&self) -> &'static [&'static str] {
        match self {
            Self::Llama(_) => &["q_proj", "v_proj"],
            Self::Gpt2(_) => &["c_attn"],
        }
    }

    /// Those that it means by `all-linear`: all but the output layer.
    pub fn all_lora_targets(&self) -> &'static [&'static str] {
        match self {
            Self::Llama(_) => {
                &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
            }
            Self::Gpt2(_) => &["c_attn", "c_proj", "c_fc"],
        }
    }

    pub(super) fn has_tied_head(&self) -> bool {
        match self {
            Self::Llama(config) => config.tie_word_embeddings,
            Self::Gpt2(config) => config.tie_word_embeddings != Some(false),
        }
    }

    pub(super) fn init(&self) -> Init {
        let stdev = match self {
            Self::Llama(config) => config.initializer_range,
            Self::Gpt2(config) => config.initializer_range,
        };
        Init::Randn { mean: 0., stdev }
    }

    /// How far back some of its layers see, if that is limited.
    pub(super) fn window(&self) -> Option<usize> {
        match self {
            Self::Llama(config) => config.window(),
            Self::Gpt2(_) => None,
        }
    }
}
