use candle_lightning::nn::{Block, Dropout, Embedding, LayerNorm, SequentialT, device, ops};
use candle_lightning::prelude::*;
use candle_lightning::{candle, ensure_config};

use super::config::{EncoderConfig, Kind, Settings};
use crate::Tokens;
use crate::self_attention::{AttentionConfig, SelfAttention};

/// From tokens to a hidden state for each.
pub struct Encoder {
    config: EncoderConfig,
    pub(super) words: Embedding,
    positions: Embedding,
    token_types: Option<Embedding>,
    after_embedding: SequentialT,
    layers: Vec<Block<Layer>>,
    device: Device,
}

/// How the hidden states of a text become one embedding.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Pooling {
    /// That of the first token.
    First,
    /// Their mean without the padding, as in most models of `sentence-transformers`.
    Mean,
}

struct Layer {
    attention: SelfAttention,
    attention_dropout: Dropout,
    attention_norm: LayerNorm,
    mlp: SequentialT,
    output_norm: LayerNorm,
}

/// The names of a layer's parts.
struct Names {
    layers: &'static str,
    attention: [&'static str; 4],
    attention_norm: &'static str,
    up: &'static str,
    down: &'static str,
    output_norm: &'static str,
}

const BERT: Names = Names {
    layers: "encoder.layer",
    attention: ["self.query", "self.key", "self.value", "output.dense"],
    attention_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    output_norm: "output.LayerNorm",
};

const DISTILBERT: Names = Names {
    layers: "transformer.layer",
    attention: ["q_lin", "k_lin", "v_lin", "out_lin"],
    attention_norm: "sa_layer_norm",
    up: "ffn.lin1",
    down: "ffn.lin2",
    output_norm: "output_layer_norm",
};

impl Layer {
    fn new(settings: &Settings, names: &Names, vb: &VarBuilder) -> Result<Self> {
        let width = settings.hidden_size;
        let inner = settings.intermediate_size;
        let dropout = settings.hidden_dropout_prob;
        let norm = |name| nn::layer_norm(width, settings.layer_norm_eps, vb.pp(name));
        let attention = AttentionConfig {
            width,
            heads: settings.num_attention_heads,
            dropout: settings.attention_probs_dropout_prob,
            qkv_bias: true,
            names: names.attention,
        };
        let drops_attended = settings.model_type != Kind::DistilBert;
        Ok(Self {
            attention: SelfAttention::new(attention, &vb.pp("attention"))?,
            attention_dropout: Dropout::new(if drops_attended { dropout } else { 0. }),
            attention_norm: norm(names.attention_norm)?,
            mlp: nn::seq_t()
                .add(nn::linear(width, inner, vb.pp(names.up))?)
                .add(settings.hidden_act)
                .add(nn::linear(inner, width, vb.pp(names.down))?)
                .add(Dropout::new(dropout)),
            output_norm: norm(names.output_norm)?,
        })
    }

    fn forward(&self, x: &Tensor, mask: Option<&Tensor>, train: bool) -> candle::Result<Tensor> {
        let attended = self.attention.forward(x, mask, train)?;
        let x = ops::add(x, &self.attention_dropout.forward(&attended, train)?)?;
        let x = x.apply(&self.attention_norm)?;
        self.mlp.forward_residual(&x, &x, train)?.apply(&self.output_norm)
    }
}

impl Encoder {
    /// Its tensors are named as in a model with a head, such as `bert.embeddings.LayerNorm.weight`.
    pub fn new(config: &EncoderConfig, vb: VarBuilder) -> Result<Self> {
        let settings = &config.0;
        let width = settings.hidden_size;
        let vb = vb.pp(settings.prefix());
        let embeddings = vb.pp("embeddings");
        let table = |len, name| nn::embedding(len, width, embeddings.pp(name));
        let padding = settings.pad_token_id.map(|id| id as usize);
        let words = table(settings.vocab_size, "word_embeddings")?.padding_idx(padding);
        let positions = table(settings.max_position_embeddings, "position_embeddings")?
            .padding_idx(padding.filter(|_| settings.model_type == Kind::Roberta));
        let token_types = match settings.type_vocab_size {
            0 => None,
            types => Some(table(types, "token_type_embeddings")?),
        };
        let after_embedding = nn::seq_t()
            .add(nn::layer_norm(width, settings.layer_norm_eps, embeddings.pp("LayerNorm"))?)
            .add(Dropout::new(settings.hidden_dropout_prob));
        let names = if settings.model_type == Kind::DistilBert { &DISTILBERT } else { &BERT };
        let mut layers = Vec::new();
        for index in 0..settings.num_hidden_layers {
            let layer = Layer::new(settings, names, &vb.pp(names.layers).pp(index))?;
            layers.push(Block::new(format!("layer.{index}"), layer));
        }
        let device = vb.device().clone();
        Ok(Self { config: *config, words, positions, token_types, after_embedding, layers, device })
    }

