//! CLIP: two transformers that learn to match pictures with their captions.

mod captions;
mod contrast;
mod data;
mod tokens;

use candle_lightning::candle::{D, Var};
use candle_lightning::nn::{Embedding, Init, LayerNorm, Linear, Sequential, ops};
use candle_lightning::optim::Cosine;
use candle_lightning::prelude::*;
use candle_lightning::{check_count, ensure_config};
pub use contrast::{Contrast, ContrastHparams};
pub use data::{ClipData, Generated, Pairs};
use serde::{Deserialize, Serialize};

use crate::models::transformer::{EPS, Transformer, learned};
use crate::pictures::Format;

/// The model's hyperparameters. They can be read from the [`ContrastHparams`] that the program saves.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct ClipHparams {
    /// What the image transformer takes.
    pub pictures: Format,
    /// The image transformer.
    pub image: Transformer,
    /// The text transformer.
    pub text: Transformer,
    /// The most tokens in a caption.
    pub context_length: usize,
    /// The most kinds of token, padding included.
    pub vocab_size: usize,
    /// Of the space in which pictures and captions meet.
    pub embed_dim: usize,
    /// The earlier micro batches that the loss also contrasts with.
    pub memory_size: usize,
    /// The rows of a micro batch, which the command line takes from `data.batch_size`.
    pub batch_size: usize,
}

impl Default for ClipHparams {
    fn default() -> Self {
        Self {
            pictures: Format { patch: 7, ..Format::default() },
            image: Transformer { width: 64, depth: 4, heads: 2 },
            text: Transformer { width: 32, depth: 2, heads: 2 },
            context_length: 32,
            vocab_size: 4096,
            embed_dim: 32,
            memory_size: 1,
            batch_size: ClipData::default().batch_size,
        }
    }
}

/// From tokens to one unit vector.
struct Tower {
    positions: Tensor,
    layers: Sequential,
    norm: LayerNorm,
    projection: Linear,
}

impl Tower {
    fn new(
        (size, tokens): (Transformer, usize),
        is_causal: bool,
        embed_dim: usize,
        vb: VarBuilder,
    ) -> Result<Self> {
        Ok(Self {
            layers: size.build(&format!("model.{}", vb.prefix()), is_causal, vb.clone())?,
            positions: learned(&[tokens, size.width], "positions", &vb)?,
            norm: nn::layer_norm(size.width, EPS, vb.pp("norm"))?,
            projection: nn::linear_no_bias(size.width, embed_dim, vb.pp("projection"))?,
        })
    }

    /// `summaries` says which token stands for each sample.
    fn embed(&self, tokens: &Tensor, summaries: &Tensor) -> Result<Tensor> {
        let tokens =
            ops::add(tokens, &self.positions.narrow(0, 0, tokens.dim(1)?)?)?.apply(&self.layers)?;
        let embedded = ops::pick_tokens(&tokens, &summaries.unsqueeze(1)?)?
            .squeeze(1)?
            .apply(&self.norm)?
            .apply(&self.projection)?;
        Ok(embedded.broadcast_div(&nn::precision::full(|| ops::norm(&embedded))?)?)
    }
}

/// The model. Its blocks are the transformers' layers, `image.0` and on, and `words` and `text.0` and on.
pub struct Clip {
    pictures: Format,
    patch: Linear,
    class_token: Tensor,
    image: Tower,
    words: nn::Block<Embedding>,
    text: Tower,
    /// The logarithm of what the similarities are multiplied by.
    temperature: Tensor,
    /// This replica's latest embeddings of pictures and of captions, the newest first.
    queues: Option<[Var; 2]>,
}

impl Clip {
    fn embed(&self, pairs: &Pairs) -> Result<[Tensor; 2]> {
        let (patches, count) =
            (self.pictures.patches(&pairs.images)?.apply(&self.patch)?, pairs.images.dim(0)?);
        let tokens = Tensor::cat(&[self.class_token.broadcast_left((count, 1))?, patches], 1)?;
        let images =
            self.image.embed(&tokens, &Tensor::zeros(count, DType::U32, tokens.device())?)?;
        let last_words = (pairs.texts.ne(0u32)?.to_dtype(DType::I64)?.sum(D::Minus1)? - 1.)?;
        Ok([images, self.text.embed(&pairs.texts.apply(&self.words)?, &last_words)?])
    }

