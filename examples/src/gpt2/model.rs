//! GPT-2, under the tensor names of `transformers`.

use candle_lightning::nn::{
    Activation, BlockT, Dropout, Embedding, LayerNorm, Linear, Lora, LoraConfig, SequentialT, ops,
};
use candle_lightning::prelude::*;
use candle_lightning::{candle, check_count, ensure_config};
use serde::{Deserialize, Serialize};

use crate::text;

/// The keys of its `config.json` that shape the model.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Gpt2Config {
    vocab_size: usize,
    pub(super) n_positions: usize,
    pub(super) eos_token_id: u32,
    n_embd: usize,
    n_inner: Option<usize>,
    n_layer: usize,
    n_head: usize,
    activation_function: Activation,
    layer_norm_epsilon: f64,
    embd_pdrop: f32,
    attn_pdrop: f32,
    resid_pdrop: f32,
    tie_word_embeddings: Option<bool>,
    scale_attn_weights: Option<bool>,
    scale_attn_by_inverse_layer_idx: Option<bool>,
}

impl Gpt2Config {
    pub(super) fn with_dropout(self, rate: Option<f32>) -> Self {
        rate.map_or(self, |rate| Self {
            embd_pdrop: rate,
            attn_pdrop: rate,
            resid_pdrop: rate,
            ..self
        })
    }
}

struct Layer {
    config: Gpt2Config,
    norm: LayerNorm,
    qkv: Lora,
    out: SequentialT,
    mlp: SequentialT,
}

impl Layer {
    fn new(config: Gpt2Config, lora: LoraConfig, vb: &VarBuilder) -> Result<Self> {
        let Gpt2Config { n_embd: width, layer_norm_epsilon: eps, resid_pdrop, .. } = config;
        let (hidden, qkv) = (config.n_inner.unwrap_or(4 * width), vb.pp("attn.c_attn"));
        Ok(Self {
            config,
            norm: nn::layer_norm(width, eps, vb.pp("ln_1"))?,
            qkv: nn::lora(nn::linear_transposed(width, 3 * width, qkv.clone())?, lora, qkv)?,
            out: nn::seq_t()
                .add(nn::linear_transposed(width, width, vb.pp("attn.c_proj"))?)
                .add(Dropout::new(resid_pdrop)),
            mlp: nn::seq_t()
                .add(nn::layer_norm(width, eps, vb.pp("ln_2"))?)
                .add(nn::linear_transposed(width, hidden, vb.pp("mlp.c_fc"))?)
                .add(config.activation_function)
                .add(nn::linear_transposed(hidden, width, vb.pp("mlp.c_proj"))?)
                .add(Dropout::new(resid_pdrop)),
        })
    }
}

impl ModuleT for Layer {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle::Result<Tensor> {
        let [q, k, v] =
            ops::split_heads(&x.apply(&self.norm)?.apply_t(&self.qkv, train)?, self.config.n_head)?;
        let attention = ops::Attention::new().causal(true).dropout(if train {
            self.config.attn_pdrop
        } else {
            0.
        });
        let x = ops::add(
            x,
            &ops::merge_heads(&attention.forward(&q, &k, &v)?)?.apply_t(&self.out, train)?,
        )?;
        ops::add(&x, &x.apply_t(&self.mlp, train)?)
    }
}

pub(super) struct Transformer {
    words: Embedding,
    positions: Embedding,
    layers: SequentialT,
}

impl Transformer {
    pub fn new(config: Gpt2Config, lora: LoraConfig, vb: &VarBuilder) -> Result<Self> {
        check_count("n_layer", config.n_layer, 1024)?;
        ensure_config!(
            config.tie_word_embeddings != Some(false)
                && config.scale_attn_weights != Some(false)
                && config.scale_attn_by_inverse_layer_idx != Some(true),
            "this program needs tie_word_embeddings, scale_attn_weights and no scale_attn_by_inverse_layer_idx, as in the published GPT-2"
        );
        let words = nn::embedding(config.vocab_size, config.n_embd, vb.pp("wte"))?;
        let positions = nn::embedding(config.n_positions, config.n_embd, vb.pp("wpe"))?;
        let mut layers = nn::seq_t().add(Dropout::new(config.embd_pdrop));
        for name in (0..config.n_layer).map(|index| format!("h.{index}")) {
            layers = layers.add(BlockT::new(&name, Layer::new(config, lora, &vb.pp(&name))?));
        }
        Ok(Self {
            words,
            positions,
            layers: layers.add(nn::layer_norm(
                config.n_embd,
                config.layer_norm_epsilon,
                vb.pp("ln_f"),
            )?),
        })
    }

    /// For (batch, tokens) `ids`, the logits of the token after each of `places`, which count through the
    /// whole batch. Without any, it is after every token.
    pub fn logits(&self, ids: &Tensor, places: Option<&[u32]>, train: bool) -> Result<Tensor> {
        let positions = text::positions(&self.positions, ids.dim(1)?)?;
        let x = ops::add(&ids.apply(&self.words)?, &positions)?.apply_t(&self.layers, train)?;
        let width = self.words.hidden_size();
        let mut x = ops::reshape(&x, (1, (), width))?;
        if let Some(places) = places {
            x = ops::pick_tokens(&x, &Tensor::new(places, &Device::Cpu)?.unsqueeze(0)?)?;
        }
        let tied_head = Linear::new(self.words.embeddings().clone(), None);
        Ok(ops::reshape(&x, ((), width))?.apply(&tied_head)?)
    }
}
