//! PyTorch's `MultiheadAttention` and `TransformerEncoderLayer` with `batch_first`, under its names of weights.
//!
//! Masks are those of an [`Attention`], which has PyTorch's [`key_padding_mask`](Attention::key_padding_mask) too.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*, ops::Attention};
//!
//! let config = nn::TransformerConfig::new(16, 4).dim_feedforward(32).norm_first(true);
//! let layer = nn::ParamStore::new(0).build(|vb| nn::transformer_encoder_layer(config, vb))?;
//! let x = nn::Rng::new(0).randn((2, 5, 16), &Device::Cpu)?;
//! assert_eq!(layer.forward(&x, &Attention::new().causal(true), false)?.dims(), [2, 5, 16]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{Module, ModuleT, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use super::activation::Activation;
use super::layer_norm::{LayerNorm, layer_norm};
use super::linear::{Linear, LinearConfig, linear, linear_with};
use super::sequential::{SequentialT, seq_t};
use crate::graph::operand;
use crate::ops::{self, Attention, Dropout};
use crate::params::init;

/// Attention between projections of (batch, tokens, width), and a projection of its result.
#[derive(Clone, Debug)]
pub struct MultiheadAttention {
    /// Those of the queries, the keys and the values, one below the other.
    in_weight: Tensor,
    in_bias: Tensor,
    out_proj: Linear,
    heads: usize,
    dropout: f32,
}

/// A layer that in training drops attention weights with the probability `dropout`.
pub fn multihead_attention(
    width: usize,
    heads: usize,
    dropout: f32,
    vb: VarBuilder,
) -> Result<MultiheadAttention> {
    if width == 0 || !width.is_multiple_of(heads) {
        bail!("multihead_attention: a width of {width} does not divide into {heads} heads")
    }
    let xavier = (6. / (4. * width as f64)).sqrt();
    let xavier = Init::Uniform { lo: -xavier, up: xavier };
    let with_zero_bias =
        LinearConfig { init: Some(init::fan_in_uniform(width)), ..Default::default() };
    Ok(MultiheadAttention {
        in_weight: vb.get_with_hints((width.saturating_mul(3), width), "in_proj_weight", xavier)?,
        in_bias: vb.get_with_hints(3 * width, "in_proj_bias", init::ZERO)?,
        out_proj: linear_with(width, width, with_zero_bias, vb.pp("out_proj"))?,
        heads,
        dropout,
    })
}

impl MultiheadAttention {
    /// From each token of `query` to those of `key` and `value`, which may be more or fewer. The layer's dropout replaces any of
    /// the `masks`.
    pub fn forward(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        masks: &Attention,
        train: bool,
    ) -> Result<Tensor> {
        let attention = masks.clone().dropout(if train { self.dropout } else { 0. });
        let attended = if query.id() == key.id() && key.id() == value.id() {
            let all = Linear::new(self.in_weight.clone(), Some(self.in_bias.clone()));
            attention.forward_qkv(&all.forward(query)?, self.heads)
        } else {
            let width = self.in_weight.dim(1)?;
            let project = |part: usize, x| {
                let own = |all| operand(all).narrow(0, part * width, width);
                Linear::new(own(&self.in_weight)?, Some(own(&self.in_bias)?)).forward(x)
            };
            attention.forward_merged(
                &project(0, query)?,
                &project(1, key)?,
                &project(2, value)?,
                self.heads,
            )
        }?;
        self.out_proj.forward(&attended)
    }
}

/// The options of [`transformer_encoder_layer`], with PyTorch's defaults.
#[derive(Clone, Copy, Debug)]
pub struct TransformerConfig {
    width: usize,
    heads: usize,
    dim_feedforward: usize,
    dropout: f32,
    activation: Activation,
    layer_norm_eps: f64,
    norm_first: bool,
}

impl TransformerConfig {
    /// With 2,048 inner units, ReLU, a dropout of 0.1, and each norm after its sum.
    pub fn new(width: usize, heads: usize) -> Self {
        Self {
            width,
            heads,
            dim_feedforward: 2048,
            dropout: 0.1,
            activation: Activation::Relu,
            layer_norm_eps: 1e-5,
            norm_first: false,
        }
    }

    /// Sets the number of inner units.
    pub fn dim_feedforward(self, dim_feedforward: usize) -> Self {
        Self { dim_feedforward, ..self }
    }

    /// Sets the probability of all four dropouts.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// Sets that of the inner units.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets what the norms add to the variance.
    pub fn layer_norm_eps(self, layer_norm_eps: f64) -> Self {
        Self { layer_norm_eps, ..self }
    }

    /// Puts each norm before its branch.
    pub fn norm_first(self, norm_first: bool) -> Self {
        Self { norm_first, ..self }
    }
}

/// Self-attention and then a feed-forward network, each with a residual connection and a norm.
pub struct TransformerEncoderLayer {
    self_attn: MultiheadAttention,
    feed_forward: SequentialT,
    norms: [LayerNorm; 2],
    dropout: Dropout,
    norm_first: bool,
}

/// One layer. `TransformerEncoder` has its layers under `layers.0`, `layers.1` and so on.
pub fn transformer_encoder_layer(
    config: TransformerConfig,
    vb: VarBuilder,
) -> Result<TransformerEncoderLayer> {
    let TransformerConfig { width, dim_feedforward, dropout, .. } = config;
    let norm = |name| layer_norm(width, config.layer_norm_eps, vb.pp(name));
    Ok(TransformerEncoderLayer {
        self_attn: multihead_attention(width, config.heads, dropout, vb.pp("self_attn"))?,
        feed_forward: seq_t()
            .add(linear(width, dim_feedforward, vb.pp("linear1"))?)
            .add(config.activation)
            .add(Dropout::new(dropout))
            .add(linear(dim_feedforward, width, vb.pp("linear2"))?),
        norms: [norm("norm1")?, norm("norm2")?],
        dropout: Dropout::new(dropout),
        norm_first: config.norm_first,
    })
}

impl TransformerEncoderLayer {
    /// [`ModuleT::forward_t`] with `masks`.
    pub fn forward(&self, x: &Tensor, masks: &Attention, train: bool) -> Result<Tensor> {
        let residual =
            |x: &Tensor, norm: &LayerNorm, branch: &dyn Fn(&Tensor) -> Result<Tensor>| {
                let added =
                    |input: &Tensor| ops::add(x, &self.dropout.forward(&branch(input)?, train)?);
                if self.norm_first { added(&norm.forward(x)?) } else { norm.forward(&added(x)?) }
            };
        let x = residual(x, &self.norms[0], &|x| self.self_attn.forward(x, x, x, masks, train))?;
        residual(&x, &self.norms[1], &|x| self.feed_forward.forward_t(x, train))
    }
}

impl ModuleT for TransformerEncoderLayer {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(x, &Attention::new(), train)
    }
}
