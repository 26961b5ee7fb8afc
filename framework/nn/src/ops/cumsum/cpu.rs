use super::Cumsum;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Cumsum {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let mut y = elementwise::copy(&call.read(0)?);
        self.accumulate(&mut y, call.inputs[0].dims(), false);
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let mut dx = dy.into_vec::<T>()?;
        self.accumulate(&mut dx, back.shape(0).dims(), true);
        back.give(0, || dx)
    }
}

impl Cumsum {
    /// The totals are in f64, or a long axis would lose its small terms.
    fn accumulate<T: Real>(&self, values: &mut [T], dims: &[usize], is_reversed: bool) {
        let (len, inner) = (dims[self.dim], dims[self.dim + 1..].iter().product());
        let add = |value: &mut T, total: &mut f64| {
            *total += candle_core::WithDType::to_f64(*value);
            *value = T::from_f64(*total);
        };
        for_row_runs(values, (len * inner, 2), |_, run| {
            let mut totals = vec![0.; inner];
            simd!(T, |_s| for matrix in run.chunks_exact_mut(len * inner) {
                if inner == 1 {
                    let mut total = 0.;
                    if is_reversed {
                        matrix.iter_mut().rev().for_each(|value| add(value, &mut total));
                    } else {
                        matrix.iter_mut().for_each(|value| add(value, &mut total));
                    }
                    continue;
                }
                totals.fill(0.);
                for step in 0..len {
                    let row = if is_reversed { len - 1 - step } else { step };
                    for (value, total) in matrix[row * inner..][..inner].iter_mut().zip(&mut totals)
                    {
                        add(value, total);
                    }
                }
            });
        });
    }
}
