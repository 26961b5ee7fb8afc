use super::Gated;
use crate::ops::activation::Pointwise;
use crate::ops::activation::cpu::specialised;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Gated {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let (gate, x) = (call.read(0)?, call.read(1)?);
        let mut y = unfilled(x.len());
        for_row_runs(&mut y, (1, self.0.cost()), |first, y| {
            let (gate, x) = (&gate[first..], &x[first..]);
            simd!(T, |s| specialised!(self.0, |f| spans!(s, T, y.len(), |at| {
                at.store(y, f.value_and_slope(at.stream(gate)).0 * at.stream(x));
            })));
        });
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let (gate, x) = (back.read(0)?, back.read(1)?);
        let mut d_gate = dy.into_vec::<T>()?;
        let mut dx = unfilled(x.len());
        let chunk = parallel::items_per_task(x.len(), self.0.cost());
        let outputs = d_gate.chunks_mut(chunk).zip(dx.chunks_mut(chunk));
        let parts = gate.chunks(chunk).zip(x.chunks(chunk)).zip(outputs);
        parallel::for_each_part(parts, |((gate, x), (dy, dx))| {
            simd!(T, |s| specialised!(self.0, |f| spans!(s, T, x.len(), |at| {
                let (value, slope) = f.value_and_slope(at.stream(gate));
                let gradient = at.stream(dy);
                at.store(dx, gradient * value);
                at.store(dy, gradient * slope * at.stream(x));
            })));
        });
        back.give(0, || d_gate)?;
        back.give(1, || dx)
    }
}
