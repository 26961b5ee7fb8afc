use super::Sum;
use crate::backend::cpu::elementwise::sum_row;
use crate::ops::prelude::cpu::*;

/// Up to this many rows can be added one after another without a loss of precision.
const SHORT_SUM: usize = 32;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Sum {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let Self { outer, len, inner, .. } = *self;
        let divisor = T::from_f64(self.divisor);
        let x = &*call.read(0)?;
        let mut y = unfilled(outer * inner);
        for_row_runs(&mut y, (inner, len), |first, run| {
            let matrix = |index: usize| &x[(first + index) * len * inner..][..len * inner];
            if inner > 1 && len > SHORT_SUM {
                for (index, y) in run.chunks_exact_mut(inner).enumerate() {
                    elementwise::combine(y, &columns::sums(matrix(index), inner), |_, sum| {
                        sum / divisor
                    });
                }
                return;
            }
            simd!(T, |s| for (index, y) in run.chunks_exact_mut(inner).enumerate() {
                if let [y] = y {
                    *y = sum_row(s, matrix(index)) / divisor;
                    continue;
                }
                spans!(s, T, inner, |at| {
                    let mut sum = at.zero();
                    for row in matrix(index).chunks_exact(inner) {
                        sum = sum + at.load(row);
                    }
                    at.store(y, sum / self.divisor);
                });
            });
        });
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let Self { len, inner, .. } = *self;
        let mut dy = dy.into_vec::<T>()?;
        dy.iter_mut().for_each(|dy| *dy /= T::from_f64(self.divisor));
        let mut dx = unfilled(dy.len() * len);
        for_row_runs(&mut dx, (len * inner, 1), |first, run| {
            let rows = dy[first * inner..].chunks_exact(inner);
            simd!(T, |_s| for (dx, dy) in run.chunks_exact_mut(len * inner).zip(rows) {
                match *dy {
                    [dy] => dx.fill(dy),
                    _ => dx.chunks_exact_mut(inner).for_each(|dx| dx.copy_from_slice(dy)),
                }
            });
        });
        back.give(0, || dx)
    }
}
