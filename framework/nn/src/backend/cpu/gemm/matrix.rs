//! Views of matrices in slices.

use std::ops::Range;

use crate::backend::cpu::element::Element;

/// The offsets of the points of a three-dimensional grid, in order.
pub(crate) struct OffsetGrid {
    offsets: Vec<usize>,
    largest: usize,
}

/// One axis of an [`OffsetGrid`]: `len` points that are `step` apart.
#[derive(Clone, Copy)]
pub(crate) struct GridAxis {
    pub len: usize,
    pub step: usize,
}

impl OffsetGrid {
    pub fn new(axes @ [outer, middle, inner]: [GridAxis; 3]) -> Self {
        let mut plane_offsets = Vec::with_capacity(middle.len * inner.len);
        for j in 0..middle.len {
            plane_offsets.extend((0..inner.len).map(|k| j * middle.step + k * inner.step));
        }
        let mut offsets = Vec::with_capacity(outer.len * plane_offsets.len());
        for first in (0..outer.len).map(|i| i * outer.step) {
            offsets.extend(plane_offsets.iter().map(|offset| first + offset));
        }
        let reach = axes.map(|axis| axis.len.saturating_sub(1).saturating_mul(axis.step));
        Self { offsets, largest: reach.into_iter().fold(0, usize::saturating_add) }
    }

    pub fn axis(&self) -> Axis<'_> {
        Axis::Listed(Offsets { all: &self.offsets, bound: self.largest })
    }
}

/// A part of an [`OffsetGrid`].
#[derive(Clone, Copy)]
pub(crate) struct Offsets<'a> {
    all: &'a [usize],
    bound: usize,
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

    #[inline(always)]
    pub fn offset(self, index: usize) -> usize {
        match self {
            Self::Strided { stride, .. } => index * stride,
            Self::Listed(offsets) => offsets.all[index],
        }
    }

    /// Writes all its offsets to `to`, which has its length.
    #[inline(always)]
    pub fn write_offsets(self, to: &mut [usize]) {
        match self {
            Self::Strided { stride, .. } => {
                for (index, offset) in to.iter_mut().enumerate() {
                    *offset = index * stride;
                }
            }
            Self::Listed(offsets) => to.copy_from_slice(offsets.all),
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
            Self::Listed(offsets) => {
                (Self::Listed(Offsets { all: &offsets.all[range], ..offsets }), 0)
            }
        }
    }
}

/// A view whose element (i, j) is `data[rows.offset(i) + cols.offset(j)]`, always in bounds.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    data: &'a [T],
    rows: Axis<'a>,
    cols: Axis<'a>,
}

impl<'a, T: Copy> Matrix<'a, T> {
    pub fn new(data: &'a [T], rows: Axis<'a>, cols: Axis<'a>) -> Self {
        if let (Some(row), Some(col)) = (rows.largest_offset(), cols.largest_offset()) {
            assert!(row.saturating_add(col) < data.len(), "matrix out of bounds");
        }
        Self { data, rows, cols }
    }

    /// A matrix with contiguous rows that lie `stride` apart.
    pub fn with_stride(data: &'a [T], rows: usize, cols: usize, stride: usize) -> Self {
        Self::new(data, Axis::Strided { len: rows, stride }, Axis::Strided { len: cols, stride: 1 })
    }

    pub fn dense(data: &'a [T], rows: usize, cols: usize) -> Self {
        Self::with_stride(data, rows, cols, cols)
    }

    pub fn data(&self) -> &'a [T] {
        self.data
    }

    /// Its data, up to the last element that it has.
    pub(super) fn reach(&self) -> &'a [T] {
        let last = self.rows.largest_offset().zip(self.cols.largest_offset());
        &self.data[..last.map_or(0, |(row, col)| row + col + 1)]
    }

    /// The same rows and columns of other `data`.
    pub(super) fn on<U: Copy>(self, data: &'a [U]) -> Matrix<'a, U> {
        Matrix::new(data, self.rows, self.cols)
    }

    /// The same matrix, if it needs no widening.
    #[inline(always)]
    pub(super) fn as_sums(self) -> Option<Matrix<'a, T::Sum>>
    where
        T: Element,
    {
        Some(Matrix { data: T::as_sums(self.data)?, rows: self.rows, cols: self.cols })
    }

    pub fn rows(&self) -> Axis<'a> {
        self.rows
    }

    pub fn cols(&self) -> Axis<'a> {
        self.cols
    }

    /// The rows, the terms and the columns of its product with `right`.
    #[inline(always)]
    pub(super) fn sizes_with<U>(self, right: Matrix<U>) -> [usize; 3] {
        [self.rows.len(), self.cols.len(), right.cols.len()]
    }

    pub fn t(self) -> Self {
        Self { data: self.data, rows: self.cols, cols: self.rows }
    }

    /// The rows in `range`, which must not be empty.
    pub fn row_range(self, range: Range<usize>) -> Self {
        let (rows, skip) = self.rows.part(range);
        Self { data: &self.data[skip..], rows, cols: self.cols }
    }

    /// The columns in `range`, which must not be empty.
    pub fn col_range(self, range: Range<usize>) -> Self {
        self.t().row_range(range).t()
    }
}
