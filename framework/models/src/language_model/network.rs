//! The decoder that the `model` section describes, its first weights, and its optimizer.

use candle_lightning::ensure_config;
use candle_lightning::nn::{frozen, lora};
use candle_lightning::optim::Linear;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Pretrained, Weights};

use super::LanguageHparams;
use crate::adapters::train_only;
use crate::decoder::{Decoder, HEAD};

pub(super) fn build(hparams: &LanguageHparams, vb: VarBuilder) -> Result<Decoder> {
    let architecture = hparams.architecture()?.with_dropout(hparams.dropout);
    let build =
        || architecture.spelled_out(&hparams.lora).add_to(|| Decoder::new(&architecture, vb));
    if hparams.has_frozen_base() { frozen::hold(hparams.base_format, build) } else { build() }
}

pub(super) fn published_weights(hparams: &LanguageHparams) -> Result<Option<Weights>> {
    if hparams.from_scratch {
        return Ok(None);
    }
    let source = &hparams.pretrained;
    ensure_config!(
        hparams.has_frozen_base() || !source.is_dir() || Pretrained::open(source)?.has_weights()?,
        "{source:?} has neither safetensors nor pytorch_model.bin; to start from random weights, give \
         model.from_scratch"
    );
    Ok(Some(hparams.architecture()?.weights(source)))
}

pub(super) fn optimizers(hparams: &LanguageHparams) -> Optimizers {
    let adamw =
        |lr| OptimizerConfig::new(AdamW::new(lr)).scheduler(Linear::new().warmup_epochs(0.1));
    if hparams.lora.rank > 0 {
        let trained = [lora::PARAMETERS.into()].into_iter().chain(whole_layers(hparams));
        return train_only(adamw(2e-4), trained);
    }
    let lr = if hparams.from_scratch { 1e-3 } else { 2e-5 };
    adamw(lr).group(ParamGroup::max_rank(1).weight_decay(0.)).into()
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
