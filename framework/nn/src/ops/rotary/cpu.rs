use super::{COS, Rotation, SIN, has_fixed_angles};
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Rotation {
    type Saved = ();

    fn supports(&self, call: &Call<Cpu<E>>) -> bool {
        has_fixed_angles(&call.wanted)
    }

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let mut y = elementwise::copy(&call.read(0)?);
        let (cos, sin) = (call.read_wide(COS)?, call.read_wide(SIN)?);
        self.rotate(&mut y, [&cos, &sin], T::one());
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let (cos, sin) = (back.read_wide(COS)?, back.read_wide(SIN)?);
        back.pass_on(0, || dy.update(|dy| self.rotate(dy, [&cos, &sin], -T::one())))
    }
}

impl Rotation {
    /// In place; a `direction` of -1 undoes one of 1.
    fn rotate<T: Real>(self, x: &mut [T], [cos, sin]: [&[T]; 2], direction: T) {
        let dims = self.dims;
        let depth = dims[3];
        let half = dims[3] / 2;
        let tokens = dims[self.token_axis];
        let rows_per_token = if self.token_axis == 1 { dims[2] } else { 1 };
        for_row_runs(x, (depth, 2), |first, run| {
            simd!(T, |_s| for (index, row) in (first..).zip(run.chunks_exact_mut(depth)) {
                let sample = index / (dims[1] * dims[2]);
                let token = index / rows_per_token % tokens;
                // A table without a batch axis wraps round.
                let start = (sample * tokens + token) * half % cos.len();
                let angles = cos[start..][..half].iter().zip(&sin[start..][..half]);
                let turn = |a: &mut T, b: &mut T, (&cos, &sin): (&T, &T)| {
                    (*a, *b) = (*a * cos - *b * sin * direction, *b * cos + *a * sin * direction);
                };
                if self.interleaved {
                    for ([a, b], angle) in row.as_chunks_mut().0.iter_mut().zip(angles) {
                        turn(a, b, angle);
                    }
                } else {
                    let (front, back) = row.split_at_mut(half);
                    for ((a, b), angle) in front.iter_mut().zip(back).zip(angles) {
                        turn(a, b, angle);
                    }
                }
            });
        });
    }
}
