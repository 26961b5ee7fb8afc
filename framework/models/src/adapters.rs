//! What programs that train adapters have in common.

use std::path::Path;

use candle_lightning::cli::Invocation;
use candle_lightning::ensure_config;
use candle_lightning::nn::lora::Adapters;
use candle_lightning::optim::Linear;
use candle_lightning::prelude::*;
use candle_lightning::weights::Pretrained;

/// The usual optimizer for fine-tuning: AdamW, whose rate rises for a tenth of an epoch and then falls in a line.
pub fn warm_adamw(lr: f64) -> OptimizerConfig {
    OptimizerConfig::new(AdamW::new(lr)).scheduler(Linear::new().warmup_epochs(0.1))
}

/// The `optimizer` on all parameters, without weight decay for gains and biases.
pub fn train_all(optimizer: OptimizerConfig) -> Optimizers {
    optimizer.group(ParamGroup::max_rank(1).weight_decay(0.)).into()
}

/// The `optimizer` with all parameters frozen but those that the `patterns` name. Published weights are constants
/// anyway, but those that come from a checkpoint are parameters.
pub fn train_only(
    optimizer: OptimizerConfig,
    patterns: impl IntoIterator<Item = String>,
) -> Optimizers {
    let frozen = optimizer.group(ParamGroup::named(["*"]).frozen(true));
    frozen.group(ParamGroup::named(patterns).frozen(false)).into()
}

/// Gives `lora`, the hyperparameter of that name, the settings of `source` if that is a PEFT adapter. Returns whether
/// it is one.
pub fn continue_adapter(
    lora: &mut Adapters,
    source: &Path,
    invocation: Invocation,
) -> Result<bool> {
    let Some(published) = Pretrained::open(source)?.adapters()? else { return Ok(false) };
    let is_given = |key: &str| invocation.is_given(&format!("lora.{key}"));
    let Adapters { rank, alpha, .. } = published;
    ensure_config!(
        (!is_given("rank") || lora.rank == rank)
            && (!is_given("alpha") || lora.alpha as f32 == alpha as f32),
        "{source:?} is an adapter of rank {rank} and alpha {alpha}; leave out model.lora, or start from a merged export"
    );
    lora.rank = rank;
    if !is_given("alpha") {
        lora.alpha = alpha;
    }
    if !is_given("dropout") {
        lora.dropout = published.dropout;
    }
    if !is_given("targets") {
        lora.targets = published.targets;
    }
    if !is_given("modules_to_save") {
        lora.modules_to_save = published.modules_to_save;
    }
    if !is_given("ensure_weight_tying") {
        lora.ensure_weight_tying = published.ensure_weight_tying;
    }
    if lora.trainable_token_indices.is_none() {
        lora.trainable_token_indices = published.trainable_token_indices;
    }
    Ok(true)
}
