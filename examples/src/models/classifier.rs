use std::sync::Once;

use candle_lightning::nn::Activation::Relu;
use candle_lightning::prelude::*;
use candle_lightning::{check_count, console, ensure_config};
use serde::{Deserialize, Serialize};

use super::cnn;
use super::vit::Vit;
use crate::classes;
use crate::fashion_mnist::{CLASSES, SIDE};

/// The network before the last linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arch {
    /// Two convolutions with batch norm and pooling, then a linear layer.
    Cnn,
    /// Two linear layers.
    Mlp,
    /// A vision transformer on patches of 4 × 4 pixels.
    Vit,
}

/// The `model` section of `fashion-mnist`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hparams {
    /// Which network.
    pub arch: Arch,
    /// Of the cnn's convolutions.
    pub channels: usize,
    /// Whether the cnn is a sequence, which fuses layers, or calls them one by one.
    pub fused: bool,
    /// Of the mlp's hidden layers.
    pub hidden: usize,
    /// Of the vit's tokens.
    pub width: usize,
    /// The vit's blocks.
    pub depth: usize,
    /// Of the vit's attention.
    pub heads: usize,
    /// The probability of dropping an input of the last layer.
    pub dropout: f32,
}

impl Default for Hparams {
    fn default() -> Self {
        Self {
            arch: Arch::Cnn,
            channels: 32,
            fused: true,
            hidden: 512,
            width: 128,
            depth: 4,
            heads: 4,
            dropout: 0.,
        }
    }
}

impl Hparams {
    fn validate(&self) -> Result<()> {
        let default = Self::default();
        let sizes = [
            (Arch::Cnn, "model.channels", self.channels, default.channels, 2048),
            (Arch::Mlp, "model.hidden", self.hidden, default.hidden, 16_384),
            (Arch::Vit, "model.width", self.width, default.width, 2048),
            (Arch::Vit, "model.depth", self.depth, default.depth, 64),
            (Arch::Vit, "model.heads", self.heads, default.heads, 2048),
        ];
        sizes.iter().try_for_each(|&(_, key, size, _, max)| check_count(key, size, max))?;
        let changed = sizes.iter().filter(|size| size.2 != size.3).map(|size| (size.0, size.1));
        let changed = changed.chain((!self.fused).then_some((Arch::Cnn, "model.fused")));
        let idle: Vec<_> =
            changed.filter(|(arch, _)| *arch != self.arch).map(|(_, key)| key).collect();
        if !idle.is_empty() {
            static FOR_ALL_REPLICAS: Once = Once::new();
            FOR_ALL_REPLICAS.call_once(|| {
                console::warn(format_args!("this model.arch does not use {}", idle.join(", ")))
            });
        }
        let dropout = self.dropout;
        ensure_config!(
            (0.0..1.0).contains(&dropout),
            "model.dropout must be at least 0 and below 1, got {dropout}"
        );
        Ok(())
    }
}

/// Tells the ten kinds of clothing apart.
pub struct Classifier {
    net: nn::SequentialT,
}

impl Classifier {
    /// The scores of (batch, 1, 28, 28) images, whose pixels are from 0 to 1.
    pub fn logits(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        Ok(self.net.forward_t(images, train)?)
    }
}

impl LightningModule for Classifier {
    type Config = Hparams;
    type Batch = (Tensor, Tensor);

    fn new(hparams: &Hparams, vb: VarBuilder) -> Result<Self> {
        hparams.validate()?;
        let (body, features, head) = match hparams.arch {
            Arch::Cnn => (cnn::body(hparams.channels, hparams.fused, &vb)?, cnn::FEATURES, "fc2"),
            Arch::Mlp => {
                let hidden = |name, inputs| {
                    nn::linear(inputs, hparams.hidden, vb.pp(name))
                        .map(|fc| nn::Block::new(name, nn::seq().add(fc).add(Relu)))
                };
                (
                    nn::seq_t()
                        .add(nn::Flatten)
                        .add(hidden("fc1", SIDE * SIDE)?)
                        .add(hidden("fc2", hparams.hidden)?),
                    hparams.hidden,
                    "fc3",
                )
            }
            Arch::Vit => (nn::seq_t().add(Vit::new(hparams, &vb)?), hparams.width, "head"),
        };
        let last = nn::seq_t().add(nn::Dropout::new(hparams.dropout)).add(nn::linear(
            features,
            CLASSES,
            vb.pp(head),
        )?);
        // The vit's head is too small to be worth a block.
        Ok(Self {
            net: if hparams.arch == Arch::Vit {
                body.add(last)
            } else {
                body.add(nn::BlockT::new(head, last))
            },
        })
    }

    fn training_step(&self, (images, labels): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        classes::train_loss(&self.logits(images, true)?, labels, step)
    }

    fn validation_step(&self, (images, labels): &Self::Batch, step: &mut Step) -> Result<()> {
        classes::log_scores("val", &self.logits(images, false)?, labels, step)
    }

    fn test_step(&self, (images, labels): &Self::Batch, step: &mut Step) -> Result<()> {
        classes::log_scores("test", &self.logits(images, false)?, labels, step)
    }

    fn predict_step(&self, (images, _): &Self::Batch, _: &mut Step) -> Result<Tensor> {
        Ok(self.logits(images, false)?.argmax(1)?)
    }

    fn configure_optimizers(hparams: &Hparams) -> Optimizers {
        Adam::new(if hparams.arch == Arch::Cnn { 1e-2 } else { 1e-3 }).into()
    }
}
