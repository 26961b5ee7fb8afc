//! Products so small that packing their operands would take longer than multiplying them, as a batch of a recommender's
//! interactions or of rotations has by the thousand.

use super::Start;
use super::arithmetic::Terms;
use super::matrix::Matrix;
use crate::backend::cpu::element::{Element, with_values};
use crate::backend::cpu::simd::{MAX_LANES, Real, Vector};
use crate::backend::cpu::{Simd, spans};
use crate::runtime::precision;

/// The vector operations that take about as long as setting up a packed product.
const MOST_OPERATIONS: usize = 400;

/// What adding up the lanes of a vector costs, in those.
const LANE_SUM_COST: usize = 4;

/// A way to multiply matrices where they lie.
#[derive(Clone, Copy)]
pub(super) struct Tiny {
    /// Whether each element is a dot product. Otherwise each row is a sum of the right matrix's rows.
    is_by_dots: bool,
    rounds: bool,
}

impl Tiny {
    /// The way for matrices of these sizes and strides, if they are small enough for one.
    pub fn choose<T: Real>(a: Matrix<T>, b: Matrix<T>) -> Option<Self> {
        let [m, k, n] = a.sizes_with(b);
        let is_by_dots = !b.cols().is_contiguous();
        let operations = match is_by_dots {
            false => m * k * n.div_ceil(MAX_LANES),
            true if a.cols().is_contiguous() && b.rows().is_contiguous() => {
                m * n * (k.div_ceil(MAX_LANES) + LANE_SUM_COST)
            }
            true => return None,
        };
        let has_half_partials = precision::current().is_some_and(|half| half.half_partials);
        let rounds = Terms::current::<T>() != Terms::Exact;
        (k > 0 && operations <= MOST_OPERATIONS && !has_half_partials)
            .then_some(Self { is_by_dots, rounds })
    }

    /// Writes `start + a · b` to the dense `out`.
    #[inline(always)]
    pub fn multiply<T: Real, S: Simd>(
        self,
        s: S,
        [a, b]: [Matrix<T>; 2],
        out: &mut [T],
        start: Start<T>,
    ) {
        for (i, out) in out.chunks_exact_mut(b.cols().len()).enumerate() {
            match start {
                Start::Zero => out.fill(T::zero()),
                Start::Bias(bias) => out.copy_from_slice(&bias[..out.len()]),
                Start::Output => {}
            }
            with_values!(a.values(), |left| with_values!(b.values(), |right| {
                self.add_row(s, (a, &left[a.rows().offset(i)..]), (b, right), out)
            }));
        }
    }

    /// Adds to `out` the product of the row of `a` that starts at `left` with `b`, whose values are `right`.
    #[inline(always)]
    fn add_row<T: Real, S: Simd>(
        self,
        s: S,
        (a, left): (Matrix<T>, &[impl Element<Sum = T>]),
        (b, right): (Matrix<T>, &[impl Element<Sum = T>]),
        out: &mut [T],
    ) {
        let k = a.cols().len();
        if self.is_by_dots {
            for (j, out) in out.iter_mut().enumerate() {
                let (column, mut sum) = (&right[b.cols().offset(j)..], Vector::zero(s));
                spans!(s, T, k, |at| {
                    sum = self.term(at.load(left)).mul_add(self.term(at.load(column)), sum)
                });
                *out += sum.sum();
            }
            return;
        }
        spans!(s, T, out.len(), |at| {
            let mut sum = at.load(out);
            for p in 0..k {
                let factor = Vector::splat(s, left[a.cols().offset(p)].widen());
                let row = at.load(&right[b.rows().offset(p)..]);
                sum = self.term(factor).mul_add(self.term(row), sum);
            }
            at.store(out, sum);
        });
    }

    #[inline(always)]
    fn term<T: Real, S: Simd>(self, value: Vector<T, S>) -> Vector<T, S> {
        if self.rounds { value.rounded_to_bf16() } else { value }
    }
}
