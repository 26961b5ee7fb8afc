use super::MaskedFill;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for MaskedFill {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let mut y = elementwise::copy(&call.read(0)?);
        self.fill(&mut y, call.inputs[0].shape(), T::from_f64(self.value))?;
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let mut dx = dy.into_vec::<T>()?;
        self.fill(&mut dx, back.shape(0), T::zero())?;
        back.give(0, || dx)
    }
}

impl MaskedFill {
    fn fill<T: Real>(&self, values: &mut [T], shape: &Shape, value: T) -> Result<()> {
        let cols = shape.dims().last().copied().unwrap_or(1);
        // Only the last axis is spelled out, so a mask of padding stays as small as it is.
        let mut whole_rows = self.mask.dims().to_vec();
        whole_rows.pop();
        whole_rows.push(cols);
        let mask = self.mask.broadcast_as(whole_rows)?.contiguous()?;
        let spread = mask.broadcast_as(if shape.rank() == 0 { mask.shape() } else { shape })?;
        let leading = Vec::from_iter(spread.dims().iter().zip(spread.stride()).rev().skip(1));
        let start_of = |row: usize| {
            let step = |(rest, start), &(len, stride): &(&usize, &usize)| {
                (rest / len, start + rest % len * stride)
            };
            leading.iter().fold((row, 0), step).1
        };
        let mask = &*elements::<u8>(&mask)?;
        for_row_runs(values, (cols, 1), |first, run| {
            simd!(T, |_s| for (row, values) in (first..).zip(run.chunks_exact_mut(cols)) {
                fill_row(values, &mask[start_of(row)..], value);
            });
        });
        Ok(())
    }
}

/// A mask may be as good as random, so there must be no branch.
#[inline(always)]
fn fill_row<T: Real>(values: &mut [T], mask: &[u8], value: T) {
    for (own, &is_masked) in values.iter_mut().zip(mask) {
        *own = std::hint::select_unpredictable(is_masked == 0, *own, value);
    }
}
