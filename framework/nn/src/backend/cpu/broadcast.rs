//! Elementwise arithmetic on arrays that broadcast to one shape.

use super::Simd;
use super::elementwise::for_row_runs;
use super::simd::{Real, Vector, simd, spans};
use super::strided::Strided;

/// A function of one element of each of `N` arrays.
pub(crate) trait Formula<const N: usize>: Copy + Sync {
    /// `own` loads what the output holds so far.
    fn evaluate<T: Real, S: Simd>(
        self,
        own: impl FnOnce() -> Vector<T, S>,
        operands: [Vector<T, S>; N],
    ) -> Vector<T, S>;
}

/// An axis of the output, with its stride in each operand.
#[derive(Clone, Copy)]
struct Axis<const N: usize> {
    len: usize,
    strides: [usize; N],
}

/// As few axes as describe the output and at least two, from the innermost.
fn merged<T, const N: usize>(dims: &[usize], operands: &[Strided<T>; N]) -> Vec<Axis<N>> {
    let mut axes: Vec<Axis<N>> = Vec::with_capacity(dims.len().max(2));
    for (from_end, &len) in dims.iter().rev().enumerate().filter(|&(_, &len)| len != 1) {
        let strides = operands.each_ref().map(|x| match x.dims.len().checked_sub(from_end + 1) {
            Some(axis) if x.dims[axis] > 1 => x.strides[axis],
            _ => 0,
        });
        match axes.last_mut() {
            Some(inner) if inner.strides.map(|stride| stride * inner.len) == strides => {
                inner.len *= len
            }
            _ => axes.push(Axis { len, strides }),
        }
    }
    axes.resize(axes.len().max(2), Axis { len: 1, strides: [0; N] });
    axes
}

/// Writes the `formula` of the `operands` to the row-major `out` of these `dims`. The operands are contiguous, and
/// broadcast to that shape.
pub(crate) fn apply<T: Real, const N: usize>(
    formula: impl Formula<N>,
    (out, dims): (&mut [T], &[usize]),
    operands: [Strided<T>; N],
) {
    let axes = merged(dims, &operands);
    let (line, rows, outer) = (axes[0], axes[1], &axes[2..]);
    assert!(line.strides.iter().all(|&stride| stride <= 1));
    let data = operands.map(|operand| operand.data);
    if rows.len == 1 {
        return for_row_runs(out, (1, 1), |first, run| {
            let starts = line.strides.map(|stride| first * stride);
            let line = Axis { len: run.len(), ..line };
            simd!(T, |s| plane(s, formula, run, data, starts, [line, rows]));
        });
    }
    for_row_runs(out, (line.len, 1), |first, mut run| {
        let (mut row, mut rest) = (first % rows.len, first / rows.len);
        let (mut starts, mut places) = ([0; N], vec![0; outer.len()]);
        for (place, axis) in places.iter_mut().zip(outer) {
            (*place, rest) = (rest % axis.len, rest / axis.len);
            starts = std::array::from_fn(|i| starts[i] + *place * axis.strides[i]);
        }
        simd!(T, |s| while !run.is_empty() {
            let len = run.len().min((rows.len - row) * line.len);
            let out = run.split_off_mut(..len).expect("it is that long");
            let own = std::array::from_fn(|i| starts[i] + row * rows.strides[i]);
            plane(s, formula, out, data, own, [line, rows]);
            step(&mut places, &mut starts, outer);
            row = 0;
        });
    });
}

/// Writes the lines of `out`, whose operands are at `starts` in `data` and then move along `rows`.
#[inline(always)]
fn plane<T: Real, S: Simd, const N: usize>(
    s: S,
    formula: impl Formula<N>,
    out: &mut [T],
    data: [&[T]; N],
    mut starts: [usize; N],
    [line, rows]: [Axis<N>; 2],
) {
    let lanes = Vector::<T, S>::LANES;
    macro_rules! each_line {
        ($len:expr, $load:ident) => {
            for out in out.chunks_exact_mut($len) {
                spans!(s, T, $len, |at| {
                    let mut values = [Vector::zero(s); N];
                    for i in 0..N {
                        values[i] = match line.strides[i] {
                            0 => Vector::splat(s, data[i][starts[i]]),
                            _ => at.shift(starts[i]).$load(data[i]),
                        };
                    }
                    let value = formula.evaluate(
                        #[inline(always)]
                        || at.$load(out),
                        values,
                    );
                    at.store(out, value);
                });
                for i in 0..N {
                    starts[i] += rows.strides[i];
                }
            }
        };
    }
    // A line of one vector, such as a head or a state, needs no loop of its own.
    if line.len == lanes { each_line!(lanes, load) } else { each_line!(line.len, stream) }
}

/// Moves on to the next plane, as an odometer does.
#[inline(always)]
fn step<const N: usize>(places: &mut [usize], starts: &mut [usize; N], axes: &[Axis<N>]) {
    for (place, axis) in places.iter_mut().zip(axes) {
        let wraps = *place + 1 == axis.len;
        for (start, stride) in starts.iter_mut().zip(axis.strides) {
            *start = if wraps { *start - *place * stride } else { *start + stride };
        }
        *place = if wraps { 0 } else { *place + 1 };
        if !wraps {
            return;
        }
    }
}
