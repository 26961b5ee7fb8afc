//! The names and layouts that llama.cpp has for a decoder's tensors.

use std::collections::BTreeMap;

use candle_lightning::candle::quantized::{GgmlDType, QTensor};
use candle_lightning::checkpoint::Tensors;
use candle_lightning::prelude::*;

use crate::decoder::{Family, LlamaConfig};
use crate::rope::{Reach, Rope, Scaling};

fn layer_name(ours: &str) -> Option<&'static str> {
    Some(match ours {
        "model.embed_tokens" => "token_embd",
        "model.norm" => "output_norm",
        "lm_head" => "output",
        "input_layernorm" => "attn_norm",
        "self_attn.q_proj" => "attn_q",
        "self_attn.k_proj" => "attn_k",
        "self_attn.v_proj" => "attn_v",
        "self_attn.o_proj" => "attn_output",
        "self_attn.q_norm" => "attn_q_norm",
        "self_attn.k_norm" => "attn_k_norm",
        "post_attention_layernorm" => "ffn_norm",
        "mlp.gate_proj" => "ffn_gate",
        "mlp.up_proj" => "ffn_up",
        "mlp.down_proj" => "ffn_down",
        _ => return None,
    })
}

fn tensor_name(ours: &str) -> Option<String> {
    let (layer, kind) = ours.rsplit_once('.')?;
    let Some(numbered) = layer.strip_prefix("model.layers.") else {
        return Some(format!("{}.{kind}", layer_name(layer)?));
    };
    let (number, layer) = numbered.split_once('.')?;
    Some(format!("blk.{number}.{}.{kind}", layer_name(layer)?))
}

/// We rotate each half of a head against the other. For Llama, llama.cpp rotates neighbours.
fn interleave_halves(rows: &Tensor, depth: usize) -> Result<Tensor> {
    let halves = rows.reshape((rows.dim(0)? / depth, 2, depth / 2, ()))?;
    Ok(halves.transpose(1, 2)?.reshape(rows.shape())?)
}

/// What llama.cpp divides each plain frequency by.
fn frequency_factors(config: &LlamaConfig) -> Result<Tensor> {
    let scaled = &config.rope_parameters;
    let plain = Rope { scaling: Scaling::Default, ..scaled.clone() };
    let [plain, scaled] =
        [&plain, scaled].map(|rope| rope.frequencies(config.depth(), Reach::default()));
    let pairs = plain.into_iter().zip(scaled);
    Ok(Tensor::from_iter(pairs.map(|(plain, scaled)| (plain / scaled) as f32), &Device::Cpu)?)
}

pub(super) fn convert(config: &LlamaConfig, weights: Tensors) -> Result<BTreeMap<String, QTensor>> {
    let is_llama = matches!(config.family, Family::Llama | Family::Mistral | Family::Ministral);
    let mut converted = BTreeMap::new();
    for (ours, mut tensor) in weights {
        let name = tensor_name(&ours)
            .ok_or_else(|| Error::Config(format!("GGUF has no place for {ours}")))?;
        if is_llama && (name.contains(".attn_q.") || name.contains(".attn_k.")) {
            tensor = interleave_halves(&tensor, config.depth())?;
        }
        let dtype = match tensor.dtype() {
            DType::F16 if tensor.rank() == 2 => GgmlDType::F16,
            DType::BF16 if tensor.rank() == 2 => GgmlDType::BF16,
            _ => GgmlDType::F32,
        };
        // Candle reads the whole storage of what it is given, and so needs a tensor that has no other part.
        converted.insert(name, QTensor::quantize(&tensor.force_contiguous()?, dtype)?);
    }
    if matches!(config.rope_parameters.scaling, Scaling::Llama3 { .. }) {
        let factors = QTensor::quantize(&frequency_factors(config)?, GgmlDType::F32)?;
        converted.insert("rope_freqs.weight".into(), factors);
    }
    Ok(converted)
}