    fn logits(&self, [images, texts]: &[Tensor; 2]) -> Result<Tensor> {
        Ok(nn::precision::full(|| ops::matmul(images, &texts.t()?))?
            .broadcast_mul(&self.temperature.exp()?)?)
    }

    fn loss(&self, embedded: &[Tensor; 2], step: &mut Step) -> Result<Tensor> {
        let logits = self.logits(embedded)?;
        let diagonal = Tensor::arange(0, logits.dim(0)? as u32, logits.device())?;
        let loss = ((nn::loss::cross_entropy(&logits, &diagonal)?
            + nn::loss::cross_entropy(&logits.t()?, &diagonal)?)?
            / 2.)?;
        step.log("train_loss", &loss)?;
        Ok(loss)
    }
}

impl LightningModule for Clip {
    type Config = ClipHparams;
    type Batch = Pairs;

    fn new(hparams: &ClipHparams, vb: VarBuilder) -> Result<Self> {
        let &ClipHparams { pictures, image, text, context_length, vocab_size, embed_dim, .. } =
            hparams;
        check_count("model.context_length", context_length, 1 << 14)?;
        check_count("model.vocab_size", vocab_size, 1 << 20)?;
        check_count("model.embed_dim", embed_dim, 1 << 14)?;
        let rows = hparams.memory_size.saturating_mul(hparams.batch_size);
        ensure_config!(
            rows <= 1 << 15,
            "model.memory_size × data.batch_size must be at most 32,768, got {rows}"
        );
        let queue = |name| {
            nn::replica_buffer(&vb, (rows, embed_dim), name, Init::Randn { mean: 0., stdev: 1. })
        };
        Ok(Self {
            pictures,
            image: Tower::new((image, pictures.tokens()? + 1), false, embed_dim, vb.pp("image"))?,
            patch: nn::linear_no_bias(pictures.patch_len(), image.width, vb.pp("patch"))?,
            class_token: learned(&[image.width], "class_token", &vb)?,
            text: Tower::new((text, context_length), true, embed_dim, vb.pp("text"))?,
            words: nn::Block::new(
                "words",
                Embedding::new(learned(&[vocab_size, text.width], "words", &vb)?, text.width),
            ),
            temperature: vb.get_with_hints((), "temperature", Init::Const((1. / 0.07f64).ln()))?,
            queues: if rows > 0 {
                Some([queue("image_queue")?, queue("text_queue")?])
            } else {
                None
            },
        })
    }

    fn training_step(&self, pairs: &Pairs, step: &mut Step) -> Result<Tensor> {
        let mut embedded = self.embed(pairs)?;
        for (rows, queue) in embedded.iter_mut().zip(self.queues.iter().flatten()) {
            *rows = Tensor::cat(&[&*rows, &queue.detach()], 0)?;
            queue.set(&rows.detach().narrow(0, 0, queue.dim(0)?)?)?;
        }
        self.loss(&embedded, step)
    }

    fn validation_step(&self, pairs: &Pairs, step: &mut Step) -> Result<()> {
        let logits = self.logits(&self.embed(pairs)?)?;
        let (name, right) = match &pairs.classes {
            Some(classes) => ("zero_shot_acc", classes.clone()),
            None => ("retrieval_acc", Tensor::arange(0, logits.dim(0)? as u32, logits.device())?),
        };
        step.log("val_loss", nn::loss::cross_entropy(&logits, &right)?)?;
        step.log(name, metrics::accuracy(&logits, &right)?).map(drop)
    }

    fn configure_optimizers(_: &ClipHparams) -> Optimizers {
        let adamw =
            OptimizerConfig::new(AdamW::new(3e-3).betas((0.9, 0.98)).eps(1e-6).weight_decay(0.2));
        adamw
            .scheduler(Cosine::new().warmup_epochs(0.2))
            .group(ParamGroup::max_rank(1).weight_decay(0.))
            .into()
    }
}
