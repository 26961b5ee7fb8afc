use super::{Add, pass_to_both};
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Add {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let (a, b) = (call.read(0)?, call.read(1)?);
        if a.len() != b.len() {
            let mut sum = elementwise::copy(&a);
            elementwise::add_to_rows(&mut sum, &b);
            return Ok((sum, ()));
        }
        let mut sum = unfilled(a.len());
        for_row_runs(&mut sum, (1, 1), |first, sum| {
            let (a, b) = (&a[first..], &b[first..]);
            simd!(T, |s| spans!(s, T, sum.len(), |at| at.store(sum, at.stream(a) + at.stream(b))));
        });
        Ok((sum, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        pass_to_both(dy, back)
    }
}
