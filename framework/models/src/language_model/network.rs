//! The decoder that the `model` section describes, its first weights, and its optimizer.

use candle_lightning::ensure_config;
use candle_lightning::nn::{frozen, lora};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Pretrained, Weights};

use super::{LanguageHparams, Objective};
use crate::adapters::{train_all, train_only, warm_adamw};
use crate::decoder::{Decoder, HEAD};

impl LanguageHparams {
    /// The decoder with any adapters, for [`LightningModule::new`].
    pub fn build(&self, vb: VarBuilder) -> Result<Decoder> {
        let architecture = self.architecture()?.with_dropout(self.dropout);
        let build =
            || architecture.spelled_out(&self.lora).add_to(|| Decoder::new(&architecture, vb));
        if self.has_frozen_base() { frozen::hold(self.base_format, build) } else { build() }
    }

    /// For [`LightningModule::pretrained`].
    pub fn weights(&self) -> Result<Option<Weights>> {
        if self.from_scratch {
            return Ok(None);
        }
        let source = &self.pretrained;
        ensure_config!(
            self.has_frozen_base()
                || !source.is_dir()
                || Pretrained::open(source)?.has_weights()?,
            "{source:?} has neither safetensors nor pytorch_model.bin; to start from random weights, give \
             model.from_scratch"
        );
        Ok(Some(self.architecture()?.weights(source)))
    }

    /// For [`LightningModule::configure_optimizers`].
    pub fn optimizers(&self) -> Optimizers {
        let is_sft = self.objective == Objective::Sft;
        if self.lora.rank > 0 {
            let trained = [lora::PARAMETERS.into()].into_iter().chain(whole_layers(self));
            return train_only(warm_adamw(if is_sft { 2e-4 } else { 2e-5 }), trained);
        }
        let lr = match (self.from_scratch, is_sft) {
            (true, _) => 1e-3,
            (false, true) => 2e-5,
            (false, false) => 1e-6,
        };
        train_all(warm_adamw(lr))
    }
}

/// The patterns of the layers that are trained in full beside the adapters.
fn whole_layers(hparams: &LanguageHparams) -> Vec<String> {
    if hparams.lora.modules_to_save.is_empty() {
        return Vec::new();
    }
    // If there is no architecture, building the model says why.
    let Ok(architecture) = hparams.architecture() else { return Vec::new() };
    let body = architecture.embedding().split('.').next();
    let pattern = |layer: String| {
        let is_whole_name = layer == HEAD || layer.split('.').next() == body;
        if is_whole_name { layer } else { format!("*.{layer}") }
    };
    architecture.spelled_out(&hparams.lora).modules_to_save.into_iter().map(pattern).collect()
}
