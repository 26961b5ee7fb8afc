//! The factor that keeps small gradients within the range of f16.

use crate::nn::internal::precision::GradientSizes;
use crate::{Result, ensure_config};

/// Where automatic scaling starts unless told otherwise.
const DEFAULT_FIRST_SCALE: f64 = 1024.;
const MIN_SCALE: f64 = 1. / (1u64 << 24) as f64;
/// Gradients that are all zero would otherwise double the scale until it is infinite.
const MAX_SCALE: f64 = (1u64 << 40) as f64;
/// The share of the gradients' elements that may come near to overflowing.
const MAX_LARGE_SHARE: f64 = 1e-7;
/// Composed layers do not report the sizes of their gradients, so there the scale rises only this often.
const BLIND_GROWTH_STEPS: usize = 500;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LossScaling {
    first_scale: f64,
    is_automatic: bool,
}

impl LossScaling {
    pub fn new(given_scale: Option<f64>, is_automatic: bool) -> Result<Self> {
        let default = if is_automatic { DEFAULT_FIRST_SCALE } else { 1. };
        let first_scale = given_scale.unwrap_or(default);
        ensure_config!(
            (MIN_SCALE..=MAX_SCALE).contains(&first_scale),
            "trainer.loss_scale must be between 2^-24 and 2^40, got {first_scale}"
        );
        Ok(Self { first_scale, is_automatic })
    }

    /// The scale to use, given the one that automatic scaling has reached.
    pub(super) fn current(self, reached: Option<f64>) -> f64 {
        reached.filter(|_| self.is_automatic).unwrap_or(self.first_scale)
    }

    /// The next automatic scale by PopTorch's rule, which moves it at every update.
    pub(super) fn next(
        self,
        scale: f64,
        global_step: usize,
        sizes: GradientSizes,
        has_overflowed: bool,
    ) -> Option<f64> {
        if !self.is_automatic {
            return None;
        }
        let is_too_large = sizes.large as f64 > MAX_LARGE_SHARE * sizes.total as f64;
        let may_grow = sizes.total > 0 || (global_step + 1).is_multiple_of(BLIND_GROWTH_STEPS);
        let next = if has_overflowed || is_too_large {
            scale / 2.
        } else if may_grow {
            scale * 2.
        } else {
            scale
        };
        Some(next.clamp(MIN_SCALE, MAX_SCALE))
    }

    /// Whether there is a lower scale to try.
    pub(super) fn can_fall(scale: f64) -> bool {
        scale > MIN_SCALE
    }
}
