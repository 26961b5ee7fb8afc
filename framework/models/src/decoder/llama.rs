//! Llama, and the models that differ from it only in details.

use std::sync::Arc;

use candle_lightning::candle::{Device, Module, Result, Tensor};
use candle_lightning::nn::{
    self, Block, Dropout, Embedding, Linear, RmsNorm, VarBuilder, init, ops,
};

use super::attention::{Attend, Layer, Pass, run_layers};
use super::cache::{Cache, LayerCache};
use super::family::Family;
use super::feed_forward::FeedForward;
use super::llama_config::LlamaConfig;
use crate::projections::Projections;
use crate::rope::{Angles, Reach};

pub(super) struct Llama {
    pub words: Embedding,
    layers: Vec<Block<LlamaLayer>>,
    norm: Norm,
    config: Box<LlamaConfig>,
    device: Device,
}

struct LlamaLayer {
    around_attention: Branch,
    attention: Attention,
    around_feed_forward: Branch,
    feed_forward: FeedForward,
}

/// What lies between the residual stream and one of a layer's two parts.
struct Branch {
    before: Norm,
    after: Option<Norm>,
    dropout: Dropout,
    multiplier: f64,
}

/// An RMS norm. Gemma stores its scale less one.
struct Norm {
    layer: RmsNorm,
    is_less_one: bool,
}

struct Attention {
    qkv: Projections<3>,
    /// Of each head of the queries and of the keys.
    norms: Option<[Norm; 2]>,
    rotates: bool,
    depth: usize,
    output: Linear,
    how: Attend,
}

fn scaled(x: Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1. { Ok(x) } else { x * factor }
}

impl Llama {
    pub fn new(config: &LlamaConfig, vb: &VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let words =
            nn::embedding_with(config.vocab_size, width, config.init(), vb.pp("embed_tokens"))?;
        let layer = |index| {
            let name = format!("layers.{index}");
            Ok(Block::new(&name, LlamaLayer::new(config, index, &vb.pp(&name))?))
        };
        Ok(Self {
            words: words.padding_idx(config.padding_idx()),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: Norm::new(config, width, vb.pp("norm"))?,
            config: Box::new(config.clone()),
            device: vb.device().clone(),
        })
    }

    /// Those of the layers that see all tokens, and of those that have a window.
    pub fn angles(&self, positions: &Tensor, longest: usize) -> Result<[Angles; 2]> {
        let config = &self.config;
        let reach = Reach { longest, positions: config.max_position_embeddings };
        let of = |is_windowed| {
            config.rope(is_windowed).angles(positions, config.depth(), reach, &self.device)
        };
        let full = of(false)?;
        let windowed =
            if config.rope(true) == config.rope(false) { full.clone() } else { of(true)? };
        Ok([full, windowed])
    }

    pub fn forward(
        &self,
        ids: &Tensor,
        pass: &Arc<Pass>,
        cache: Option<&mut Cache>,
    ) -> Result<Tensor> {
        let multipliers = self.config.multipliers();
        let x = scaled(ids.apply(&self.words)?, multipliers.embedding_multiplier)?;
        let x = run_layers(&self.layers, x, pass, cache)?.apply(&self.norm)?;
        // The head has no bias, so this divides the logits.
        scaled(x, multipliers.logits_scaling.recip())
    }
}

impl LlamaLayer {
    fn new(config: &LlamaConfig, index: usize, vb: &VarBuilder) -> Result<Self> {
        let norm = |name| Norm::new(config, config.hidden_size, vb.pp(format!("{name}_layernorm")));
        let branch = |before, after: Option<_>| -> Result<_> {
            Ok(Branch {
                before: norm(before)?,
                after: after.map(norm).transpose()?,
                dropout: Dropout::new(config.residual_dropout()),
                multiplier: config.multipliers().residual_multiplier,
            })
        };
        let is_gemma = config.is_gemma();
        Ok(Self {
            around_attention: branch("input", is_gemma.then_some("post_attention"))?,
            attention: Attention::new(config, index, &vb.pp("self_attn"))?,
            around_feed_forward: match is_gemma {
                true => branch("pre_feedforward", Some("post_feedforward"))?,
                false => branch("post_attention", None)?,
            },
            feed_forward: FeedForward::new(config, index, vb)?,
        })
    }
}

impl Layer for LlamaLayer {
    fn forward(&self, x: &Tensor, pass: &Pass, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let x =
            self.around_attention.add(x, pass.train, |x| self.attention.forward(x, pass, cache))?;
        self.around_feed_forward.add(&x, pass.train, |x| x.apply(&self.feed_forward))
    }
}

impl Branch {
    /// `x` and what the `part` makes of it.
    fn add(
        &self,
        x: &Tensor,
        train: bool,
        part: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let y = part(&x.apply(&self.before)?)?.apply(&self.after.as_ref())?;
        ops::add(x, &scaled(self.dropout.forward(&y, train)?, self.multiplier)?)
    }
}

impl Norm {
    fn new(config: &LlamaConfig, len: usize, vb: VarBuilder) -> Result<Self> {
        let is_less_one = config.is_gemma();
        let weight =
            vb.get_with_hints(len, "weight", if is_less_one { init::ZERO } else { init::ONE })?;
        Ok(Self { layer: RmsNorm::new(weight, config.rms_norm_eps), is_less_one })
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        if !self.is_less_one {
            return x.apply(&self.layer);
        }
        x.apply(&RmsNorm::new((self.layer.weight() + 1.)?, self.layer.eps()))
    }
}

impl Attention {
    fn new(config: &LlamaConfig, layer: usize, vb: &VarBuilder) -> Result<Self> {
        let (width, depth, heads) =
            (config.hidden_size, config.depth(), config.num_attention_heads);
        let names: &[_] = match config.family {
            Family::Phi3 { .. } => &["qkv_proj"],
            _ => &["q_proj", "k_proj", "v_proj"],
        };
        let outputs = [heads, config.kv_heads(), config.kv_heads()].map(|heads| heads * depth);
        let norm = |name| Norm::new(config, depth, vb.pp(name));
        let norms = || -> Result<_> { Ok([norm("q_norm")?, norm("k_norm")?]) };
        Ok(Self {
            qkv: Projections::new(width, outputs, names, config.linear(config.has_qkv_bias()), vb)?,
            norms: config.normalises_heads().then(norms).transpose()?,
            rotates: config.rotates(layer),
            depth,
            output: nn::linear_with(
                heads * depth,
                width,
                config.linear(config.has_output_bias()),
                vb.pp("o_proj"),
            )?,
            how: Attend {
                heads,
                scale: config.multipliers().attention_multiplier,
                dropout: config.attention_dropout,
                is_windowed: config.is_windowed(layer),
            },
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let mut qkv = self.qkv.forward(x)?;
        for (index, heads) in qkv[..2].iter_mut().enumerate() {
            if let Some(norms) = &self.norms {
                let normalised = ops::reshape(heads, ((), self.depth))?.apply(&norms[index])?;
                *heads = ops::reshape(&normalised, heads.shape())?;
            }
            if self.rotates {
                *heads = pass.angles(self.how).rotate(heads)?;
            }
        }
        pass.attend(self.how, qkv, cache)?.apply(&self.output)
    }
}
