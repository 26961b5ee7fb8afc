//! From the settings of precision to number formats.

use super::builder::TrainerBuilder;
use crate::nn::precision::Half;
use crate::strategy::{Accelerator, LossScaling, Mean, Numerics};
use crate::values::Precision;
use crate::{Result, ensure_config};

pub(super) fn resolve(config: &TrainerBuilder) -> Result<Numerics> {
    let settings = &config.trainer;
    let compute = match settings.precision {
        Precision::Full => None,
        Precision::F16Mixed | Precision::F16 => Some(Half::F16),
        Precision::Bf16Mixed | Precision::Bf16 => Some(Half::Bf16),
    };
    let has_half_weights = matches!(settings.precision, Precision::F16 | Precision::Bf16);
    let half = compute.unwrap_or(Half::F16);

    let is_f16 = compute == Some(Half::F16);
    let is_scale_automatic =
        settings.auto_loss_scaling.unwrap_or(is_f16 && settings.loss_scale.is_none());
    ensure_config!(
        is_f16 || !is_scale_automatic,
        "trainer.auto_loss_scaling watches f16 gradients, so it needs trainer.precision 16.32 or 16.16"
    );
    let loss_scaling = LossScaling::new(settings.loss_scale, is_scale_automatic)?;
    ensure_config!(
        compute.is_some() || !settings.half_partials,
        "trainer.half_partials needs a trainer.precision that computes in 16 bits"
    );
    let rounds_anything =
        compute.is_some() || settings.half_accumulators || !settings.half_state.is_empty();
    ensure_config!(
        rounds_anything || !settings.stochastic_rounding,
        "trainer.stochastic_rounding has nothing to round, since everything is f32; set trainer.precision"
    );
    let is_running_mean = match config.strategy.options().mean {
        _ if settings.half_accumulators && config.strategy.batching()?.is_strict() => true,
        Some(mean) => mean == Mean::Running,
        None => settings.half_accumulators,
    };
    Ok(Numerics {
        compute,
        weights: has_half_weights.then_some(half),
        accumulators: settings.half_accumulators.then_some(half),
        state: half,
        half_state: settings.half_state.clone(),
        is_stochastic: settings.stochastic_rounding,
        half_partials: settings.half_partials,
        is_emulated: config.strategy.accelerator() == Some(Accelerator::Ipu),
        is_running_mean,
        loss_scaling,
    })
}
