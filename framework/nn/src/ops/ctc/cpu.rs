use candle_core::WithDType;

use super::{NEVER, Paths, Sequence, skips};
use crate::ops::prelude::cpu::*;
use crate::ops::softmax::cpu::{log_sum_exp, softmax};

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Paths {
    /// For each sequence, how its states are reached from the start, if any path reaches the end.
    type Saved = Vec<Option<Vec<T>>>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Self::Saved)> {
        let (x, (_, frames, classes)) = (&*call.read_wide(0)?, call.inputs[0].dims3()?);
        let wants_gradient = call.wanted.any();
        let outcomes = parallel::map_parts(self.sequences.iter().enumerate(), |(row, own)| {
            let (reach, total) =
                walk(&own.states, x[row * frames * classes..].chunks(classes).take(own.frames));
            if total < NEVER / 2. {
                return (T::from_f64(self.if_impossible), None);
            }
            (T::from_f64(-total), wants_gradient.then_some(reach))
        });
        Ok(outcomes.into_iter().unzip())
    }

    fn backward(
        &self,
        saved: &Self::Saved,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let (x, dy, (_, frames, classes)) =
            (&*back.read_wide(0)?, dy.into_vec::<T>()?, back.shape(0).dims3()?);
        let mut dx = unfilled(x.len());
        parallel::for_each_part(
            dx.chunks_mut((frames * classes).max(1)).enumerate(),
            |(row, dx)| {
                dx.fill(T::zero());
                if let Some(reach) = &saved[row] {
                    self.sequences[row].add_gradient(
                        &x[row * dx.len()..],
                        reach,
                        dy[row],
                        dx,
                        classes,
                    );
                }
            },
        );
        back.give(0, || dx)
    }
}

/// Goes through the `frames` of log-probabilities. It returns the logarithm of the probability of entering each state at each frame, up
/// to a constant for the frame, and that of ending in one of the last two.
///
/// Each frame's largest is taken out and summed in f64, so that a long sequence keeps its precision.
fn walk<'a, T: Real>(
    states: &[usize],
    frames: impl ExactSizeIterator<Item = &'a [T]>,
) -> (Vec<T>, f64) {
    let (width, never) = (states.len(), T::from_f64(NEVER));
    let skips = Vec::from_iter(skips(states).map(T::from_f64));
    let mut entered = unfilled(frames.len() * width);
    // The states come after two that no path is in.
    let mut reach = vec![never; width + 2];
    reach[2] = T::zero();
    let mut total = 0.;
    simd!(T, |s| {
        for (frame, entered) in frames.zip(entered.chunks_exact_mut(width)) {
            spans!(s, T, width, |at| {
                let ways =
                    [at.load(&reach[2..]), at.load(&reach[1..]), at.load(&reach) + at.load(&skips)];
                let most = ways[0].max(ways[1]).max(ways[2]);
                let sum = (ways[0] - most).exp_of_negative()
                    + (ways[1] - most).exp_of_negative()
                    + (ways[2] - most).exp_of_negative();
                at.store(entered, sum.ln() + most);
            });
            let mut most = never;
            for ((reach, &entered), &class) in reach[2..].iter_mut().zip(&*entered).zip(states) {
                *reach = entered + if frame[class] < never { never } else { frame[class] };
                most = if *reach > most { *reach } else { most };
            }
            reach[2..].iter_mut().for_each(|reach| *reach -= most);
            total += WithDType::to_f64(most);
        }
        let (most, rest) = log_sum_exp(s, &reach[width..]);
        total += WithDType::to_f64(most) + WithDType::to_f64(rest);
    });
    (entered, total)
}

impl Sequence {
    /// A class's gradient at a frame is the share of all paths that are in one of its states then.
    fn add_gradient<T: Real>(
        &self,
        x: &[T],
        from_start: &[T],
        dy: T,
        dx: &mut [T],
        classes: usize,
    ) {
        let frames = x[..self.frames * classes].chunks(classes);
        let reversed = Vec::from_iter(self.states.iter().rev().copied());
        let (mut from_end, _) = walk(&reversed, frames.clone().rev());
        from_end.reverse();
        let width = self.states.len();
        let by_frame = from_end.chunks_exact_mut(width).zip(from_start.chunks_exact(width));
        simd!(T, |s| for ((shares, from_start), (frame, dx)) in
            by_frame.zip(frames.zip(dx.chunks_mut(classes)))
        {
            for ((share, &from_start), &class) in
                shares.iter_mut().zip(from_start).zip(&self.states)
            {
                *share += from_start + frame[class];
            }
            softmax(s, shares, T::zero());
            shares.iter().zip(&self.states).for_each(|(&share, &class)| dx[class] -= share * dy);
        });
    }
}
