use super::DropMask;
use crate::backend::cpu::index_hash;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for DropMask {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let mut y = elementwise::copy(&call.read(0)?);
        self.apply(&mut y);
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        back.pass_on(0, || dy.update::<T>(|dy| self.apply(dy)))
    }
}

impl DropMask {
    pub fn apply<T: Real>(&self, values: &mut [T]) {
        for_row_runs(values, (1, 2), |first, values| self.apply_serial(values, first));
    }

    /// Masks `values`, which start at index `first` of their tensor.
    pub fn apply_serial<T: Real>(&self, values: &mut [T], first: usize) {
        let scale = T::from_f64(self.scale);
        let Self { key, threshold, .. } = *self;
        simd!(T, |_s| for (offset, value) in values.iter_mut().enumerate() {
            let hash = index_hash(key, (first as u32).wrapping_add(offset as u32));
            *value *= if hash < threshold { T::zero() } else { scale };
        });
    }
}
