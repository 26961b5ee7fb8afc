//! The ways in which Llama, Mistral, Qwen2 and Qwen3 differ.

use candle_lightning::nn::Activation;
use candle_lightning::{Result, check_count, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::rope::{self, Rope, Scaling};
use crate::config::{self, Keys};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

/// The keys of a model of the Llama family. Each member heeds those that its class in `transformers` does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LlamaConfig {
    pub(crate) model_type: Family,
    pub(crate) vocab_size: usize,
    /// The `vocab_size` of the published weights, if it is another. This key is our own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) resized_from: Option<usize>,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub(crate) hidden_act: Activation,
    pub(crate) max_position_embeddings: usize,
    pub(crate) rms_norm_eps: f64,
    pub(crate) rope_parameters: Rope,
    pub(super) tie_word_embeddings: bool,
    pub(super) attention_dropout: f32,
    attention_bias: bool,
    mlp_bias: bool,
    sliding_window: Option<usize>,
    use_sliding_window: bool,
    max_window_layers: usize,
    layer_types: Option<Vec<LayerType>>,
    pub(super) initializer_range: f64,
    pad_token_id: Option<i64>,
    pub(super) eos_token_id: Value,
}

impl LlamaConfig {
    pub(super) fn from_keys(family: Family, mut keys: Keys) -> Result<Self> {
        let mut defaults = match family {
            Family::Llama => json!({ "max_position_embeddings": 2048, "eos_token_id": 2 }),
            Family::Mistral => json!({
                "max_position_embeddings": 131_072,
                "eos_token_id": 2,
                "num_key_value_heads": 8,
            }),
            Family::Qwen2 | Family::Qwen3 => json!({
                "max_position_embeddings": 32_768,
                "eos_token_id": null,
                "num_key_value_heads": 32,
                "head_dim": (family == Family::Qwen3).then_some(128),
            }),
        };
        let shared = json!({
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": false,
            "attention_dropout": 0.,
            "attention_bias": false,
            "mlp_bias": false,
            "sliding_window": 4096,
            "use_sliding_window": false,
            "max_window_layers": 28,
            "initializer_range": 0.02,
        });
        for (key, value) in shared.as_object().into_iter().flatten() {
            defaults[key] = value.clone();
        }
        let positions = "max_position_embeddings";
        let max_positions = keys.get(positions).unwrap_or(&defaults[positions]).clone();
        rope::gather_keys(&mut keys, &max_positions)?;
        config::refuse_other_than(&keys, json!({ "per_layer_config": {} }))?;
        let config: Self = config::parse(keys, defaults)?;
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let layers = self.num_hidden_layers;
        config::check_sizes(layers, self.hidden_size, self.num_attention_heads)?;
        config::check_divides(self.kv_heads(), self.num_attention_heads, "num_attention_heads")?;
        check_count("head_dim", self.depth(), config::MAX_SIZE)?;
        ensure_config!(
            self.depth().is_multiple_of(2),
            "head_dim must be even, got {}",
            self.depth()
        );
        let Rope { rope_theta, .. } = self.rope_parameters;
        let factor = self.rope_parameters.factor();
        ensure_config!(
            rope_theta > 1. && factor > 0.,
            "rope_theta must be above 1 and its factor above 0, got {rope_theta} and {factor}"
        );
        ensure_config!(self.window() != Some(0), "sliding_window must be above 0");
        ensure_config!(
            self.layer_types.as_ref().is_none_or(|types| types.len() == layers),
            "layer_types must have an entry for each of the {layers} layers"
        );
        Ok(())
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    /// Of a head.
    pub(crate) fn depth(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// Some scalings are published with the positions that the model had before them.
    pub(crate) fn max_positions(&self) -> usize {
        let original = match self.rope_parameters.scaling {
            Scaling::Yarn(yarn) => yarn.original_max_position_embeddings,
            Scaling::Dynamic { .. } => self.max_position_embeddings,
            _ => 0,
        };
        let stretched = (original as f64 * self.rope_parameters.factor()) as usize;
        stretched.max(self.max_position_embeddings)
    }

    pub(super) fn has_qkv_bias(&self) -> bool {
        self.model_type == Family::Qwen2 || self.has_output_bias()
    }

    pub(crate) fn has_output_bias(&self) -> bool {
        self.attention_bias && matches!(self.model_type, Family::Llama | Family::Qwen3)
    }

    pub(super) fn has_mlp_bias(&self) -> bool {
        self.mlp_bias && self.model_type == Family::Llama
    }

    /// A negative id counts from the end, as in PyTorch.
    pub(super) fn padding_idx(&self) -> Option<usize> {
        self.pad_token_id.map(|id| if id < 0 { id + self.vocab_size as i64 } else { id } as usize)
    }

    /// The tokens that a windowed layer sees, if there is such a layer.
    pub(crate) fn window(&self) -> Option<usize> {
        self.sliding_window.filter(|_| (0..self.num_hidden_layers).any(|at| self.is_windowed(at)))
    }

    pub(super) fn is_windowed(&self, layer: usize) -> bool {
        let listed = self.layer_types.as_ref().and_then(|types| types.get(layer));
        let is_listed = listed.map(|&kind| kind == LayerType::SlidingAttention);
        match self.model_type {
            Family::Llama => false,
            Family::Mistral => is_listed.unwrap_or(true),
            Family::Qwen2 | Family::Qwen3 => {
                self.use_sliding_window && is_listed.unwrap_or(layer >= self.max_window_layers)
            }
        }
    }
}
