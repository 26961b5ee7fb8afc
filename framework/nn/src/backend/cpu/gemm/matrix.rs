//! Views of matrices in slices.

use std::ops::Range;

use crate::backend::cpu::element::{Element, Values, with_values};
use crate::backend::cpu::simd::Real;

/// The offsets of the points of a four-dimensional grid, in order.
pub(crate) struct OffsetGrid {
    offsets: Vec<usize>,
    largest: usize,
    run: usize,
}

/// One axis of an [`OffsetGrid`]: `len` points that are `step` apart.
#[derive(Clone, Copy)]
pub(crate) struct GridAxis {
    pub len: usize,
    pub step: usize,
}

impl OffsetGrid {
    pub fn new(axes: [GridAxis; 4]) -> Self {
        let inner = axes[3];
        let mut offsets = Vec::from_iter((0..inner.len).map(|index| index * inner.step));
        for axis in axes[..3].iter().rev().filter(|axis| axis.len != 1) {
            let capacity = axis.len * offsets.len();
            let block = std::mem::replace(&mut offsets, Vec::with_capacity(capacity));
            for first in (0..axis.len).map(|index| index * axis.step) {
                offsets.extend(block.iter().map(|offset| first + offset));
            }
        }
        let reach = axes.map(|axis| axis.len.saturating_sub(1).saturating_mul(axis.step));
        let largest = reach.into_iter().fold(0, usize::saturating_add);
        Self { offsets, largest, run: if inner.step == 1 { inner.len } else { 1 } }
    }

    pub fn axis(&self) -> Axis<'_> {
        Axis::Listed(Offsets { all: &self.offsets, bound: self.largest, run: self.run })
    }
}

/// A part of an [`OffsetGrid`].
#[derive(Clone, Copy)]
pub(crate) struct Offsets<'a> {
    all: &'a [usize],
    bound: usize,
    /// The offsets come in runs of neighbours, each of which starts at a multiple of this.
    run: usize,
}

/// Where a matrix's rows, or its columns, lie in memory.
#[derive(Clone, Copy)]
pub(crate) enum Axis<'a> {
    Strided {
        len: usize,
        stride: usize,
    },
    /// An offset for each: this is how a convolution reads its patches without copying them.
    Listed(Offsets<'a>),
}

impl Axis<'_> {
    pub fn len(self) -> usize {
        match self {
            Self::Strided { len, .. } => len,
            Self::Listed(offsets) => offsets.all.len(),
        }
    }

    pub fn stride(self) -> Option<usize> {
        match self {
            Self::Strided { stride, .. } => Some(stride),
            Self::Listed(_) => None,
        }
    }

    pub fn is_contiguous(self) -> bool {
        self.len() == 1 || self.stride() == Some(1)
    }

    /// Whether each `count` offsets, from a multiple of that on, are those of neighbours.
    pub fn has_runs_of(self, count: usize) -> bool {
        self.is_contiguous()
            || matches!(self, Self::Listed(listed) if listed.run.is_multiple_of(count))
    }

    #[inline(always)]
    pub fn offset(self, index: usize) -> usize {
        match self {
            Self::Strided { stride, .. } => index * stride,
            Self::Listed(offsets) => offsets.all[index],
        }
    }

    /// Fills `to` with each `step`th of its offsets.
    #[inline(always)]
    pub fn write_offsets(self, step: usize, to: &mut [usize]) {
        match self {
            Self::Strided { stride, .. } => {
                for (index, offset) in to.iter_mut().enumerate() {
                    *offset = index * step * stride;
                }
            }
            Self::Listed(offsets) if step == 1 => to.copy_from_slice(offsets.all),
            Self::Listed(offsets) => {
                for (offset, listed) in to.iter_mut().zip(offsets.all.chunks(step)) {
                    *offset = listed[0];
                }
            }
        }
    }

    fn largest_offset(self) -> Option<usize> {
        match self {
            Self::Strided { len, stride } => len.checked_sub(1).map(|i| i.saturating_mul(stride)),
            Self::Listed(offsets) => (!offsets.all.is_empty()).then_some(offsets.bound),
        }
    }

    /// A part of the axis, and the offset at which that part starts.
    fn part(self, range: Range<usize>) -> (Self, usize) {
        assert!(range.start < range.end && range.end <= self.len());
        match self {
            Self::Strided { stride, .. } => {
                (Self::Strided { len: range.len(), stride }, range.start * stride)
            }
            // An axis of one counts as contiguous, and so must start at 0.
            Self::Listed(offsets) if range.len() == 1 => {
                (Self::Strided { len: 1, stride: 1 }, offsets.all[range.start])
            }
            Self::Listed(offsets) => {
                // The largest power of two that divides both, since vectors and words have such lengths.
                let run = 1 << (offsets.run | range.start).trailing_zeros().min(usize::BITS - 1);
                (Self::Listed(Offsets { all: &offsets.all[range], run, ..offsets }), 0)
            }
        }
    }
}

