//! Binary cross-entropy, element by element.

use candle_core::{Result, Tensor};

use crate::data::Data;
use crate::graph::{Operands, Recording};
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::simd::{Real, simd, spans};
use crate::kernels::unfilled;
use crate::op::Op;
use crate::ops;

/// Of logits against probabilities. Neither of its two terms is negative, so nothing cancels.
pub(super) struct CrossEntropy;

impl Op for CrossEntropy {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let logits = Data::<T>::of(inputs[0])?;
        let targets = Data::<T>::of(inputs[1])?;
        let mut losses = unfilled(inputs[0].elem_count());
        forward(&logits.read(), &targets.read(), &mut losses);

        let kept = vec![logits.tensor().clone(), targets.tensor().clone()];
        let recording = Recording::of(inputs).second_order_through(kept, |x| Self.composed(x));
        recording.finish(losses, inputs[0].shape(), move |mut dy, back| {
            let logits = &*logits.read();
            back.give(1, || dy.iter().zip(logits).map(|(&dy, &logit)| -dy * logit).collect());
            back.give(0, || {
                backward(logits, &targets.read(), &mut dy);
                dy
            });
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let logit = inputs[0];
        let target = inputs[1];
        (ops::softplus(logit)? * target.affine(-1., 1.)?)?
            + (ops::softplus(&logit.neg()?)? * target)?
    }
}

fn forward<T: Real>(logits: &[T], targets: &[T], losses: &mut [T]) {
    for_row_runs(losses, (1, 4), |first, losses| {
        simd!(T, |s| spans!(s, T, losses.len(), |at| {
            let logit = at.shift(first).load(logits);
            let target = at.shift(first).load(targets);
            let wrong_share = logit.le(logit.of(0.)).select(target, logit.of(1.) - target);
            let tail = (-logit.abs()).exp_of_negative().ln_1p_of_fraction();
            at.store(losses, logit.abs().mul_add(wrong_share, tail));
        }));
    });
}

/// Turns the losses' gradient into the logits'.
fn backward<T: Real>(logits: &[T], targets: &[T], dy: &mut [T]) {
    for_row_runs(dy, (1, 4), |first, dy| {
        simd!(T, |s| spans!(s, T, dy.len(), |at| {
            let (yes, no) = at.shift(first).load(logits).sigmoids();
            let target = at.shift(first).load(targets);
            at.store(dy, at.load(dy) * (yes * (target.of(1.) - target) - no * target));
        }));
    });
}
