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
        let (queries, keys, values) =
            (x.apply(&self.query)?, x.apply(&self.key)?, x.apply(&self.value)?);
        let mut attention = ops::Attention::new().dropout(if train { self.dropout } else { 0. });
        if let Some(mask) = mask {
            attention = attention.key_padding(mask);
        }
        attention.forward_merged(&queries, &keys, &values, self.heads)?.apply(&self.output)
    }
}
