use candle_lightning::nn::{Block, Dropout, Embedding, LayerNorm, SequentialT, device, ops};
use candle_lightning::prelude::*;
use candle_lightning::{candle, ensure_config};
use serde::{Deserialize, Serialize};

use super::config::{EncoderConfig, Kind};
use super::layer::Layer;
use crate::Tokens;
use crate::rope::Reach;
use crate::self_attention::Sight;
use crate::tokens::rows_at;

/// From tokens to a hidden state for each.
pub struct Encoder {
    config: EncoderConfig,
    pub(super) words: Embedding,
    /// ModernBERT rotates instead.
    positions: Option<Embedding>,
    token_types: Option<Embedding>,
    after_embedding: SequentialT,
    layers: Vec<Block<Layer>>,
    final_norm: Option<LayerNorm>,
    device: Device,
}

/// How the hidden states of a text become one embedding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pooling {
    /// That of the first token.
    #[serde(rename = "cls")]
    First,
    /// Their mean without the padding, as in most models of `sentence-transformers`.
    Mean,
}

/// A batch as the layers take it.
struct Inputs<'a> {
    ids: &'a Tensor,
    /// Of each token, or of each column.
    positions: Tensor,
    /// Whether each token is of a pair's second text.
    are_second: Option<Tensor>,
    attention: ops::Attention,
}

impl Encoder {
    /// Its tensors are named as in a model with a head, such as `bert.embeddings.LayerNorm.weight`.
    pub fn new(config: &EncoderConfig, vb: VarBuilder) -> Result<Self> {
        Self::bare(config, vb.pp(config.0.prefix()))
    }

    /// Its tensors are named as in `AutoModel`, such as `embeddings.LayerNorm.weight`.
    pub fn bare(config: &EncoderConfig, vb: VarBuilder) -> Result<Self> {
        let settings = &config.0;
        let is_modern = settings.modern.is_some();
        let embeddings = vb.pp("embeddings");
        let table = |len, name| nn::embedding(len, settings.hidden_size, embeddings.pp(name));
        let padding = settings.pad_token_id.map(|id| id as usize);
        let [words, norm] =
            if is_modern { ["tok_embeddings", "norm"] } else { ["word_embeddings", "LayerNorm"] };
        let words = table(settings.vocab_size, words)?.padding_idx(padding);
        let positions = (!is_modern)
            .then(|| table(settings.max_position_embeddings, "position_embeddings"))
            .transpose()?;
        let types = settings.type_vocab_size;
        let layer =
            |index| Layer::new(settings, index, &vb).map(|(name, layer)| Block::new(name, layer));
        Ok(Self {
            config: *config,
            words,
            positions: positions.map(|table| {
                table.padding_idx(padding.filter(|_| settings.model_type.is_roberta()))
            }),
            token_types: (types > 0).then(|| table(types, "token_type_embeddings")).transpose()?,
            after_embedding: nn::seq_t()
                .add(settings.norm(embeddings.pp(norm))?)
                .add(Dropout::new(settings.hidden_dropout_prob)),
            layers: (0..settings.num_hidden_layers).map(layer).collect::<candle::Result<_>>()?,
            final_norm: is_modern.then(|| settings.norm(vb.pp("final_norm"))).transpose()?,
            device: vb.device().clone(),
        })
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
        // RoBERTa tells the texts of a pair apart only by the separators between them.
        let of_pairs = segments.as_ref().filter(|_| self.config.0.model_type == Kind::Bert);
        let inputs = Inputs {
            ids: &tokens.ids,
            positions: self.positions_of(&tokens.ids)?,
            are_second: of_pairs.map(|segments| segments.gt(1u8)).transpose()?,
            attention: segments.iter().fold(ops::Attention::new(), ops::Attention::key_padding),
        };
        self.run(inputs, train)
    }

    /// An embedding of each text, of (rows, width).
    pub fn pooled(&self, tokens: &Tokens, pooling: Pooling, train: bool) -> Result<Tensor> {
        // Dropout draws by place, so training keeps the rows as they are. A GPU's host would have to wait for the ids.
        if !train
            && self.device.is_cpu()
            && let Some(texts) = tokens.without_padding()?
        {
            return self.embed(&texts, pooling, train);
        }
        pool(&self.hidden(tokens, train)?, self.segments(tokens)?, pooling)
    }

