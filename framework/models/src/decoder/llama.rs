//! Llama, and the models that differ from it only in details.

use std::sync::Arc;

use candle_lightning::candle::{Device, Result, Tensor};
use candle_lightning::nn::{
    self, Activation, Block, Embedding, Init, Linear, LinearConfig, RmsNorm, VarBuilder, ops,
};

use super::attention::{Attend, Cache, Layer, LayerCache, Layout, Pass, run_layers};
use super::llama_config::{Family, LlamaConfig};
use super::rope::Angles;

pub(super) struct Llama {
    pub words: Embedding,
    layers: Vec<Block<LlamaLayer>>,
    norm: RmsNorm,
    config: Box<LlamaConfig>,
    device: Device,
}

struct LlamaLayer {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    mlp: Mlp,
}

struct Attention {
    query: Projection,
    key: Projection,
    value: Projection,
    output: Linear,
    how: Attend,
}

/// A linear layer whose result is cut into heads, which Qwen3 also normalises.
struct Projection {
    linear: Linear,
    heads: usize,
    norm: Option<RmsNorm>,
}

struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

fn init(config: &LlamaConfig) -> Init {
    Init::Randn { mean: 0., stdev: config.initializer_range }
}

fn linear_config(config: &LlamaConfig, bias: bool) -> LinearConfig {
    LinearConfig { bias, init: Some(init(config)), ..Default::default() }
}

impl Llama {
    pub fn new(config: &LlamaConfig, vb: &VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let norm = |vb: VarBuilder| nn::rms_norm(width, config.rms_norm_eps, vb);
        let words =
            nn::embedding_with(config.vocab_size, width, init(config), vb.pp("embed_tokens"))?;
        let mut layers = Vec::new();
        for index in 0..config.num_hidden_layers {
            let name = format!("layers.{index}");
            let vb = vb.pp(&name);
            let layer = LlamaLayer {
                attention_norm: norm(vb.pp("input_layernorm"))?,
                attention: Attention::new(config, index, &vb.pp("self_attn"))?,
                mlp_norm: norm(vb.pp("post_attention_layernorm"))?,
                mlp: Mlp::new(config, &vb.pp("mlp"))?,
            };
            layers.push(Block::new(name, layer));
        }
        Ok(Self {
            words: words.padding_idx(config.padding_idx()),
            layers,
            norm: norm(vb.pp("norm"))?,
            config: Box::new(config.clone()),
            device: vb.device().clone(),
        })
    }

    pub fn angles(&self, layout: &Layout) -> Result<Angles> {
        let rope = self.config.rope_parameters;
        let positions = layout.positions()?;
        let longest = 1 + positions.max_all()?.to_scalar::<u32>()?;
        let overlength = f64::from(longest) / self.config.max_position_embeddings as f64;
        rope.angles(&positions, &rope.frequencies(self.config.depth(), overlength), &self.device)
    }

    pub fn forward(
        &self,
        ids: &Tensor,
        pass: &Arc<Pass>,
        cache: Option<&mut Cache>,
    ) -> Result<Tensor> {
        run_layers(&self.layers, ids.apply(&self.words)?, pass, cache)?.apply(&self.norm)
    }
}

impl Layer for LlamaLayer {
    fn forward(&self, x: &Tensor, pass: &Pass, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let attended = self.attention.forward(&x.apply(&self.attention_norm)?, pass, cache)?;
        let x = ops::add(x, &attended)?;
        ops::add(&x, &self.mlp.forward(&x.apply(&self.mlp_norm)?)?)
    }
}

impl Attention {
    fn new(config: &LlamaConfig, layer: usize, vb: &VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let depth = config.depth();
        let heads = config.num_attention_heads;
        let projection = |name: &str, heads: usize| -> Result<Projection> {
            let options = linear_config(config, config.has_qkv_bias());
            let linear =
                nn::linear_with(width, heads * depth, options, vb.pp(format!("{name}_proj")))?;
            let norm = || nn::rms_norm(depth, config.rms_norm_eps, vb.pp(format!("{name}_norm")));
            let has_norm = config.model_type == Family::Qwen3 && name != "v";
            Ok(Projection { linear, heads, norm: has_norm.then(norm).transpose()? })
        };
        let output_options = linear_config(config, config.has_output_bias());
        Ok(Self {
            query: projection("q", heads)?,
            key: projection("k", config.kv_heads())?,
            value: projection("v", config.kv_heads())?,
            output: nn::linear_with(heads * depth, width, output_options, vb.pp("o_proj"))?,
            how: Attend {
                heads,
                scale: (depth as f64).powf(-0.5),
                dropout: config.attention_dropout,
                is_windowed: config.is_windowed(layer),
            },
        })
    }

    fn forward(&self, x: &Tensor, pass: &Pass, cache: Option<&mut LayerCache>) -> Result<Tensor> {
        let angles = pass.angles.as_ref().expect("a pass through Llama has angles");
        let queries = angles.rotate(&self.query.forward(x)?)?;
        let keys = angles.rotate(&self.key.forward(x)?)?;
        let values = self.value.forward(x)?;
        let attended = match cache {
            None => {
                pass.attention(self.how).forward_merged(&queries, &keys, &values, self.how.heads)?
            }
            Some(cache) => {
                let heads = [
                    self.query.split(&queries)?,
                    self.key.split(&keys)?,
                    self.value.split(&values)?,
                ];
                pass.attend_after(self.how, heads, cache)?
            }
        };
        attended.apply(&self.output)
    }
}

impl Projection {
    /// The heads of each token are side by side, with an axis of their own if they are normalised.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = x.apply(&self.linear)?;
        let Some(norm) = &self.norm else { return Ok(y) };
        ops::reshape(&y, (x.dim(0)?, x.dim(1)?, self.heads, ()))?.apply(norm)
    }

    /// From there to (rows, heads, tokens, depth).
    fn split(&self, y: &Tensor) -> Result<Tensor> {
        let [heads] = ops::split_heads(&ops::flatten_from(y, 2)?, self.heads)?;
        Ok(heads)
    }
}

impl Mlp {
    fn new(config: &LlamaConfig, vb: &VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let inner = config.intermediate_size;
        let options = linear_config(config, config.has_mlp_bias());
        Ok(Self {
            gate: nn::linear_with(width, inner, options, vb.pp("gate_proj"))?,
            up: nn::linear_with(width, inner, options, vb.pp("up_proj"))?,
            down: nn::linear_with(inner, width, options, vb.pp("down_proj"))?,
            activation: config.hidden_act,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.activation.gated(&x.apply(&self.gate)?, &x.apply(&self.up)?)?.apply(&self.down)
    }
}
