//! DistilBERT with a classifier's head, under the tensor names of `transformers`.

use candle_lightning::data::Padded;
use candle_lightning::nn::{Activation, Block, Dropout, Embedding, LayerNorm, Linear, ops};
use candle_lightning::prelude::*;
use candle_lightning::{candle, check_count};
use serde::{Deserialize, Serialize};

use crate::text;

const EPS: f64 = 1e-12;

/// The keys of its `config.json` that shape the model.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DistilBertConfig {
    vocab_size: usize,
    pub(super) max_position_embeddings: usize,
    pub(super) pad_token_id: u32,
    dim: usize,
    hidden_dim: usize,
    n_layers: usize,
    n_heads: usize,
    activation: Activation,
    dropout: f32,
    attention_dropout: f32,
    seq_classif_dropout: f32,
}

impl DistilBertConfig {
    pub(super) fn with_dropout(self, rate: Option<f32>) -> Self {
        rate.map_or(self, |rate| Self {
            dropout: rate,
            attention_dropout: rate,
            seq_classif_dropout: rate,
            ..self
        })
    }
}

struct Layer {
    config: DistilBertConfig,
    qkv: [Linear; 3],
    out: Linear,
    attention_norm: LayerNorm,
    ffn: nn::SequentialT,
    output_norm: LayerNorm,
}

impl Layer {
    fn new(config: DistilBertConfig, vb: &VarBuilder) -> Result<Self> {
        let DistilBertConfig { dim, hidden_dim, activation, dropout, .. } = config;
        let square = |name| nn::linear(dim, dim, vb.pp("attention").pp(name));
        Ok(Self {
            config,
            qkv: [square("q_lin")?, square("k_lin")?, square("v_lin")?],
            out: square("out_lin")?,
            attention_norm: nn::layer_norm(dim, EPS, vb.pp("sa_layer_norm"))?,
            ffn: nn::seq_t()
                .add(nn::linear(dim, hidden_dim, vb.pp("ffn.lin1"))?)
                .add(activation)
                .add(nn::linear(hidden_dim, dim, vb.pp("ffn.lin2"))?)
                .add(Dropout::new(dropout)),
            output_norm: nn::layer_norm(dim, EPS, vb.pp("output_layer_norm"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor, train: bool) -> candle::Result<Tensor> {
        let [q, k, v] = self.qkv.each_ref().map(|linear| {
            ops::split_heads(&x.apply(linear)?, self.config.n_heads).map(|[heads]| heads)
        });
        let attention = ops::Attention::new().key_padding(mask).dropout(if train {
            self.config.attention_dropout
        } else {
            0.
        });
        let attended = ops::merge_heads(&attention.forward(&q?, &k?, &v?)?)?.apply(&self.out)?;
        let x = ops::add(x, &attended)?.apply(&self.attention_norm)?;
        ops::add(&x, &x.apply_t(&self.ffn, train)?)?.apply(&self.output_norm)
    }
}

pub(super) struct DistilBert {
    words: Embedding,
    positions: Embedding,
    after_embedding: nn::SequentialT,
    layers: Vec<Block<Layer>>,
    head: nn::SequentialT,
}

impl DistilBert {
    pub fn new(config: DistilBertConfig, classes: usize, vb: &VarBuilder) -> Result<Self> {
        check_count("n_layers", config.n_layers, 1024)?;
        let (dim, embeddings) = (config.dim, vb.pp("distilbert.embeddings"));
        let layer = |index| {
            Ok(Block::new(
                format!("layer.{index}"),
                Layer::new(config, &vb.pp("distilbert.transformer.layer").pp(index))?,
            ))
        };
        Ok(Self {
            words: nn::embedding(config.vocab_size, dim, embeddings.pp("word_embeddings"))?,
            positions: nn::embedding(
                config.max_position_embeddings,
                dim,
                embeddings.pp("position_embeddings"),
            )?,
            after_embedding: nn::seq_t()
                .add(nn::layer_norm(dim, EPS, embeddings.pp("LayerNorm"))?)
                .add(Dropout::new(config.dropout)),
            layers: (0..config.n_layers).map(layer).collect::<Result<_>>()?,
            head: nn::seq_t()
                .add(nn::Flatten)
                .add(nn::linear(dim, dim, vb.pp("pre_classifier"))?)
                .add(Activation::Relu)
                .add(Dropout::new(config.seq_classif_dropout))
                .add(nn::linear(dim, classes, vb.pp("classifier"))?),
        })
    }

    pub fn logits(&self, Padded { ids, mask, .. }: &Padded, train: bool) -> Result<Tensor> {
        let (batch, tokens) = ids.dims2()?;
        let mut x = ops::add(&ids.apply(&self.words)?, &text::positions(&self.positions, tokens)?)?
            .apply_t(&self.after_embedding, train)?;
        for layer in &self.layers {
            let mask = mask.clone();
            [x] = layer.call([&x], move |layer, [x]| Ok([layer.forward(x, &mask, train)?]))?;
        }
        let first = Tensor::zeros((batch, 1), DType::U32, &Device::Cpu)?;
        Ok(ops::pick_tokens(&x, &first)?.apply_t(&self.head, train)?)
    }
}
