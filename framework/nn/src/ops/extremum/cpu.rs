use super::Extremum;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Extremum {
    /// For each result, its position along the axis.
    type Saved = Vec<usize>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Vec<usize>)> {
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
        let winners =
            if call.wanted.any() { first_equals(x, &y, [len, inner]) } else { Vec::new() };
        Ok((y, winners))
    }

    fn backward(
        &self,
        winners: &Vec<usize>,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let dx = self.scatter(&dy.into_vec::<T>()?, winners, back.shape(0));
        back.give(0, || dx)
    }

    fn second_order_from(
        &self,
        winners: &Vec<usize>,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        let shape = back.shape(0);
        let has_won = self.scatter(&vec![1f32; winners.len()], winners, shape);
        let has_won = Tensor::from_vec(has_won, shape, &Device::Cpu)?.gt(0.)?;
        let dy = dy.unsqueeze(self.dim)?.broadcast_as(shape)?;
        back.give(0, |_| has_won.where_cond(&dy, &dy.zeros_like()?))
    }
}

impl Extremum {
    /// Zeros in this `shape`, with each of the `values` at its winner's position.
    fn scatter<T: Real>(&self, values: &[T], winners: &[usize], shape: &Shape) -> Vec<T> {
        let [len, inner] = self.sizes(shape.dims());
        let mut all = unfilled(shape.elem_count());
        for_row_runs(&mut all, (len * inner, 1), |first, run| {
            run.fill(T::zero());
            for (index, matrix) in (first..).zip(run.chunks_exact_mut(len * inner)) {
                for (column, result) in (index * inner..).take(inner).enumerate() {
                    matrix[winners[result] * inner + column] = values[result];
                }
            }
        });
        all
    }

    /// The length of its axis, and the elements in each step along that.
    fn sizes(&self, dims: &[usize]) -> [usize; 2] {
        [dims[self.dim], dims[self.dim + 1..].iter().product()]
    }
}

/// For each column of the matrices in `x`, the first row that holds its value in `y`, or a NaN.
fn first_equals<T: Real, E: Element<Sum = T>>(
    x: &[E],
    y: &[T],
    [len, inner]: [usize; 2],
) -> Vec<usize> {
    let wins = |x: E, y: T| (x.widen() == y) | x.widen().is_nan();
    let mut winners = vec![0; y.len()];
    for_row_runs(&mut winners, (inner, len), |first, run| {
        let matrices = x[first * len * inner..].chunks_exact(len * inner);
        let results = run.chunks_exact_mut(inner).zip(y[first * inner..].chunks_exact(inner));
        simd!(T, |_s| for ((winners, y), x) in results.zip(matrices) {
            if let ([winner], &[y]) = (&mut *winners, y) {
                *winner = x.iter().position(|&x| wins(x, y)).expect("it is one of them");
                continue;
            }
            for (position, row) in x.chunks_exact(inner).enumerate().rev() {
                for (winner, (&x, &y)) in winners.iter_mut().zip(row.iter().zip(y)) {
                    *winner = if wins(x, y) { position } else { *winner };
                }
            }
        });
    });
    winners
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
