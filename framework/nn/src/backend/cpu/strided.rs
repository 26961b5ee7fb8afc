//! Copying and adding arrays of any strides.

use std::borrow::Cow;

use super::buffer::unfilled;
use super::simd::{Real, simd};
use super::transpose::transpose;
use super::{elementwise, spans};
use crate::backend::axis::Axis;
use crate::runtime::parallel;

/// An array whose element (i, j, ...) is `data[i * strides[0] + j * strides[1] + ...]`.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a, T> {
    pub data: &'a [T],
    pub dims: &'a [usize],
    pub strides: &'a [usize],
}

impl<'a, T: Real> Strided<'a, T> {
    /// The elements in row-major order, copied only if they lie otherwise.
    pub fn dense(self) -> Cow<'a, [T]> {
        let mut len = 1;
        for (&dim, &stride) in self.dims.iter().zip(self.strides).rev() {
            if dim > 1 && stride != len {
                return Cow::Owned(to_vec(self));
            }
            len *= dim;
        }
        Cow::Borrowed(&self.data[..len])
    }
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}

/// The strides of a row-major array.
pub(crate) fn dense_strides(dims: &[usize]) -> Vec<usize> {
    (0..dims.len()).map(|axis| dims[axis + 1..].iter().product()).collect()
}

/// The elements in row-major order.
pub(crate) fn to_vec<T: Real>(from: Strided<T>) -> Vec<T> {
    let mut to = unfilled(from.dims.iter().product());
    write_dense(&mut to, from, false);
    to
}

/// Adds `from` to a row-major array of its shape or, without `accumulate`, overwrites that.
pub(crate) fn write_dense<T: Real>(to: &mut [T], from: Strided<T>, accumulate: bool) {
    write(to, &dense_strides(from.dims), from, accumulate);
}

/// [`write_dense`] into a part of a larger row-major array, which has these `strides`.
pub(crate) fn write<T: Real>(to: &mut [T], strides: &[usize], from: Strided<T>, accumulate: bool) {
    let len: usize = from.dims.iter().product();
    if len == 0 {
        return;
    }
    let axes = Axis::merged(from.dims, strides, from.strides);
    let outer = axes[0];
    let reach: usize = axes.iter().map(|axis| (axis.len - 1) * axis.to).sum();
    let to = &mut to[..=reach];
    if let [Axis { to: 1, from: 1, .. }] = axes[..] {
        return elementwise::add_or_assign(to, &from.data[..len], accumulate);
    }
    let rows = parallel::items_per_task(outer.len, len / outer.len);
    let parts = to.chunks_mut(rows * outer.to).zip((0..outer.len).step_by(rows));
    parallel::for_each_part(parts, |(to, first)| {
        let mut axes = axes.clone();
        axes[0].len = rows.min(outer.len - first);
        // With the source's innermost axis beside the destination's, the two are a transposition.
        let last = axes.len() - 1;
        if let Some(innermost) = axes[..last].iter().position(|axis| axis.from == 1)
            && axes[last].from > 1
        {
            axes[innermost..last].rotate_left(1);
        }
        write_serial(to, &from.data[first * outer.from..], &axes, accumulate);
    });
}

fn write_serial<T: Real>(to: &mut [T], from: &[T], axes: &[Axis], accumulate: bool) {
    match *axes {
        [] => unreachable!("there is at least one axis"),
        [axis] => write_line(to, from, axis, accumulate),
        // Short lines, such as heads, would otherwise take a call each.
        [rows, Axis { len: len @ ..=256, to: 1, from: 1 }] => {
            simd!(T, |s| for row in 0..rows.len {
                let (to, from) = (&mut to[row * rows.to..][..len], &from[row * rows.from..][..len]);
                spans!(s, T, len, |at| match accumulate {
                    true => at.add_to(to, at.load(from)),
                    false => at.store(to, at.load(from)),
                });
            })
        }
        [rows @ Axis { from: 1, .. }, cols @ Axis { to: 1, from: 2.., .. }] => {
            write_transposed(to, from, rows, cols, accumulate);
        }
        [outer, ref inner @ ..] => {
            for index in 0..outer.len {
                let to = &mut to[index * outer.to..];
                write_serial(to, &from[index * outer.from..], inner, accumulate);
            }
        }
    }
}

#[inline]
fn write_line<T: Real>(to: &mut [T], from: &[T], axis: Axis, accumulate: bool) {
    match axis {
        Axis { len, to: 1, from: 1 } if accumulate => {
            for (sum, &term) in to[..len].iter_mut().zip(from) {
                *sum += term;
            }
        }
        Axis { len, to: 1, from: 1 } => to[..len].copy_from_slice(&from[..len]),
        Axis { len, to: 1, from: 0 } if !accumulate => to[..len].fill(from[0]),
        _ => {
            for index in 0..axis.len {
                let value = from[index * axis.from];
                let place = &mut to[index * axis.to];
                *place = if accumulate { *place + value } else { value };
            }
        }
    }
}

fn write_transposed<T: Real>(to: &mut [T], from: &[T], rows: Axis, cols: Axis, accumulate: bool) {
    if !accumulate {
        return transpose((from, cols.from), (to, rows.to), cols.len, rows.len);
    }
    // A band at a time, so that it is still in the cache when it is added.
    const BAND_ROWS: usize = 16;
    let mut band = unfilled(BAND_ROWS.min(rows.len) * cols.len);
    for first in (0..rows.len).step_by(BAND_ROWS) {
        let count = BAND_ROWS.min(rows.len - first);
        transpose((&from[first..], cols.from), (&mut band, cols.len), cols.len, count);
        for (row, terms) in (first..first + count).zip(band.chunks(cols.len)) {
            write_line(&mut to[row * rows.to..], terms, Axis { from: 1, ..cols }, true);
        }
    }
}
