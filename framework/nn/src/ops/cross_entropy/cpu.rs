use super::{Loss, Targets};
use crate::ops::prelude::cpu::*;
use crate::ops::softmax::cpu::log_sum_exp;

/// The two terms that turn a row of logits into log probabilities: its maximum, and the rest of ln Σ eˣ.
type Normaliser<T> = (T, T);

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Loss {
    type Saved = (Targets, Vec<Normaliser<T>>);

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Self::Saved)> {
        let targets = self.targets(call.inputs[0])?;
        let (samples, classes) = call.inputs[0].dims2()?;
        let rows = parallel::items_per_task(samples, 4 * classes);
        let x = call.read(0)?;
        let parts = x.chunks(rows * classes).zip(targets.labels.chunks(rows));
        let runs = parallel::map_parts(parts, |(x, labels)| {
            let rows = x.chunks(classes).zip(labels);
            rows.map(|(row, &label)| targets.sample_loss(row, label)).collect::<Vec<_>>()
        });
        let (losses, normalisers): (Vec<_>, Vec<_>) = runs.into_iter().flatten().unzip();
        let y = match targets.divisor {
            Some(divisor) => vec![T::from_f64(losses.iter().sum::<f64>() / divisor)],
            None => losses.into_iter().map(T::from_f64).collect(),
        };
        Ok((y, (targets, normalisers)))
    }

    fn backward(
        &self,
        (targets, normalisers): &Self::Saved,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let (x, dy) = (&*back.read(0)?, dy.into_vec::<T>()?);
        let (samples, classes) = back.shape(0).dims2()?;
        let mut dx = unfilled(samples * classes);
        let total_spread: f64 = targets.spread.iter().flatten().sum();
        for_row_runs(&mut dx, (classes, 4), |first, run| {
            for (sample, dx) in (first..).zip(run.chunks_exact_mut(classes)) {
                let Some((class, peak)) = targets.labels[sample] else {
                    dx.fill(T::zero());
                    continue;
                };
                let dy =
                    targets.divisor.map_or_else(|| dy[sample].to_f64(), |by| dy[0].to_f64() / by);
                let row = &x[sample * classes..];
                let (max, rest) = normalisers[sample];
                if targets.from_logits {
                    let factor = dy * (peak + total_spread);
                    simd!(T, |s| spans!(s, T, classes, |at| {
                        let log_probability =
                            at.load(row) - Vector::splat(s, max) - Vector::splat(s, rest);
                        at.store(dx, log_probability.exp_of_negative() * factor);
                    }));
                } else {
                    dx.fill(T::zero());
                }
                for (dx, t) in dx.iter_mut().zip(targets.spread.iter().flatten()) {
                    *dx -= T::from_f64(dy * t);
                }
                dx[class] -= T::from_f64(dy * peak);
            }
        });
        back.give(0, || dx)
    }
}

impl Targets {
    /// The sample's loss, and its normaliser.
    fn sample_loss<T: Real>(
        &self,
        row: &[impl Element<Sum = T>],
        label: Option<(usize, f64)>,
    ) -> (f64, Normaliser<T>) {
        let none = (T::zero(), T::zero());
        let Some((class, peak)) = label else { return (0., none) };
        let (max, rest) = if self.from_logits { simd!(T, |s| log_sum_exp(s, row)) } else { none };
        let surprise = |x: T| (rest - (x - max)).to_f64();
        let targets = self.spread.iter().flatten().zip(row);
        let spread: f64 = targets.map(|(target, &x)| target * surprise(x.widen())).sum();
        (peak * surprise(row[class].widen()) + spread, (max, rest))
    }
}