/// A view whose element (i, j) is at `rows.offset(i) + cols.offset(j)` of its values, always in bounds.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T: Real> {
    values: Values<'a, T>,
    rows: Axis<'a>,
    cols: Axis<'a>,
}

impl<'a, T: Real> Matrix<'a, T> {
    pub fn new(data: &'a [impl Element<Sum = T>], rows: Axis<'a>, cols: Axis<'a>) -> Self {
        if let (Some(row), Some(col)) = (rows.largest_offset(), cols.largest_offset()) {
            assert!(row.saturating_add(col) < data.len(), "matrix out of bounds");
        }
        Self { values: Element::values(data), rows, cols }
    }

    /// A matrix with contiguous rows that lie `stride` apart.
    pub fn with_stride(
        data: &'a [impl Element<Sum = T>],
        rows: usize,
        cols: usize,
        stride: usize,
    ) -> Self {
        Self::new(data, Axis::Strided { len: rows, stride }, Axis::Strided { len: cols, stride: 1 })
    }

    pub fn dense(data: &'a [impl Element<Sum = T>], rows: usize, cols: usize) -> Self {
        Self::with_stride(data, rows, cols, cols)
    }

    #[inline(always)]
    pub(super) fn values(&self) -> Values<'a, T> {
        self.values
    }

    /// Its values, if they need no widening.
    #[inline(always)]
    pub(super) fn sums(&self) -> Option<&'a [T]> {
        with_values!(self.values, |data| Element::as_sums(data))
    }

    /// The number of its values, up to the last that it has.
    pub(super) fn reach(&self) -> usize {
        let last = self.rows.largest_offset().zip(self.cols.largest_offset());
        last.map_or(0, |(row, col)| row + col + 1)
    }

    /// The same rows and columns of other `data`.
    pub(super) fn on(self, data: &'a [impl Element<Sum = T>]) -> Self {
        Self::new(data, self.rows, self.cols)
    }

    /// Whether neither its rows nor its columns lie side by side, as is so of a convolution's patches.
    pub(super) fn is_scattered(&self) -> bool {
        !self.rows.is_contiguous() && !self.cols.is_contiguous()
    }

    /// Whether its rows are pairs of bf16 as they lie.
    pub(super) fn has_pairs(&self) -> bool {
        self.sums().is_none() && self.cols.has_runs_of(2) && self.cols.len().is_multiple_of(2)
    }

    pub fn rows(&self) -> Axis<'a> {
        self.rows
    }

    pub fn cols(&self) -> Axis<'a> {
        self.cols
    }

    /// The rows, the terms and the columns of its product with `right`.
    #[inline(always)]
    pub(super) fn sizes_with(self, right: Matrix<T>) -> [usize; 3] {
        [self.rows.len(), self.cols.len(), right.cols.len()]
    }

    pub fn t(self) -> Self {
        Self { rows: self.cols, cols: self.rows, ..self }
    }

    /// The rows in `range`, which must not be empty.
    pub fn row_range(self, range: Range<usize>) -> Self {
        let (rows, skip) = self.rows.part(range);
        let values = with_values!(self.values, |data| Element::values(&data[skip..]));
        Self { values, rows, cols: self.cols }
    }

    /// The columns in `range`, which must not be empty.
    pub fn col_range(self, range: Range<usize>) -> Self {
        self.t().row_range(range).t()
    }
}
