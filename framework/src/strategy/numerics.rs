//! The number formats of a run.

use rand::RngCore;

use super::LossScaling;
use crate::nn::Rng;
use crate::nn::internal::gradients::Accumulation;
use crate::nn::internal::precision;
use crate::nn::internal::precision::Rounding;
use crate::nn::precision::Half;
use crate::optim::state::{Sharding, Storage};

/// A format of `None` is f32.
#[derive(Clone, Debug)]
pub(crate) struct Numerics {
    pub compute: Option<Half>,
    pub weights: Option<Half>,
    pub accumulators: Option<Half>,
    /// Of the optimizer state with the names in `half_state`.
    pub state: Half,
    pub half_state: Vec<String>,
    pub is_stochastic: bool,
    pub half_partials: bool,
    /// Whether every layer rounds, as on an IPU.
    pub is_emulated: bool,
    pub is_running_mean: bool,
    pub loss_scaling: LossScaling,
}

pub(crate) fn element_bytes(format: Option<Half>) -> usize {
    if format.is_some() { 2 } else { 4 }
}

impl Numerics {
    /// Mixed precision trains on a half-precision copy of each f32 weight.
    pub fn weight_bytes(&self, is_training: bool) -> usize {
        let has_copy = is_training && self.compute != self.weights;
        element_bytes(self.compute) + if has_copy { element_bytes(self.weights) } else { 0 }
    }

    /// The bytes of one element of the optimizer state called `name`.
    pub fn state_bytes(&self, name: &str) -> usize {
        let is_half = self.half_state.iter().any(|half| half == name);
        element_bytes(is_half.then_some(self.state))
    }

    /// How the micro batch with the random stream `rng` computes.
    pub fn precision(&self, rng: impl FnOnce() -> Rng) -> Option<precision::Precision> {
        let format = self.compute?;
        let key = self.is_stochastic.then(|| rng().next_u64());
        let rounding = Rounding { format, key };
        Some(precision::Precision {
            rounding,
            half_partials: self.half_partials,
            is_emulated: self.is_emulated,
        })
    }

    /// The weight that counts as 1 in a sum of this many `batches`, each expected to weigh `batch_size`.
    pub(super) fn unit_weight(&self, batch_size: usize, batches: usize) -> f64 {
        // Dividing by the batches at once spares a pass later, but only in f32 is that the same.
        match self.accumulators {
            Some(_) => batch_size as f64,
            None => (batch_size * batches) as f64,
        }
    }

    pub(super) fn accumulation(&self, unit_weight: f64, loss_scale: f64) -> Accumulation {
        Accumulation {
            unit: (!self.is_running_mean).then_some(unit_weight),
            loss_scale,
            rounding: self.accumulators.map(|format| (format, self.is_stochastic)),
        }
    }

    pub(super) fn storage(&self, sharding: Option<Sharding>, seed: u64) -> Storage {
        let key = self.is_stochastic.then(|| Rng::keyed(seed, "update", [0, 0]).next_u64());
        Storage {
            weight_rounding: self.weights.map(|format| Rounding { format, key }),
            state_rounding: Rounding { format: self.state, key },
            half_state: self.half_state.clone(),
            sharding,
        }
    }

    /// Whether a gradient that is not finite may be the doing of this loss scale.
    pub(super) fn can_overflow(&self, loss_scale: f64) -> bool {
        let uses_f16 = [self.compute, self.accumulators].contains(&Some(Half::F16));
        uses_f16 && LossScaling::can_fall(loss_scale)
    }
}
