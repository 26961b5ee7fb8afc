//! The members of the Llama family: the keys that each has of its own, and its defaults in `transformers`.

use candle_lightning::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{self, Keys, LayerType};
use crate::rope::{self, OlderKeys, Rope};

const KNOWN: &str = "llama, mistral, ministral, qwen2, qwen3, qwen3_moe, gemma3_text, phi3, smollm3, granite, \
    granitemoehybrid and gpt2";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "model_type", rename_all = "snake_case")]
pub(crate) enum Family {
    Llama,
    Mistral,
    Ministral,
    Qwen2,
    Qwen3,
    Qwen3Moe(Experts),
    Gemma3Text {
        query_pre_attn_scalar: f64,
        sliding_rope_parameters: Rope,
    },
    /// Phi-4 too.
    Phi3 {
        resid_pdrop: f32,
    },
    Smollm3 {
        /// Despite its name, 1 for each layer that rotates.
        no_rope_layers: Vec<u8>,
    },
    Granite(Multipliers),
    /// Granite 4, if it has neither experts nor state-space layers.
    #[serde(rename = "granitemoehybrid")]
    Granite4 {
        #[serde(flatten)]
        multipliers: Multipliers,
        shared_intermediate_size: usize,
        position_embedding_type: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Experts {
    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub norm_topk_prob: bool,
    pub decoder_sparse_step: usize,
    pub mlp_only_layers: Option<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Multipliers {
    pub embedding_multiplier: f64,
    pub attention_multiplier: f64,
    pub residual_multiplier: f64,
    /// It divides.
    pub logits_scaling: f64,
}

impl Family {
    /// Its class in `transformers`.
    pub fn class(&self) -> &'static str {
        match self {
            Self::Llama => "LlamaForCausalLM",
            Self::Mistral => "MistralForCausalLM",
            Self::Ministral => "MinistralForCausalLM",
            Self::Qwen2 => "Qwen2ForCausalLM",
            Self::Qwen3 => "Qwen3ForCausalLM",
            Self::Qwen3Moe(_) => "Qwen3MoeForCausalLM",
            Self::Gemma3Text { .. } => "Gemma3ForCausalLM",
            Self::Phi3 { .. } => "Phi3ForCausalLM",
            Self::Smollm3 { .. } => "SmolLM3ForCausalLM",
            Self::Granite(_) => "GraniteForCausalLM",
            Self::Granite4 { .. } => "GraniteMoeHybridForCausalLM",
        }
    }
}

/// Brings the `keys` of this `model_type` into the one form that is parsed, with its defaults.
pub(super) fn complete(model_type: &str, keys: &mut Keys) -> Result<()> {
    match model_type {
        "qwen3_moe" => config::rename(keys, [("num_local_experts", "num_experts")]),
        "gemma3_text" => config::rename(keys, [("hidden_activation", "hidden_act")]),
        _ => {}
    }
    config::fill_in(keys, own_defaults(model_type)?);
    config::fill_in(
        keys,
        json!({
            "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": false, "attention_dropout": 0.,
            "attention_bias": false, "mlp_bias": false, "sliding_window": 4096, "use_sliding_window": false,
            "max_window_layers": 28, "initializer_range": 0.02, "max_position_embeddings": 2048, "eos_token_id": 2,
        }),
    );
    match model_type {
        "gemma3_text" => return complete_gemma(keys),
        "smollm3" => {
            let interval = config::interval(keys, "no_rope_layer_interval", 4)?;
            config::fill_in_by_layer(keys, "no_rope_layers", |layer| {
                u8::from((layer + 1) % interval != 0)
            });
            return rope::gather_keys(keys, 2e6);
        }
        // The loss that balances the experts is added only with it.
        "qwen3_moe" => config::refuse_other_than(keys, json!({ "output_router_logits": false }))?,
        "granitemoehybrid" => config::refuse_other_than(keys, json!({ "num_local_experts": 0 }))?,
        _ => {}
    }
    rope::gather_keys(keys, 1e4)
}

fn complete_gemma(keys: &mut Keys) -> Result<()> {
    let supported = json!({
        "final_logit_softcapping": null, "attn_logit_softcapping": null, "use_bidirectional_attention": false,
    });
    config::refuse_other_than(keys, supported)?;
    let interval = config::interval(keys, "sliding_window_pattern", 6)?;
    config::fill_in_by_layer(keys, "layer_types", |layer| {
        LayerType::of((layer + 1) % interval != 0)
    });
    let full = OlderKeys { theta: "rope_theta", usual_theta: 1e6, is_scaled: true };
    let windowed = OlderKeys { theta: "rope_local_base_freq", usual_theta: 1e4, is_scaled: false };
    rope::gather_keys_by_layer(keys, [full, windowed])
}

fn own_defaults(model_type: &str) -> Result<Value> {
    Ok(match model_type {
        "llama" => json!({}),
        "mistral" | "ministral" => {
            json!({ "max_position_embeddings": 131_072, "num_key_value_heads": 8 })
        }
        "qwen2" | "qwen3" => json!({
            "max_position_embeddings": 32_768, "eos_token_id": null, "num_key_value_heads": 32,
            "head_dim": (model_type == "qwen3").then_some(128),
        }),
        "qwen3_moe" => json!({
            "max_position_embeddings": 32_768, "eos_token_id": null, "num_key_value_heads": 4, "num_experts": 128,
            "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1,
        }),
        "gemma3_text" => json!({
            "max_position_embeddings": 131_072, "eos_token_id": 1, "pad_token_id": 0, "num_key_value_heads": 4,
            "head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        }),
        "phi3" => json!({
            "max_position_embeddings": 4096, "eos_token_id": 32_000,
            "pad_token_id": 32_000, "rms_norm_eps": 1e-5, "sliding_window": null, "resid_pdrop": 0.,
        }),
        "smollm3" => json!({
            "max_position_embeddings": 32_768, "eos_token_id": 128_001, "pad_token_id": 128_004, "num_key_value_heads": 4,
            "sliding_window": null, "tie_word_embeddings": true,
        }),
        "granite" | "granitemoehybrid" => json!({
            "embedding_multiplier": 1., "attention_multiplier": 1., "residual_multiplier": 1., "logits_scaling": 1.,
            "shared_intermediate_size": 1024,
        }),
        other => return Err(config::unknown_type(other, "a decoder's", KNOWN)),
    })
}