    /// The last hidden states, of (rows, tokens, width).
    pub fn hidden(&self, tokens: &Tokens, train: bool) -> Result<Tensor> {
        let most = self.config.max_positions();
        ensure_config!(
            matches!(*tokens.ids.dims(), [_, len] if len <= most),
            "an encoder takes ids of (rows, tokens) with at most {most} tokens, got {:?}",
            tokens.ids.dims()
        );
        let segments = self.segments(tokens)?;
        let mut x = tokens.ids.apply(&self.words)?;
        x = ops::add(&x, &self.positions_of(&tokens.ids)?.apply(&self.positions)?)?;
        if let Some(table) = &self.token_types {
            // RoBERTa tells the texts of a pair apart only by the separators between them.
            let types = match &segments {
                Some(segments) if self.config.0.model_type == Kind::Bert => segments.gt(1u8)?,
                _ => Tensor::zeros(x.dim(1)?, DType::U8, &Device::Cpu)?,
            };
            x = ops::add(&x, &types.apply(table)?)?;
        }
        x = x.apply_t(&self.after_embedding, train)?;
        for layer in &self.layers {
            let mask = segments.clone();
            [x] = layer
                .call([&x], move |layer, [x]| Ok([layer.forward(x, mask.as_ref(), train)?]))?;
        }
        Ok(x)
    }

    /// An embedding of each text, of (rows, width).
    pub fn pooled(&self, tokens: &Tokens, pooling: Pooling, train: bool) -> Result<Tensor> {
        let hidden = self.hidden(tokens, train)?;
        let (rows, _, width) = hidden.dims3()?;
        let pooled = match (pooling, self.segments(tokens)?) {
            (Pooling::First, _) => {
                ops::pick_tokens(&hidden, &Tensor::zeros((rows, 1), DType::U32, &Device::Cpu)?)?
            }
            (Pooling::Mean, None) => ops::mean(&hidden, 1)?,
            (Pooling::Mean, Some(segments)) => {
                let is_token = segments.ne(0u8)?.to_dtype(DType::F32)?;
                let shares = is_token.broadcast_div(&is_token.sum_keepdim(1)?.maximum(1.)?)?;
                ops::matmul(&shares.unsqueeze(1)?.to_dtype(hidden.dtype())?, &hidden)?
            }
        };
        Ok(ops::reshape(&pooled, (rows, width))?)
    }

    fn segments(&self, tokens: &Tokens) -> candle::Result<Option<Tensor>> {
        tokens.segments.as_ref().map(|segments| device::moved(segments, &self.device)).transpose()
    }

    fn positions_of(&self, ids: &Tensor) -> candle::Result<Tensor> {
        if self.config.0.model_type != Kind::Roberta {
            return Tensor::arange(0, ids.dim(1)? as u32, &Device::Cpu);
        }
        // RoBERTa counts only tokens that are not padding, and starts after the padding's id.
        let padding = self.config.pad_token();
        let is_token = ids.ne(padding)?.to_dtype(DType::F32)?;
        let counts = (is_token.cumsum(1)? * is_token)?;
        (counts + f64::from(padding))?.to_dtype(DType::U32)
    }
}
