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

/// As few axes as describe the output and at least one, from the innermost.
fn merged<T, const N: usize>(dims: &[usize], operands: &[Strided<T>; N]) -> Vec<Axis<N>> {
    let mut axes: Vec<Axis<N>> = Vec::with_capacity(dims.len().max(1));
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
    if axes.is_empty() { vec![Axis { len: 1, strides: [0; N] }] } else { axes }
}

/// Writes the `formula` of the `operands` to the row-major `out` of these `dims`. The operands are contiguous, and
/// broadcast to that shape.
pub(crate) fn apply<T: Real, const N: usize>(
    formula: impl Formula<N>,
    (out, dims): (&mut [T], &[usize]),
    operands: [Strided<T>; N],
) {
    let axes = merged(dims, &operands);
    let (line, outer) = (axes[0], &axes[1..]);
    assert!(line.strides.iter().all(|&stride| stride <= 1));
    // A task takes whole lines, or a part of the only one.
    let unit = if outer.is_empty() { 1 } else { line.len };
    for_row_runs(out, (unit, 1), |first, run| {
        let (mut starts, mut places) = ([0; N], vec![0; outer.len()]);
        let mut rest = first;
        for (place, axis) in places.iter_mut().zip(outer) {
            (*place, rest) = (rest % axis.len, rest / axis.len);
            starts = std::array::from_fn(|i| starts[i] + *place * axis.strides[i]);
        }
        if outer.is_empty() {
            starts = line.strides.map(|stride| first * stride);
        }
        simd!(T, |s| for out in run.chunks_mut(line.len) {
            let mut lines = [&operands[0].data[..0]; N];
            let mut repeated = [Vector::zero(s); N];
            for i in 0..N {
                lines[i] = &operands[i].data[starts[i]..];
                repeated[i] = Vector::splat(s, lines[i][0]);
            }
            spans!(s, T, out.len(), |at| {
                let mut values = repeated;
                for i in 0..N {
                    if line.strides[i] == 1 {
                        values[i] = at.stream(lines[i]);
                    }
                }
                let value = formula.evaluate(
                    #[inline(always)]
                    || at.stream(out),
                    values,
                );
                at.store(out, value);
            });
            step(&mut places, &mut starts, outer);
        });
    });
}

/// Moves on to the next line, as an odometer does.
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
