//! The vision transformer.

use candle_lightning::candle::{self, bail};
use candle_lightning::check_count;
use candle_lightning::nn::{
    Activation, BlockT, Conv2d, Conv2dConfig, Dropout, Init, LayerNorm, SequentialT, ops,
};
use candle_lightning::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{self, Keys};
use crate::self_attention::{AttentionConfig, SelfAttention, Sight};

/// The keys of a vision transformer, for square pictures and patches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "model_type", rename = "vit")]
pub struct VitConfig {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    pub(super) image_size: usize,
    patch_size: usize,
    num_channels: usize,
    qkv_bias: bool,
    hidden_act: Activation,
    layer_norm_eps: f64,
    hidden_dropout_prob: f32,
    attention_probs_dropout_prob: f32,
}

impl VitConfig {
    pub(super) fn from_keys(keys: Keys) -> Result<Self> {
        let defaults = json!({
            "image_size": 224,
            "patch_size": 16,
            "num_channels": 3,
            "qkv_bias": true,
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-12,
            "hidden_dropout_prob": 0.,
            "attention_probs_dropout_prob": 0.,
        });
        config::refuse_other_than(&keys, json!({ "head_dim": null }))?;
        let config: Self = config::parse(keys, defaults)?;
        let heads = config.num_attention_heads;
        config::check_sizes(config.num_hidden_layers, config.hidden_size, heads)?;
        config::check_divides(heads, config.hidden_size, "hidden_size")?;
        check_count("image_size", config.image_size, 1 << 14)?;
        check_count("patch_size", config.patch_size, config.image_size)?;
        Ok(config)
    }
}

/// From pictures to a class token and a token for each patch.
struct Patches {
    projection: Conv2d,
    class_token: Tensor,
    positions: Tensor,
    image_size: usize,
}

impl Patches {
    fn new(config: &VitConfig, vb: &VarBuilder) -> Result<Self> {
        let &VitConfig { hidden_size: width, image_size, patch_size, num_channels, .. } = config;
        let tokens = 1 + (image_size / patch_size).pow(2);
        let init = Init::Randn { mean: 0., stdev: 0.02 };
        let options = Conv2dConfig { stride: patch_size, ..Default::default() };
        let projection = vb.pp("patch_embeddings.projection");
        Ok(Self {
            projection: nn::conv2d(num_channels, width, patch_size, options, projection)?,
            class_token: vb.get_with_hints((1, 1, width), "cls_token", init)?,
            positions: vb.get_with_hints((1, tokens, width), "position_embeddings", init)?,
            image_size,
        })
    }
}

impl Module for Patches {
    fn forward(&self, pictures: &Tensor) -> candle::Result<Tensor> {
        let size = self.image_size;
        if !pictures.dims().ends_with(&[size, size]) {
            bail!("this ViT takes pictures of {size} × {size}, got {:?}", pictures.dims())
        }
        let patches = pictures.apply(&self.projection)?.flatten_from(2)?.transpose(1, 2)?;
        let (batch, _, width) = patches.dims3()?;
        let class_tokens =
            self.class_token.to_dtype(patches.dtype())?.broadcast_as((batch, 1, width))?;
        let tokens = Tensor::cat(&[class_tokens.contiguous()?, patches.contiguous()?], 1)?;
        ops::add(&tokens, &self.positions.squeeze(0)?)
    }
}

struct Layer {
    norm: LayerNorm,
    attention: SelfAttention,
    dropout: Dropout,
    mlp: SequentialT,
}

impl Layer {
    fn new(config: &VitConfig, vb: &VarBuilder) -> Result<Self> {
        let width = config.hidden_size;
        let inner = config.intermediate_size;
        let norm = |name| nn::layer_norm(width, config.layer_norm_eps, vb.pp(name));
        let attention = AttentionConfig {
            width,
            heads: config.num_attention_heads,
            dropout: config.attention_probs_dropout_prob,
            qkv_bias: config.qkv_bias,
            output_bias: true,
            names: &["attention.query", "attention.key", "attention.value", "output.dense"],
        };
        Ok(Self {
            norm: norm("layernorm_before")?,
            attention: SelfAttention::new(attention, &vb.pp("attention"))?,
            dropout: Dropout::new(config.hidden_dropout_prob),
            mlp: nn::seq_t()
                .add(norm("layernorm_after")?)
                .add(nn::linear(width, inner, vb.pp("intermediate.dense"))?)
                .add(config.hidden_act)
                .add(nn::linear(inner, width, vb.pp("output.dense"))?)
                .add(Dropout::new(config.hidden_dropout_prob)),
        })
    }
}

impl ModuleT for Layer {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle::Result<Tensor> {
        let attended = self.attention.forward(&x.apply(&self.norm)?, &Sight::default(), train)?;
        let x = ops::add(x, &self.dropout.forward(&attended, train)?)?;
        ops::add(&x, &x.apply_t(&self.mlp, train)?)
    }
}

fn class_token(x: &Tensor) -> candle::Result<Tensor> {
    ops::pick_tokens(x, &Tensor::zeros((x.dim(0)?, 1), DType::U32, &Device::Cpu)?)
}

pub(super) fn classifier(
    config: &VitConfig,
    classes: usize,
    vb: &VarBuilder,
) -> Result<SequentialT> {
    let width = config.hidden_size;
    let mut net = nn::seq_t()
        .add(Patches::new(config, &vb.pp("vit.embeddings"))?)
        .add(Dropout::new(config.hidden_dropout_prob));
    for index in 0..config.num_hidden_layers {
        let name = format!("layer.{index}");
        net = net.add(BlockT::new(&name, Layer::new(config, &vb.pp("vit.encoder").pp(&name))?));
    }
    Ok(net
        .add_fn(class_token)
        .add(nn::Flatten)
        .add(nn::layer_norm(width, config.layer_norm_eps, vb.pp("vit.layernorm"))?)
        .add(nn::linear(width, classes, vb.pp("classifier"))?))
}
