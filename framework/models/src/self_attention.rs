//! Attention in both directions, as in BERT and ViT.

use candle_lightning::candle::{Result, Tensor};
use candle_lightning::nn::{self, Linear, VarBuilder, ops};

pub(crate) struct SelfAttention {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    heads: usize,
    dropout: f32,
}

pub(crate) struct AttentionConfig {
    pub width: usize,
    pub heads: usize,
    pub dropout: f32,
    pub qkv_bias: bool,
    /// Of the layers for queries, keys, values and the output.
    pub names: [&'static str; 4],
}

/// From (batch, tokens, width) to (batch, heads, tokens, depth).
pub(crate) fn project(x: &Tensor, layer: &Linear, heads: usize) -> Result<Tensor> {
    let [split] = ops::split_heads(&x.apply(layer)?, heads)?;
    Ok(split)
}

impl SelfAttention {
    pub fn new(config: AttentionConfig, vb: &VarBuilder) -> Result<Self> {
        let AttentionConfig { width, heads, dropout, qkv_bias, names } = config;
        let [query, key, value, output] = names;
        let square = |name, bias| nn::linear_b(width, width, bias, vb.pp(name));
        Ok(Self {
            query: square(query, qkv_bias)?,
            key: square(key, qkv_bias)?,
            value: square(value, qkv_bias)?,
            output: square(output, true)?,
            heads,
            dropout,
        })
    }

    /// `mask` is (batch, tokens), and zero at padding.
    pub fn forward(&self, x: &Tensor, mask: Option<&Tensor>, train: bool) -> Result<Tensor> {
        let queries = project(x, &self.query, self.heads)?;
        let keys = project(x, &self.key, self.heads)?;
        let values = project(x, &self.value, self.heads)?;
        let mut attention = ops::Attention::new().dropout(if train { self.dropout } else { 0. });
        if let Some(mask) = mask {
            attention = attention.key_padding(mask);
        }
        ops::merge_heads(&attention.forward(&queries, &keys, &values)?)?.apply(&self.output)
    }
}
