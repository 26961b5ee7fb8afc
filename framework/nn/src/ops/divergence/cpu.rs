use super::Divergence;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Divergence {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let (x, targets) = (&*call.read_wide(0)?, &*call.read_wide(1)?);
        let mut terms = unfilled(x.len());
        for_row_runs(&mut terms, (1, 4), |first, terms| {
            simd!(T, |s| spans!(s, T, terms.len(), |at| {
                let target = at.shift(first).load(targets);
                let p = self.probability(target);
                let term = p * (self.logarithm(target) - at.shift(first).load(x));
                at.store(terms, p.eq(at.zero()).select(p, term));
            }));
        });
        Ok((terms, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let (x, targets) = (&*back.read_wide(0)?, &*back.read_wide(1)?);
        let mut dy = dy.into_vec::<T>()?;
        back.give(1, || {
            let mut of_targets = elementwise::copy(&dy);
            for_row_runs(&mut of_targets, (1, 4), |first, dy| {
                simd!(T, |s| spans!(s, T, dy.len(), |at| {
                    let target = at.shift(first).load(targets);
                    let p = self.probability(target);
                    let slope = self.logarithm(target) - at.shift(first).load(x) + 1.;
                    let slope = if self.has_log_target { slope * p } else { slope };
                    at.store(dy, p.eq(at.zero()).select(p, slope * at.load(dy)));
                }));
            });
            of_targets
        })?;
        for_row_runs(&mut dy, (1, 2), |first, dy| {
            simd!(T, |s| spans!(s, T, dy.len(), |at| {
                at.store(dy, -at.load(dy) * self.probability(at.shift(first).load(targets)));
            }));
        });
        back.give(0, || dy)
    }
}

impl Divergence {
    #[inline(always)]
    fn probability<T: Real, S: Simd>(&self, target: Vector<T, S>) -> Vector<T, S> {
        if self.has_log_target { target.exp() } else { target }
    }

    #[inline(always)]
    fn logarithm<T: Real, S: Simd>(&self, target: Vector<T, S>) -> Vector<T, S> {
        if self.has_log_target { target } else { target.ln() }
    }
}
