//! A masked autoencoder: it learns to fill in hidden patches, and its encoder then learns to classify.

mod data;

use candle_lightning::candle::D;
use candle_lightning::nn::{Embedding, LayerNorm, Linear, Sequential, ops};
use candle_lightning::optim::Cosine;
use candle_lightning::prelude::*;
use candle_lightning::{check_count, ensure_config};
pub use data::MaeData;
use serde::{Deserialize, Serialize};

use crate::fashion_mnist::CLASSES;
use crate::models::transformer::{EPS, Transformer, learned};
use crate::pictures::Format;

/// Pictures of u8; a random order of each one's patches, of which the first are visible; and labels.
pub type Masked = (Tensor, Tensor, Tensor);

/// What is learned.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// The hidden patches.
    Pretrain,
    /// The labels.
    Finetune,
}

/// The `model` section of `mae`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MaeHparams {
    /// What is learned.
    pub task: Task,
    /// What the encoder takes.
    pub pictures: Format,
    /// Its blocks are `encoder.0` and on.
    pub encoder: Transformer,
    /// Its blocks are `decoder.0` and on.
    pub decoder: Transformer,
    /// The share of the patches that pre-training hides.
    pub mask_ratio: f64,
    /// Whether each target patch is standardised.
    pub norm_pix_loss: bool,
    /// In fine-tuning, each layer's rate over the next one's.
    pub layer_decay: f64,
    /// The command line takes it from the data.
    pub classes: usize,
}

impl Default for MaeHparams {
    fn default() -> Self {
        Self {
            task: Task::Pretrain,
            pictures: Format::default(),
            encoder: Transformer { width: 64, depth: 8, heads: 2 },
            decoder: Transformer { width: 32, depth: 4, heads: 1 },
            mask_ratio: 0.75,
            norm_pix_loss: false,
            layer_decay: 0.75,
            classes: CLASSES,
        }
    }
}

/// A linear layer into a transformer, with fixed positions.
struct Stack {
    input: Linear,
    positions: Embedding,
    layers: Sequential,
    norm: LayerNorm,
}

impl Stack {
    fn new(size: Transformer, inputs: usize, tokens: usize, vb: VarBuilder) -> Result<Self> {
        let layers = size.build(&format!("model.{}", vb.prefix()), false, vb.clone())?;
        // A quarter each for the sines and cosines of the row and of the column.
        let (side, quarter) = (tokens.isqrt(), size.width.div_ceil(4));
        let wave = |at: usize| {
            let (token, feature) = (at / size.width, at % size.width);
            let position = if feature / quarter < 2 { token / side } else { token % side };
            let angle = position as f32 / 100f32.powf((feature % quarter) as f32 / quarter as f32);
            if (feature / quarter).is_multiple_of(2) { angle.sin() } else { angle.cos() }
        };
        let positions = Tensor::from_iter((0..tokens * size.width).map(wave), vb.device())?
            .reshape((tokens, size.width))?;
        Ok(Self {
            input: nn::linear(inputs, size.width, vb.pp("input"))?,
            positions: Embedding::new(positions.to_dtype(vb.dtype())?, size.width),
            layers,
            norm: nn::layer_norm(size.width, EPS, vb.pp("norm"))?,
        })
    }

    /// Attention ignores order, so tokens need only know their `places`.
    fn transform(&self, tokens: &Tensor, places: &Tensor) -> Result<Tensor> {
        Ok(ops::add(tokens, &places.apply(&self.positions)?)?
            .apply(&self.layers)?
            .apply(&self.norm)?)
    }
}

enum Head {
    Decoder { stack: Box<Stack>, mask_token: Tensor, output: Linear },
    Classifier(Linear),
}

/// The model, with a decoder or with a classifier.
pub struct Mae {
    encoder: Stack,
    head: Head,
    hparams: MaeHparams,
    visible: usize,
}

impl Mae {
    /// The loss, and the scores or else the hidden patches as they are predicted.
    fn forward(&self, (images, order, labels): &Masked) -> Result<(Tensor, Tensor)> {
        let patches = ops::pick_tokens(
            &self
                .hparams
                .pictures
                .patches(images)?
                .to_dtype(self.encoder.input.weight().dtype())?,
            order,
        )?;
        let (batch, tokens, visible) = (order.dim(0)?, order.dim(1)?, self.visible);
        let encoded = self.encoder.transform(
            &patches.narrow(1, 0, visible)?.apply(&self.encoder.input)?,
            &order.narrow(1, 0, visible)?,
        )?;
        match &self.head {
            Head::Classifier(head) => {
                let scores = ops::mean(&encoded, 1)?.apply(head)?;
                Ok((nn::loss::cross_entropy(&scores, labels)?, scores))
            }
            Head::Decoder { stack, mask_token, output } => {
                let all = Tensor::cat(
                    &[
                        encoded.apply(&stack.input)?,
                        mask_token.broadcast_left((batch, tokens - visible))?,
                    ],
                    1,
                )?;
                let predicted = stack
                    .transform(&all, order)?
                    .narrow(1, visible, tokens - visible)?
                    .apply(output)?;
                let hidden = patches.narrow(1, visible, tokens - visible)?;
                let (mean, deviation) = self.statistics(&hidden)?;
                let loss = nn::loss::mse(
                    &predicted,
                    &hidden.broadcast_sub(&mean)?.broadcast_div(&deviation)?,
                )?;
                Ok((loss, predicted.detach().broadcast_mul(&deviation)?.broadcast_add(&mean)?))
            }
        }
    }

