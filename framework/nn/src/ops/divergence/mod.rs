//! The terms of the Kullback-Leibler divergence.

mod cpu;
#[cfg(test)]
mod tests;

use super::{exp, log, masked_fill, mul, sub};
use crate::ops::prelude::*;

/// p · (ln p − x), of log-probabilities x and a target p. Where p is 0, it is 0 and has no gradient.
pub(crate) struct Divergence {
    /// Whether the second input is ln p.
    pub has_log_target: bool,
}

impl Op for Divergence {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (x, target) = (inputs[0], inputs[1]);
        let probabilities = if self.has_log_target { exp(target)? } else { target.clone() };
        let is_zero = probabilities.eq(0.)?;
        // The logarithm sees no zero, whose gradient would be NaN although it is left out.
        let logs = if self.has_log_target {
            target.clone()
        } else {
            log(&masked_fill(target, &is_zero, 1.)?)?
        };
        mul(&probabilities, &masked_fill(&sub(&logs, x)?, &is_zero, 0.)?)
    }
}

impl ComposedOnCuda for Divergence {}
