//! The number formats of a run, and its loss scale.

use rand::RngCore;

use super::builder::TrainerBuilder;
use super::values::Precision;
use crate::nn::precision::{self, GradientSizes, Half, Rounding};
use crate::nn::{Accumulation, Rng};
use crate::optim::updater::Storage;
use crate::strategy::{Instances, Mean};
use crate::{Result, ensure_config};

/// Where automatic scaling starts unless told otherwise.
const FIRST_LOSS_SCALE: f64 = 1024.;
/// Gradients that are all zero would otherwise double the scale until it is infinite.
const LOSS_SCALE_RANGE: (f64, f64) = (1. / (1u64 << 24) as f64, (1u64 << 40) as f64);
/// The share of gradients' elements that may come near to overflowing.
const LARGE_SHARE: f64 = 1e-7;

const BLIND_GROWTH_STEPS: usize = 500;

/// `None` is f32 throughout.
#[derive(Clone, Debug)]
pub(super) struct Numerics {
    pub compute: Option<Half>,
    pub weights: Option<Half>,
    pub accumulators: Option<Half>,
    /// Of the optimizer state with these names.
    state: (Half, Vec<String>),
    is_stochastic: bool,
    half_partials: bool,
    is_running_mean: bool,
    first_loss_scale: f64,
    is_scale_automatic: bool,
}

pub(super) fn bytes(format: Option<Half>) -> usize {
    if format.is_some() { 2 } else { 4 }
}

impl Numerics {
    pub fn new(config: &TrainerBuilder) -> Result<Self> {
        let settings = &config.trainer;
        let (compute, weights) = match settings.precision {
            Precision::Full => (None, None),
            Precision::F16Mixed => (Some(Half::F16), None),
            Precision::F16 => (Some(Half::F16), Some(Half::F16)),
            Precision::Bf16Mixed => (Some(Half::Bf16), None),
            Precision::Bf16 => (Some(Half::Bf16), Some(Half::Bf16)),
        };
        let (half, is_f16) = (compute.unwrap_or(Half::F16), compute == Some(Half::F16));
        let is_scale_automatic =
            settings.auto_loss_scaling.unwrap_or(is_f16 && settings.loss_scale.is_none());
        let first_loss_scale =
            settings.loss_scale.unwrap_or(if is_scale_automatic { FIRST_LOSS_SCALE } else { 1. });
        ensure_config!(
            is_f16 || !is_scale_automatic,
            "trainer.auto_loss_scaling watches f16 gradients, so it needs trainer.precision 16.32 or 16.16"
        );
        ensure_config!(
            (LOSS_SCALE_RANGE.0..=LOSS_SCALE_RANGE.1).contains(&first_loss_scale),
            "trainer.loss_scale must be between 2^-24 and 2^40, got {first_loss_scale}"
        );
        ensure_config!(
            compute.is_some() || !settings.half_partials,
            "trainer.half_partials needs a trainer.precision that computes in 16 bits"
        );
        ensure_config!(
            compute.is_some()
                || settings.half_accumulators
                || !settings.half_state.is_empty()
                || !settings.stochastic_rounding,
            "trainer.stochastic_rounding has nothing to round, since everything is f32; set trainer.precision"
        );
        let is_running_mean = match config.strategy.options().mean {
            _ if settings.half_accumulators && config.strategy.batching()?.strict => true,
            Some(mean) => mean == Mean::Running,
            None => settings.half_accumulators,
        };
        Ok(Self {
            compute,
            weights,
            accumulators: settings.half_accumulators.then_some(half),
            state: (half, settings.half_state.clone()),
            is_stochastic: settings.stochastic_rounding,
            half_partials: settings.half_partials,
            is_running_mean,
            first_loss_scale,
            is_scale_automatic,
        })
    }

    /// Mixed precision trains on a half-precision copy of each weight.
    pub fn weight_bytes(&self, is_training: bool) -> usize {
        if is_training && self.compute != self.weights { 6 } else { bytes(self.compute) }
    }

    /// How the micro batch with the random stream `rng` computes.
    pub fn precision(&self, rng: impl FnOnce() -> Rng) -> Option<precision::Precision> {
        let rounding =
            Rounding { format: self.compute?, key: self.is_stochastic.then(|| rng().next_u64()) };
        Some(precision::Precision { rounding, half_partials: self.half_partials })
    }

    /// For an update of micro batches that are each expected to weigh `weight`.
    pub fn accumulation(&self, (weight, batches): (usize, usize), loss_scale: f64) -> Accumulation {
        // Dividing at once spares a pass later, but only in f32 does it make no difference.
        let unit = if self.accumulators.is_some() { weight } else { weight * batches };
        let rounding = self.accumulators.map(|format| (format, self.is_stochastic));
        Accumulation { unit: (!self.is_running_mean).then_some(unit as f64), loss_scale, rounding }
    }

    pub fn storage(
        &self,
        instances: Instances,
        shards: Option<(usize, usize)>,
        seed: u64,
    ) -> Storage {
        let key = self.is_stochastic.then(|| Rng::keyed(seed, "update", [0, 0]).next_u64());
        let rounding = |format| Rounding { format, key };
        Storage {
            instances,
            shards,
            weights: self.weights.map(rounding),
            state: rounding(self.state.0),
            half_state: self.state.1.clone(),
        }
    }

    /// `saved` is where automatic scaling has brought it.
    pub fn loss_scale(&self, saved: Option<f64>) -> f64 {
        saved.filter(|_| self.is_scale_automatic).unwrap_or(self.first_loss_scale)
    }

    /// PopTorch's rule, which moves the scale at every update. Composed layers do not report the sizes
    /// of their gradients, so there it rises only now and then.
    pub fn next_loss_scale(
        &self,
        (scale, step): (f64, usize),
        sizes: GradientSizes,
        has_overflowed: bool,
    ) -> Option<f64> {
        let next = match sizes.total {
            total if has_overflowed || sizes.large as f64 > LARGE_SHARE * total as f64 => {
                scale / 2.
            }
            0 if !(step + 1).is_multiple_of(BLIND_GROWTH_STEPS) => scale,
            _ => scale * 2.,
        };
        self.is_scale_automatic.then(|| next.clamp(LOSS_SCALE_RANGE.0, LOSS_SCALE_RANGE.1))
    }

    /// Whether a gradient that is not finite may be the loss scale's doing.
    pub fn can_overflow(&self, scale: f64) -> bool {
        [self.compute, self.accumulators].contains(&Some(Half::F16)) && scale > LOSS_SCALE_RANGE.0
    }
}
