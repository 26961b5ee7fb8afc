use super::Sum;
use crate::backend::cpu::elementwise::sum_row;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Sum {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let Self { outer, len, inner, .. } = *self;
        let divisor = T::from_f64(self.divisor);
        let x = &*call.read(0)?;
        let mut y = unfilled(outer * inner);
        for_row_runs(&mut y, (inner, len), |first, run| {
            for (matrix, y) in (first..).zip(run.chunks_exact_mut(inner)) {
                let x = &x[matrix * len * inner..][..len * inner];
                match y {
                    [y] => *y = simd!(T, |s| sum_row(s, x)) / divisor,
                    _ => elementwise::combine(y, &columns::sums(x, inner), |_, sum| sum / divisor),
                }
            }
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
            for (dx, dy) in run.chunks_exact_mut(len * inner).zip(rows) {
                match *dy {
                    [dy] => dx.fill(dy),
                    _ => dx.chunks_exact_mut(inner).for_each(|dx| dx.copy_from_slice(dy)),
                }
            }
        });
        back.give(0, || dx)
    }
}