    /// What standardises each patch, if the loss does.
    fn statistics(&self, patches: &Tensor) -> Result<(Tensor, Tensor)> {
        let mean = patches.mean_keepdim(D::Minus1)?;
        Ok(if self.hparams.norm_pix_loss {
            (mean, (patches.var_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)
        } else {
            (mean.zeros_like()?, mean.ones_like()?)
        })
    }

    fn log_pictures(
        &self,
        (images, order, _): &Masked,
        predicted: &Tensor,
        step: &mut Step,
    ) -> Result<()> {
        let format = self.hparams.pictures;
        let seen = ops::pick_tokens(&format.patches(images)?, &order.narrow(1, 0, self.visible)?)?;
        step.log_image("original", images)?;
        for (name, hidden) in [("masked", &predicted.zeros_like()?), ("reconstructed", predicted)] {
            let in_place = ops::pick_tokens(
                &Tensor::cat(&[&seen, hidden], 1)?,
                &order.arg_sort_last_dim(true)?,
            )?;
            step.log_image(name, &format.pictures(&in_place)?)?;
        }
        Ok(())
    }
}

impl LightningModule for Mae {
    type Config = MaeHparams;
    type Batch = Masked;

    fn new(hparams: &MaeHparams, vb: VarBuilder) -> Result<Self> {
        let &MaeHparams { pictures, encoder, decoder, mask_ratio, .. } = hparams;
        let (tokens, patch) = (pictures.tokens()?, pictures.patch_len());
        let stack = Stack::new(encoder, patch, tokens, vb.pp("encoder"))?;
        let (head, visible) = match hparams.task {
            Task::Finetune => {
                check_count("model.classes", hparams.classes, 1 << 20)?;
                (
                    Head::Classifier(nn::linear(encoder.width, hparams.classes, vb.pp("head"))?),
                    tokens,
                )
            }
            Task::Pretrain => {
                let (visible, vb) =
                    ((tokens as f64 * (1. - mask_ratio)) as usize, vb.pp("decoder"));
                ensure_config!(
                    (1..tokens).contains(&visible),
                    "model.mask_ratio = {mask_ratio} must hide some of the {tokens} patches, and not all"
                );
                let stack = Box::new(Stack::new(decoder, encoder.width, tokens, vb.clone())?);
                let (mask_token, output) = (
                    learned(&[decoder.width], "mask_token", &vb)?,
                    nn::linear(decoder.width, patch, vb.pp("output"))?,
                );
                (Head::Decoder { stack, mask_token, output }, visible)
            }
        };
        Ok(Self { encoder: stack, head, hparams: hparams.clone(), visible })
    }

    fn training_step(&self, batch: &Masked, step: &mut Step) -> Result<Tensor> {
        let (loss, _) = self.forward(batch)?;
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    fn validation_step(&self, batch: &Masked, step: &mut Step) -> Result<()> {
        let (loss, output) = self.forward(batch)?;
        step.log("val_loss", loss)?;
        match self.head {
            Head::Classifier(_) => {
                step.log("val_acc", metrics::accuracy(&output, &batch.2)?).map(drop)
            }
            Head::Decoder { .. } if step.batch_idx() == 0 => {
                self.log_pictures(batch, &output, step)
            }
            Head::Decoder { .. } => Ok(()),
        }
    }

    fn configure_optimizers(
        &MaeHparams { task, encoder, layer_decay, .. }: &MaeHparams,
    ) -> Optimizers {
        let adamw = AdamW::new(if task == Task::Pretrain { 4e-3 } else { 1e-2 })
            .betas((0.9, 0.95))
            .weight_decay(0.05);
        let config = OptimizerConfig::new(adamw)
            .lr_batch_size(256)
            .scheduler(Cosine::new().warmup_epochs(0.2));
        let config = config.group(ParamGroup::max_rank(1).weight_decay(0.));
        let layers = (0..encoder.depth.min(128))
            .rev()
            .map(|layer| layer.to_string())
            .chain(["input".into()])
            .filter(|_| task == Task::Finetune);
        let slower = |config: OptimizerConfig, (layer, distance)| {
            config.group(
                ParamGroup::named([format!("encoder.{layer}")])
                    .lr_scale(layer_decay.powi(distance)),
            )
        };
        layers.zip(1..).fold(config, slower).into()
    }
}
