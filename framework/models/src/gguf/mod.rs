//! The Llama family as GGUF, the format of llama.cpp.

mod tensors;
mod vocabulary;

use std::io;
use std::path::Path;

use candle_lightning::candle::quantized::gguf_file::{self, Value};
use candle_lightning::checkpoint::Tensors;
use candle_lightning::nn::Activation;
use candle_lightning::prelude::*;
use candle_lightning::{ensure_config, files};

use crate::decoder::{DecoderConfig, Family, LlamaConfig};
use crate::rope::Scaling;
use crate::text::Formatter;

/// The description of a model and its tokenizer, ready for the weights.
#[derive(Debug)]
pub struct Gguf {
    config: LlamaConfig,
    metadata: Metadata,
}

#[derive(Debug, Default)]
struct Metadata(Vec<(String, Value)>);

impl Metadata {
    fn set(&mut self, key: impl Into<String>, value: Value) {
        self.0.push((key.into(), value));
    }
}

impl Gguf {
    /// Refuses a model or a tokenizer that llama.cpp would run differently.
    pub fn new(config: &DecoderConfig, formatter: &Formatter) -> Result<Self> {
        let DecoderConfig::Llama(llama) = config else { return Err(other_family()) };
        let mut metadata = describe(llama)?;
        vocabulary::describe(formatter, llama.vocab_size, &mut metadata)?;
        Ok(Self { config: llama.clone(), metadata })
    }

    /// Writes a decoder's `weights`, with matrices in the type that they have and all else in f32.
    pub fn write(&self, path: &Path, weights: Tensors) -> Result<()> {
        let tensors = tensors::convert(&self.config, weights)?;
        let tensors: Vec<_> =
            tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let metadata: Vec<_> =
            self.metadata.0.iter().map(|(key, value)| (key.as_str(), value)).collect();
        files::write_atomically(path, |file| {
            gguf_file::write(file, &metadata, &tensors).map_err(io::Error::other)
        })
    }
}

fn other_family() -> Error {
    Error::Config("GGUF is written for Llama, Mistral, Qwen2 and Qwen3 only".into())
}

fn describe(config: &LlamaConfig) -> Result<Metadata> {
    let architecture = match config.family {
        Family::Llama | Family::Mistral | Family::Ministral => "llama",
        Family::Qwen2 => "qwen2",
        Family::Qwen3 => "qwen3",
        _ => return Err(other_family()),
    };
    ensure_config!(
        matches!(config.hidden_act, Activation::Silu | Activation::Swish),
        "GGUF needs a hidden_act of silu"
    );
    ensure_config!(
        config.family != Family::Qwen3 || !config.has_output_bias(),
        "GGUF has no attention_bias for Qwen3"
    );
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", Value::String(architecture.into()));
    let mut set = |key: &str, value| metadata.set(format!("{architecture}.{key}"), value);
    let count = |count: usize| Value::U32(count.try_into().unwrap_or(u32::MAX));

    // llama.cpp has neither windows nor dynamic scaling for these models. Up to this length they do nothing.
    let context = match config.rope_parameters.scaling {
        Scaling::Dynamic { .. } => config.max_position_embeddings,
        _ => config.max_positions(),
    };
    set("context_length", count(context.min(config.window().unwrap_or(usize::MAX))));
    set("vocab_size", count(config.vocab_size));
    set("embedding_length", count(config.hidden_size));
    set("feed_forward_length", count(config.intermediate_size));
    set("block_count", count(config.num_hidden_layers));
    set("attention.head_count", count(config.num_attention_heads));
    set("attention.head_count_kv", count(config.kv_heads()));
    set("attention.key_length", count(config.depth()));
    set("attention.value_length", count(config.depth()));
    set("attention.layer_norm_rms_epsilon", Value::F32(config.rms_norm_eps as f32));
    set("rope.dimension_count", count(config.depth()));
    set("rope.freq_base", Value::F32(config.rope_parameters.rope_theta as f32));
    let scaling = match config.rope_parameters.scaling {
        Scaling::Default | Scaling::Dynamic { .. } => None,
        Scaling::Llama3 { .. } => {
            ensure_config!(
                architecture == "llama",
                "GGUF has Llama 3's rope scaling only for Llama"
            );
            None
        }
        Scaling::Longrope(_) => {
            return Err(Error::Config("GGUF is not written with longrope".into()));
        }
        Scaling::Linear { .. } => Some("linear"),
        Scaling::Yarn(yarn) => {
            ensure_config!(
                yarn.is_usual(),
                "GGUF has YaRN only with its usual betas and attention factor"
            );
            set(
                "rope.scaling.original_context_length",
                count(yarn.original_max_position_embeddings),
            );
            Some("yarn")
        }
    };
    if let Some(scaling) = scaling {
        set("rope.scaling.type", Value::String(scaling.into()));
        set("rope.scaling.factor", Value::F32(config.rope_parameters.factor() as f32));
    }
    Ok(metadata)
}
