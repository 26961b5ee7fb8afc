//! The choice of which pairs the loss contrasts.

use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Clip, ClipHparams, Pairs};

/// The `model` section of `clip`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ContrastHparams {
    /// Those of the model.
    #[serde(flatten)]
    pub clip: ClipHparams,
    /// Whether the loss contrasts all pairs of an update, on every replica. It needs a `memory_size` of 0.
    pub global_loss: bool,
}

/// A [`Clip`] that contrasts the pairs of a micro batch or those of a whole update. The two share their
/// checkpoints and exports.
pub struct Contrast {
    clip: Clip,
    has_global_loss: bool,
}

impl LightningModule for Contrast {
    type Config = ContrastHparams;
    type Batch = Pairs;

    fn name() -> &'static str {
        Clip::name()
    }

    fn new(hparams: &ContrastHparams, vb: VarBuilder) -> Result<Self> {
        ensure_config!(
            !hparams.global_loss || hparams.clip.memory_size == 0,
            "model.global_loss takes the place of the memory; set model.memory_size=0"
        );
        Ok(Self { clip: Clip::new(&hparams.clip, vb)?, has_global_loss: hparams.global_loss })
    }

    fn has_global_loss(&self) -> bool {
        self.has_global_loss
    }

    fn training_step(&self, pairs: &Pairs, step: &mut Step) -> Result<Tensor> {
        if self.has_global_loss {
            step.features(&self.clip.embed(pairs)?)
        } else {
            self.clip.training_step(pairs, step)
        }
    }

    fn global_loss(&self, embedded: &[Tensor], step: &mut Step) -> Result<Tensor> {
        self.clip.loss(&[embedded[0].clone(), embedded[1].clone()], step)
    }

    fn validation_step(&self, pairs: &Pairs, step: &mut Step) -> Result<()> {
        self.clip.validation_step(pairs, step)
    }

    fn configure_optimizers(hparams: &ContrastHparams) -> Optimizers {
        Clip::configure_optimizers(&hparams.clip)
    }
}
