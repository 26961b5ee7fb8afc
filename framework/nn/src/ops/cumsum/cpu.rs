use super::Cumsum;
use crate::ops::prelude::cpu::*;

const ROWS_AT_ONCE: usize = 4;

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
        for_row_runs(values, (len * inner, 2), |_, run| {
            let steps = (0..len).map(|step| if is_reversed { len - 1 - step } else { step });
            if inner == 1 {
                // Each sum waits for the one before, so several rows go side by side.
                for rows in run.chunks_mut(ROWS_AT_ONCE * len) {
                    let mut totals = [0.; ROWS_AT_ONCE];
                    for step in steps.clone() {
                        for (row, total) in totals.iter_mut().enumerate() {
                            if let Some(value) = rows.get_mut(row * len + step) {
                                add(value, total);
                            }
                        }
                    }
                }
                return;
            }
            let mut totals = vec![0.; inner];
            simd!(T, |_s| for matrix in run.chunks_exact_mut(len * inner) {
                totals.fill(0.);
                for step in steps.clone() {
                    for (value, total) in
                        matrix[step * inner..][..inner].iter_mut().zip(&mut totals)
                    {
                        add(value, total);
                    }
                }
            });
        });
    }
}

#[inline(always)]
fn add<T: Real>(value: &mut T, total: &mut f64) {
    *total += candle_core::WithDType::to_f64(*value);
    *value = T::from_f64(*total);
}