    /// [`Self::pooled`] for `texts` of any lengths. They share one row, so no padding is computed.
    pub fn embed(
        &self,
        texts: &[impl AsRef<[u32]>],
        pooling: Pooling,
        train: bool,
    ) -> Result<Tensor> {
        let (host, most) = (&Device::Cpu, self.config.max_positions());
        let lengths = Vec::from_iter(texts.iter().map(|text| text.as_ref().len()));
        ensure_config!(
            !texts.is_empty() && lengths.iter().all(|len| (1..=most).contains(len)),
            "an encoder takes one or more texts of 1 to {most} tokens"
        );
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let (mut ids, mut positions, mut starts) = (Vec::new(), Vec::new(), Vec::new());
        let (mut places, mut is_token) = (Vec::new(), Vec::new());
        for (text, len) in texts.iter().zip(lengths) {
            places.extend((0..longest).map(|index| (ids.len() + index.min(len - 1)) as u32));
            is_token.extend((0..longest).map(|index| u8::from(index < len)));
            starts.resize(ids.len() + len, ids.len());
            positions.push(
                self.positions_of(&Tensor::from_slice(text.as_ref(), (1, len), host)?)?
                    .flatten_all()?,
            );
            ids.extend_from_slice(text.as_ref());
        }
        let inputs = Inputs {
            ids: &Tensor::new(vec![ids], host)?,
            positions: Tensor::cat(&positions, 0)?,
            are_second: None,
            attention: ops::Attention::new().starts(&ops::Starts::new(&[starts], &self.device)?),
        };
        let shape = (texts.len(), longest);
        let padded = rows_at(&self.run(inputs, train)?, &Tensor::from_vec(places, shape, host)?)?;
        pool(
            &padded,
            Some(device::moved(&Tensor::from_vec(is_token, shape, host)?, &self.device)?),
            pooling,
        )
    }

    fn run(
        &self,
        Inputs { ids, positions, are_second, attention }: Inputs,
        train: bool,
    ) -> Result<Tensor> {
        let mut x = ids.apply(&self.words)?;
        if let Some(table) = &self.positions {
            x = ops::add(&x, &positions.apply(table)?)?;
        }
        if let Some(table) = &self.token_types {
            let types =
                are_second.map_or_else(|| Tensor::zeros(x.dim(1)?, DType::U8, &Device::Cpu), Ok)?;
            x = ops::add(&x, &types.apply(table)?)?;
        }
        x = x.apply_t(&self.after_embedding, train)?;
        let sights =
            [self.sight(&attention, &positions, false)?, self.sight(&attention, &positions, true)?];
        for layer in &self.layers {
            let sights = sights.clone();
            [x] = layer.call([&x], move |layer, [x]| {
                Ok([layer.forward(x, &sights[usize::from(layer.is_windowed)], train)?])
            })?;
        }
        Ok(x.apply(&self.final_norm.as_ref())?)
    }

    /// That of the layers that have a window, or of the others.
    fn sight(
        &self,
        attention: &ops::Attention,
        positions: &Tensor,
        is_windowed: bool,
    ) -> Result<Sight> {
        let (settings, attention) = (&self.config.0, attention.clone());
        let Some(modern) = settings.modern else { return Ok(Sight { attention, angles: None }) };
        let depth = settings.hidden_size / settings.num_attention_heads;
        Ok(Sight {
            attention: if is_windowed {
                attention.window(modern.local_attention / 2 + 1)
            } else {
                attention
            },
            angles: Some(modern.rope(is_windowed).angles(
                positions,
                depth,
                Reach::default(),
                &self.device,
            )?),
        })
    }

    fn segments(&self, tokens: &Tokens) -> candle::Result<Option<Tensor>> {
        tokens.segments.as_ref().map(|segments| device::moved(segments, &self.device)).transpose()
    }

    fn positions_of(&self, ids: &Tensor) -> candle::Result<Tensor> {
        if !self.config.0.model_type.is_roberta() {
            return Tensor::arange(0, ids.dim(1)? as u32, &Device::Cpu);
        }
        // RoBERTa counts only tokens that are not padding, and starts after the padding's id.
        let padding = self.config.pad_token();
        let is_token = ids.ne(padding)?.to_dtype(DType::F32)?;
        let counts = (is_token.cumsum(1)? * is_token)?;
        (counts + f64::from(padding))?.to_dtype(DType::U32)
    }
}

/// From (rows, tokens, width) to (rows, width). The `segments` are 0 at padding.
fn pool(hidden: &Tensor, segments: Option<Tensor>, pooling: Pooling) -> Result<Tensor> {
    let (rows, _, width) = hidden.dims3()?;
    let pooled = match (pooling, segments) {
        (Pooling::First, _) => {
            ops::pick_tokens(hidden, &Tensor::zeros((rows, 1), DType::U32, &Device::Cpu)?)?
        }
        (Pooling::Mean, None) => ops::mean(hidden, 1)?,
        (Pooling::Mean, Some(segments)) => {
            let is_token = segments.ne(0u8)?.to_dtype(DType::F32)?;
            let shares = is_token.broadcast_div(&is_token.sum_keepdim(1)?.maximum(1.)?)?;
            ops::matmul(&shares.unsqueeze(1)?.to_dtype(hidden.dtype())?, hidden)?
        }
    };
    Ok(ops::reshape(&pooled, (rows, width))?)
}
