use super::BinaryCrossEntropy;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for BinaryCrossEntropy {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let (logits, targets) = (&*call.read(0)?, &*call.read(1)?);
        let mut losses = unfilled(logits.len());
        for_row_runs(&mut losses, (1, 4), |first, losses| {
            simd!(T, |s| spans!(s, T, losses.len(), |at| {
                let logit = at.shift(first).load(logits);
                let target = at.shift(first).load(targets);
                let wrong_share = logit.le(logit.of(0.)).select(target, logit.of(1.) - target);
                let tail = (-logit.abs()).exp_of_negative().ln_1p_of_fraction();
                at.store(losses, logit.abs().mul_add(wrong_share, tail));
            }));
        });
        Ok((losses, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let (logits, targets) = (&*back.read(0)?, &*back.read(1)?);
        let mut dy = dy.into_vec::<T>()?;
        back.give(1, || dy.iter().zip(logits).map(|(&dy, logit)| -dy * logit.widen()).collect())?;
        for_row_runs(&mut dy, (1, 4), |first, dy| {
            simd!(T, |s| spans!(s, T, dy.len(), |at| {
                let (yes, no) = at.shift(first).load(logits).sigmoids();
                let target = at.shift(first).load(targets);
                at.store(dy, at.load(dy) * (yes * (target.of(1.) - target) - no * target));
            }));
        });
        back.give(0, || dy)
    }
}
