//! The ways in which the members of the Llama family differ.

use candle_lightning::nn::{Activation, Init, LinearConfig};
use candle_lightning::{Result, check_count, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::family::{self, Experts, Family, Multipliers};
use crate::config::{self, Keys, LayerType};
use crate::rope::{Rope, Scaling};

const MAX_EXPERTS: usize = 4096;

/// The keys of a model of the Llama family. Each member heeds those that its class in `transformers` does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LlamaConfig {
    #[serde(flatten)]
    pub(crate) family: Family,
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
    pub(super) fn from_keys(model_type: &str, mut keys: Keys) -> Result<Self> {
        family::complete(model_type, &mut keys)?;
        config::refuse_other_than(&keys, json!({ "per_layer_config": {} }))?;
        let config: Self = config::parse(keys, json!({}))?;
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let layers = self.num_hidden_layers;
        config::check_sizes(layers, self.hidden_size, self.num_attention_heads)?;
        config::check_divides(self.kv_heads(), self.num_attention_heads, "num_attention_heads")?;
        check_count("head_dim", self.depth(), config::MAX_SIZE)?;
        for is_windowed in [false, true] {
            self.rope(is_windowed)
                .check(self.depth(), matches!(self.family, Family::Phi3 { .. }))?;
        }
        let Multipliers { attention_multiplier, logits_scaling, .. } = self.multipliers();
        ensure_config!(
            attention_multiplier.is_finite() && logits_scaling > 0.,
            "query_pre_attn_scalar and logits_scaling must be above 0"
        );
        match &self.family {
            Family::Smollm3 { no_rope_layers } => ensure_config!(
                no_rope_layers.len() >= layers,
                "no_rope_layers must have an entry for each of the {layers} layers"
            ),
            // Without the list, all layers are state-space layers.
            Family::Granite4 { .. } => {
                ensure_config!(self.layer_types.is_some(), "missing field `layer_types`")
            }
            Family::Qwen3Moe(experts) if experts.num_experts > 0 => {
                check_count("num_experts", experts.num_experts, MAX_EXPERTS)?;
                check_count(
                    "num_experts_per_tok",
                    experts.num_experts_per_tok,
                    experts.num_experts,
                )?;
                check_count("decoder_sparse_step", experts.decoder_sparse_step, usize::MAX)?;
            }
            _ => {}
        }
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

    /// That of the layers that see all tokens, or of those that have a window.
    pub(super) fn rope(&self, is_windowed: bool) -> &Rope {
        match &self.family {
            Family::Gemma3Text { sliding_rope_parameters, .. } if is_windowed => {
                sliding_rope_parameters
            }
            _ => &self.rope_parameters,
        }
    }

    pub(super) fn rotates(&self, layer: usize) -> bool {
        match &self.family {
            Family::Smollm3 { no_rope_layers } => no_rope_layers[layer] != 0,
            Family::Granite4 { position_embedding_type, .. } => {
                position_embedding_type.as_deref() == Some("rope")
            }
            _ => true,
        }
    }

    /// Granite's names for what any member scales by.
    pub(super) fn multipliers(&self) -> Multipliers {
        let usual = Multipliers {
            embedding_multiplier: 1.,
            attention_multiplier: (self.depth() as f64).powf(-0.5),
            residual_multiplier: 1.,
            logits_scaling: 1.,
        };
        match self.family {
            Family::Granite(multipliers) | Family::Granite4 { multipliers, .. } => multipliers,
            Family::Gemma3Text { query_pre_attn_scalar, .. } => Multipliers {
                embedding_multiplier: (self.hidden_size as f64).sqrt(),
                attention_multiplier: query_pre_attn_scalar.powf(-0.5),
                ..usual
            },
            _ => usual,
        }
    }

    /// Those that a `layer` has in place of one network.
    pub(super) fn experts(&self, layer: usize) -> Option<&Experts> {
        let Family::Qwen3Moe(experts) = &self.family else { return None };
        let is_listed = experts.mlp_only_layers.iter().flatten().any(|&dense| dense == layer);
        let is_due = (layer + 1).is_multiple_of(experts.decoder_sparse_step);
        (experts.num_experts > 0 && is_due && !is_listed).then_some(experts)
    }

    pub(super) fn init(&self) -> Init {
        Init::Randn { mean: 0., stdev: self.initializer_range }
    }

    pub(super) fn linear(&self, bias: bool) -> LinearConfig {
        LinearConfig { bias, init: Some(self.init()), ..Default::default() }
    }

    pub(super) fn is_gemma(&self) -> bool {
        matches!(self.family, Family::Gemma3Text { .. })
    }

    pub(super) fn normalises_heads(&self) -> bool {
        self.is_gemma() || matches!(self.family, Family::Qwen3 | Family::Qwen3Moe(_))
    }

    pub(super) fn has_qkv_bias(&self) -> bool {
        self.family == Family::Qwen2 || self.has_output_bias()
    }

    pub(crate) fn has_output_bias(&self) -> bool {
        use Family::*;
        self.attention_bias && !matches!(self.family, Mistral | Ministral | Qwen2 | Phi3 { .. })
    }

    pub(super) fn has_mlp_bias(&self) -> bool {
        self.mlp_bias
            && matches!(self.family, Family::Llama | Family::Smollm3 { .. } | Family::Granite(_))
    }

    pub(super) fn residual_dropout(&self) -> f32 {
        if let Family::Phi3 { resid_pdrop } = self.family { resid_pdrop } else { 0. }
    }

    pub(super) fn set_dropout(&mut self, rate: f32) {
        self.attention_dropout = rate;
        if let Family::Phi3 { resid_pdrop } = &mut self.family {
            *resid_pdrop = rate;
        }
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
        match self.family {
            Family::Llama | Family::Granite(_) | Family::Granite4 { .. } => false,
            Family::Phi3 { .. } => true,
            Family::Mistral | Family::Ministral | Family::Gemma3Text { .. } => {
                is_listed.unwrap_or(true)
            }
            Family::Qwen2 | Family::Qwen3 => {
                self.use_sliding_window && is_listed.unwrap_or(layer >= self.max_window_layers)
            }
            Family::Qwen3Moe(_) => self.use_sliding_window,
            Family::Smollm3 { .. } => {
                is_listed.unwrap_or(self.use_sliding_window && !self.rotates(layer))
            }
        }
    }
}
