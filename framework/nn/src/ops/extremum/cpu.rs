use super::Extremum;
use crate::ops::binary::mul;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Extremum {
    /// The results before any rounding, by which the backward pass finds the winners.
    type Saved = Vec<T>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Vec<T>)> {
        let (x, [len, inner]) = (&*call.read(0)?, self.sizes(call.inputs[0].dims()));
        let sign = self.sign;
        let mut y = unfilled(x.len() / len);
        for_row_runs(&mut y, (inner, len), |first, run| {
            let matrices = x[first * len * inner..].chunks_exact(len * inner);
            simd!(T, |s| for (y, x) in run.chunks_exact_mut(inner).zip(matrices) {
                if let [y] = y {
                    *y = largest(s, x, sign) * T::from_f64(sign);
                    continue;
                }
                elementwise::assign_serial(y, &x[..inner]);
                for row in x.chunks_exact(inner).skip(1) {
                    spans!(s, T, inner, |at| {
                        at.store(y, (at.load(y) * sign).max_or_nan(at.load(row) * sign) * sign);
                    });
                }
            });
        });
        let saved = if call.wanted.any() { y.clone() } else { Vec::new() };
        Ok((y, saved))
    }

    fn backward(&self, y: &Vec<T>, dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let dx = self.to_winners(&back.read(0)?, back.shape(0), y, &dy.into_vec::<T>()?);
        back.give(0, || dx)
    }

    fn second_order_from(
        &self,
        y: &Vec<T>,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        let (x, shape) = (elements::<E>(back.tensor(0))?, back.shape(0));
        let winners = self.to_winners(&x, shape, y, &vec![T::one(); y.len()]);
        let winners = Tensor::from_vec(winners, shape, &Device::Cpu)?;
        back.give(0, |_| mul(&dy.unsqueeze(self.dim)?, &winners))
    }
}

impl Extremum {
    /// Zeros in the `shape` of `x`, with each of `dy` where `x` first has its result in `y`.
    fn to_winners<T: Real, E: Element<Sum = T>>(
        &self,
        x: &[E],
        shape: &Shape,
        y: &[T],
        dy: &[T],
    ) -> Vec<T> {
        let [len, inner] = self.sizes(shape.dims());
        let mut dx = unfilled(x.len());
        for_row_runs(&mut dx, (len * inner, 1), |first, run| {
            let mut unclaimed = dy[first * inner..][..run.len() / len].to_vec();
            let matrices =
                run.chunks_exact_mut(len * inner).zip(x[first * len * inner..].chunks(len * inner));
            let results = y[first * inner..].chunks(inner).zip(unclaimed.chunks_mut(inner));
            simd!(T, |s| for ((dx, x), (y, dy)) in matrices.zip(results) {
                if let ([y], [dy]) = (y, &*dy) {
                    dx.fill(T::zero());
                    let wins = |x: &E| x.widen() == *y || x.widen().is_nan();
                    dx[x.iter().position(wins).expect("it is one of them")] = *dy;
                    continue;
                }
                for (dx, x) in dx.chunks_exact_mut(inner).zip(x.chunks_exact(inner)) {
                    spans!(s, T, inner, |at| {
                        let (x, left) = (at.load(x), at.load(dy));
                        // A NaN is its column's result.
                        let wins =
                            x.eq(x).select(x, at.zero()).eq(x.eq(x).select(at.load(y), at.zero()));
                        at.store(dx, wins.select(left, at.zero()));
                        at.store(dy, wins.select(at.zero(), left));
                    });
                }
            });
        });
        dx
    }

    /// The length of its axis, and the elements in each step along that.
    fn sizes(&self, dims: &[usize]) -> [usize; 2] {
        [dims[self.dim], dims[self.dim + 1..].iter().product()]
    }
}

/// The largest of a `row` times `sign`, or a NaN if there is one.
#[inline(always)]
fn largest<T: Real, S: Simd>(s: S, row: &[impl Element<Sum = T>], sign: f64) -> T {
    let (mut best, mut nans) = (Vector::splat(s, T::neg_infinity()), Vector::zero(s));
    spans!(s, T, row.len(), |at| {
        let values = at.load(row) * sign;
        best = best.max(at.pad(values, f64::NEG_INFINITY));
        nans = values.eq(values).select(nans, values);
    });
    if nans.sum().is_nan() { T::nan() } else { best.largest() }
}
