//! Attention in both directions, as in BERT and ViT.

use candle_lightning::candle::{Result, Tensor};
use candle_lightning::nn::{self, Linear, LinearConfig, VarBuilder, ops};

use crate::projections::Projections;
use crate::rope::Angles;

pub(crate) struct SelfAttention {
    qkv: Projections<3>,
    output: Linear,
    heads: usize,
    dropout: f32,
}

pub(crate) struct AttentionConfig {
    pub width: usize,
    pub heads: usize,
    pub dropout: f32,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Of the layers for queries, keys and values, which may be one, and then of that for the output.
    pub names: &'static [&'static str],
}

/// Which tokens see which, and how they turn if that is what tells their positions.
#[derive(Clone, Default)]
pub(crate) struct Sight {
    pub attention: ops::Attention,
    pub angles: Option<Angles>,
}

impl SelfAttention {
    pub fn new(config: AttentionConfig, vb: &VarBuilder) -> Result<Self> {
        let AttentionConfig { width, heads, dropout, qkv_bias, output_bias, names } = config;
        let (output, qkv) = names.split_last().expect("it has names");
        let options = LinearConfig { bias: qkv_bias, ..Default::default() };
        Ok(Self {
            qkv: Projections::new(width, [width; 3], qkv, options, vb)?,
            output: nn::linear_b(width, width, output_bias, vb.pp(output))?,
            heads,
            dropout,
        })
    }

    pub fn forward(&self, x: &Tensor, sight: &Sight, train: bool) -> Result<Tensor> {
        let [mut queries, mut keys, values] = self.qkv.forward(x)?;
        if let Some(angles) = &sight.angles {
            (queries, keys) = (angles.rotate(&queries)?, angles.rotate(&keys)?);
        }
        let attention = sight.attention.clone().dropout(if train { self.dropout } else { 0. });
        attention.forward_merged(&queries, &keys, &values, self.heads)?.apply(&self.output)
    }
}
