//! The changes of basis, between squares of pixels or taps and the 16 points that are multiplied.

#![allow(
    clippy::needless_range_loop,
    reason = "constant ranges unroll, which keeps a tile in registers"
)]

use std::ops::Range;

use crate::backend::cpu::{Aligned, MAX_LANES};
use crate::ops::prelude::cpu::*;

/// The points along one side of a transformed tile.
const SIDE: usize = 4;

pub(super) const POINTS: usize = SIDE * SIDE;

pub(super) type Square<V, const N: usize> = [[V; N]; N];

/// A linear map along one axis, which is applied to both axes of a square.
pub(super) trait Transform<const FROM: usize, const TO: usize> {
    fn line<T: Real, S: Simd>(line: [Vector<T, S>; FROM]) -> [Vector<T, S>; TO];

    #[inline(always)]
    fn square<T: Real, S: Simd>(
        s: S,
        from: Square<Vector<T, S>, FROM>,
    ) -> Square<Vector<T, S>, TO> {
        let mut columns = [[Vector::zero(s); FROM]; TO];
        for row in 0..FROM {
            let line = Self::line(from[row]);
            for col in 0..TO {
                columns[col][row] = line[col];
            }
        }
        let mut to = [[Vector::zero(s); TO]; TO];
        for col in 0..TO {
            let line = Self::line(columns[col]);
            for row in 0..TO {
                to[row][col] = line[row];
            }
        }
        to
    }
}

/// Bᵀ in the paper.
pub(super) struct Input;

impl Transform<4, SIDE> for Input {
    #[inline(always)]
    fn line<T: Real, S: Simd>([a, b, c, d]: [Vector<T, S>; 4]) -> [Vector<T, S>; SIDE] {
        [a - c, b + c, c - b, b - d]
    }
}

/// G in the paper.
pub(super) struct Filter;

impl Transform<3, SIDE> for Filter {
    #[inline(always)]
    fn line<T: Real, S: Simd>([a, b, c]: [Vector<T, S>; 3]) -> [Vector<T, S>; SIDE] {
        [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]
    }
}

/// Aᵀ in the paper.
pub(super) struct Output;

impl Transform<SIDE, 2> for Output {
    #[inline(always)]
    fn line<T: Real, S: Simd>([a, b, c, d]: [Vector<T, S>; SIDE]) -> [Vector<T, S>; 2] {
        [a + b + c, b - c - d]
    }
}

/// The transpose of [`Output`].
pub(super) struct OutputGradient;

impl Transform<2, SIDE> for OutputGradient {
    #[inline(always)]
    fn line<T: Real, S: Simd>([a, b]: [Vector<T, S>; 2]) -> [Vector<T, S>; SIDE] {
        [a, a + b, a - b, -b]
    }
}

/// The transpose of [`Filter`].
pub(super) struct FilterGradient;

impl Transform<SIDE, 3> for FilterGradient {
    #[inline(always)]
    fn line<T: Real, S: Simd>([a, b, c, d]: [Vector<T, S>; SIDE]) -> [Vector<T, S>; 3] {
        let middle = (b + c) * 0.5;
        [a + middle, (b - c) * 0.5, middle + d]
    }
}

/// A matrix for each point, with a row for each tile or filter and a column for each channel.
pub(super) struct Planes<T> {
    values: Aligned<T>,
    /// From one point's matrix to the next.
    step: usize,
    rows: usize,
    channels: usize,
}

impl<T: Real> Planes<T> {
    /// Unfilled.
    pub fn new(rows: usize, channels: usize) -> Self {
        // An odd number of cache lines, so that a tile's points do not compete for one set of the cache.
        let step = ((rows * channels).div_ceil(MAX_LANES) | 1) * MAX_LANES;
        Self { values: Aligned::new(POINTS * step), step, rows, channels }
    }

    /// Reuses the memory for matrices that are no larger than the first.
    pub fn reshape(&mut self, rows: usize, channels: usize) {
        assert!(rows * channels <= self.step);
        self.rows = rows;
        self.channels = channels;
    }

    pub fn at(&self, point: usize) -> &[T] {
        &self.values.as_slice()[point * self.step..][..self.rows * self.channels]
    }

    pub fn at_mut(&mut self, point: usize) -> &mut [T] {
        &mut self.values.as_mut_slice()[point * self.step..][..self.rows * self.channels]
    }

    pub fn matrix(&self, point: usize) -> Matrix<'_, T> {
        Matrix::dense(self.at(point), self.rows, self.channels)
    }

    /// Transforms a square whose elements have a value for each channel, and makes that the `columns` of the `row`.
    #[inline(always)]
    pub fn write_row<X: Transform<N, SIDE>, S: Simd, const N: usize>(
        &mut self,
        s: S,
        row: usize,
        columns: Range<usize>,
        square: Square<&[impl Element<Sum = T>], N>,
    ) {
        let Self { step, channels, .. } = *self;
        let values = &mut self.values.as_mut_slice()[row * channels + columns.start..];
        spans!(s, T, columns.len(), |at| {
            let mut from = [[Vector::zero(s); N]; N];
            for i in 0..N {
                for j in 0..N {
                    from[i][j] = at.load(square[i][j]);
                }
            }
            let points = X::square(s, from);
            for point in 0..POINTS {
                at.shift(point * step).store(values, points[point / SIDE][point % SIDE]);
            }
        });
    }

    /// Transforms the `row` back, adds `bias`, and writes each element that has one of `places` in `to`.
    #[inline(always)]
    pub fn read_row<X: Transform<SIDE, N>, S: Simd, const N: usize>(
        &self,
        s: S,
        row: usize,
        bias: &[T],
        places: Square<Option<usize>, N>,
        to: &mut [T],
    ) {
        let channels = self.channels;
        let values = &self.values.as_slice()[row * channels..];
        spans!(s, T, channels, |at| {
            let mut points = [[Vector::zero(s); SIDE]; SIDE];
            for point in 0..POINTS {
                points[point / SIDE][point % SIDE] = at.shift(point * self.step).load(values);
            }
            let square = X::square(s, points);
            let bias = at.load(bias);
            for i in 0..N {
                for j in 0..N {
                    if let Some(place) = places[i][j] {
                        at.shift(place).store(to, square[i][j] + bias);
                    }
                }
            }
        });
    }
}
