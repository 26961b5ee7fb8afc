//! Binary cross-entropy, element by element.

mod cpu;
#[cfg(test)]
mod tests;

use super::softplus;
use crate::ops::prelude::*;

/// Of logits against probabilities. Neither of its two terms is negative, so nothing cancels.
pub(crate) struct BinaryCrossEntropy;

impl Op for BinaryCrossEntropy {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (logit, target) = (inputs[0], inputs[1]);
        (softplus(logit)? * target.affine(-1., 1.)?)? + (softplus(&logit.neg()?)? * target)?
    }
}

impl ComposedOnCuda for BinaryCrossEntropy {}
