//! GPT-2.

use std::sync::Arc;

use candle_lightning::candle::{Result, Tensor, bail};
use candle_lightning::nn::{
    self, Activation, Block, Dropout, Embedding, Init, LayerNorm, Linear, LinearConfig,
    SequentialT, VarBuilder, ops,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::attention::{Attend, Layer, Pass, run_layers};
use super::cache::{Cache, LayerCache};
use crate::config::{self, Keys};

/// The keys of GPT-2.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "model_type", rename = "gpt2")]
pub struct Gpt2Config {
    pub(super) vocab_size: usize,
    /// The `vocab_size` of the published weights, if it is another. This key is our own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) resized_from: Option<usize>,
    pub(super) n_positions: usize,
    pub(super) eos_token_id: Value,
    n_embd: usize,
    n_inner: Option<usize>,
    n_layer: usize,
    n_head: usize,
    activation_function: Activation,
    layer_norm_epsilon: f64,
    embd_pdrop: f32,
    attn_pdrop: f32,
    resid_pdrop: f32,
    pub(super) tie_word_embeddings: Option<bool>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
    /// Only a new model needs it. Checkpoints of format 1 lack it, and would not match if it were saved.
    #[serde(skip_serializing)]
    pub(super) initializer_range: f64,
}

impl Gpt2Config {
    pub(super) fn from_keys(keys: Keys) -> candle_lightning::Result<Self> {
        let defaults = json!({
            "n_positions": 1024,
            "eos_token_id": 50_256,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "embd_pdrop": 0.1,
            "attn_pdrop": 0.1,
            "resid_pdrop": 0.1,
            "initializer_range": 0.02,
        });
        let config: Self = config::parse(keys, defaults)?;
        config::check_sizes(config.n_layer, config.n_embd, config.n_head)?;
        config::check_divides(config.n_head, config.n_embd, "n_embd")?;
        Ok(config)
    }

    pub(super) fn set_dropout(&mut self, rate: f32) {
        self.embd_pdrop = rate;
        self.attn_pdrop = rate;
        self.resid_pdrop = rate;
    }

    fn attention_scale(&self, layer: usize) -> f64 {
        let mut scale = 1.;
        if self.scale_attn_weights != Some(false) {
            scale /= ((self.n_embd / self.n_head) as f64).sqrt();
        }
        if self.scale_attn_by_inverse_layer_idx == Some(true) {
            scale /= (layer + 1) as f64;
        }
        scale
    }
}

pub(super) struct Gpt2 {
    pub words: Embedding,
    positions: Embedding,
    max_positions: usize,
    dropout: Dropout,
    layers: Vec<Block<Gpt2Layer>>,
    norm: LayerNorm,
}

struct Gpt2Layer {
    norm: LayerNorm,
    qkv: Linear,
    how: Attend,
    output: SequentialT,
    mlp: SequentialT,
}

impl Gpt2 {
    pub fn new(config: &Gpt2Config, vb: &VarBuilder) -> Result<Self> {
        let width = config.n_embd;
        let init = Init::Randn { mean: 0., stdev: config.initializer_range };
        let layer = |index| {
            let name = format!("h.{index}");
            Ok(Block::new(&name, Gpt2Layer::new(config, index, &vb.pp(&name))?))
        };
        Ok(Self {
            words: nn::embedding_with(config.vocab_size, width, init, vb.pp("wte"))?,
            positions: nn::embedding_with(config.n_positions, width, init, vb.pp("wpe"))?,
            max_positions: config.n_positions,
            dropout: Dropout::new(config.embd_pdrop),
            layers: (0..config.n_layer).map(layer).collect::<Result<_>>()?,
            norm: nn::layer_norm(width, config.layer_norm_epsilon, vb.pp("ln_f"))?,
        })
    }

    pub fn forward(
        &self,
        ids: &Tensor,
        positions: &Tensor,
        pass: &Arc<Pass>,
        cache: Option<&mut Cache>,
    ) -> Result<Tensor> {
        let longest = 1 + positions.max_all()?.to_scalar::<u32>()? as usize;
        if longest > self.max_positions {
            bail!("a text has {longest} tokens, but the model has {} positions", self.max_positions)
        }
        let x = ops::add(&ids.apply(&self.words)?, &positions.apply(&self.positions)?)?;
        let x = self.dropout.forward(&x, pass.train)?;
        run_layers(&self.layers, x, pass, cache)?.apply(&self.norm)
    }
}

impl Gpt2Layer {
    fn new(config: &Gpt2Config, index: usize, vb: &VarBuilder) -> Result<Self> {
        let width = config.n_embd;
        let inner = config.n_inner.unwrap_or(4 * width);
        let norm = |name| nn::layer_norm(width, config.layer_norm_epsilon, vb.pp(name));
        let linear = |inputs, outputs, stdev, name| {
            let init = Some(Init::Randn { mean: 0., stdev });
            let options = LinearConfig { is_transposed: true, init, ..Default::default() };
            nn::linear_with(inputs, outputs, options, vb.pp(name))
        };
        let stdev = config.initializer_range;
        // The residual stream is a sum of two such layers from each block.
        let residual_stdev = stdev / (2. * config.n_layer as f64).sqrt();
        Ok(Self {
            norm: norm("ln_1")?,
            qkv: linear(width, 3 * width, stdev, "attn.c_attn")?,
            how: Attend {
                heads: config.n_head,
                scale: config.attention_scale(index),
                dropout: config.attn_pdrop,
                is_windowed: false,
            },
            output: nn::seq_t()
                .add(linear(width, width, residual_stdev, "attn.c_proj")?)
                .add(Dropout::new(config.resid_pdrop)),
            mlp: nn::seq_t()
                .add(norm("ln_2")?)
                .add(linear(width, inner, stdev, "mlp.c_fc")?)
                .add(config.activation_function)
                .add(linear(inner, width, residual_stdev, "mlp.c_proj")?)
                .add(Dropout::new(config.resid_pdrop)),
        })
    }
}

impl Layer for Gpt2Layer {
    fn forward(&self, x: &Tensor, pass: &Pass, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let qkv = x.apply(&self.norm)?.apply(&self.qkv)?;
        let attended = pass.attend_joined(self.how, &qkv, cache)?;
        let x = self.output.forward_residual(&attended, x, pass.train)?;
        self.mlp.forward_residual(&x, &x, pass.train)
    }
}
