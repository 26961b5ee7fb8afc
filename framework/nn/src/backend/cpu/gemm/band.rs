//! The left operand of a product, a band of rows at a time.
//!
//! Its words are broadcast from wherever they lie. So it is copied only if its elements are not words, or if
//! its stride would make its cache lines evict each other.

use super::arithmetic::Arithmetic;
use super::matrix::{Axis, Matrix};
use super::pack;
use super::tile::{Band, LISTED, TILE_ROWS};
use crate::backend::cpu::buffer::Aligned;
use crate::backend::cpu::element::with_values;
use crate::backend::cpu::simd::Real;

pub(super) const BAND_ROWS: usize = 8 * TILE_ROWS;
const L1_BYTES: usize = 32 << 10;

/// Whether `depth` rows or columns that lie `stride` apart reach further than the first cache.
pub(super) fn spreads_past_l1<T>(stride: usize, depth: usize) -> bool {
    stride * depth * size_of::<T>() > L1_BYTES
}

/// Where the words of a band are read from.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    InPlace,
    /// A copy that lies row by row.
    Rows,
    /// One that lies column by column.
    Columns,
    /// One in which each strip of a tile's rows lies column by column.
    Strips,
}

/// The room for one band, which the next one reuses.
pub(super) struct Bands<T> {
    source: Source,
    copy: Option<Aligned<T>>,
    rows: [usize; BAND_ROWS],
    offsets: Vec<usize>,
}

impl<T: Real> Bands<T> {
    /// For parts of `a` that are at most `depth` words deep. A band `is_reread` if it meets several panels.
    ///
    /// A [scattered](Matrix::is_scattered) `a` must consist of words.
    #[inline(always)]
    pub fn new<A: Arithmetic>(unit: A, a: Matrix<T>, depth: usize, is_reread: bool) -> Self {
        let has_words = match A::TERMS {
            1 => a.sums().is_some() && (unit.is_exact() || a.is_scattered()),
            _ => a.has_pairs(),
        };
        assert!(has_words || !a.is_scattered());
        let is_spread = a.cols().stride().is_some_and(|stride| spreads_past_l1::<T>(stride, depth));
        let source = match has_words {
            true if is_reread && is_spread && a.rows().stride() == Some(1) => Source::Strips,
            true => Source::InPlace,
            false if a.cols().is_contiguous() => Source::Rows,
            false => Source::Columns,
        };
        let len = pack::line_stride(depth) * BAND_ROWS;
        let copy = (source != Source::InPlace).then(|| Aligned::new(len));
        Self { source, copy, rows: [0; BAND_ROWS], offsets: vec![0; depth] }
    }

    /// Prepares for bands with these `columns`.
    #[inline(always)]
    pub fn start<A: Arithmetic>(&mut self, _: A, columns: Axis) {
        let len = columns.len();
        let columns = match self.source {
            Source::InPlace => columns,
            Source::Rows => Axis::Strided { len, stride: 1 },
            Source::Columns => Axis::Strided { len, stride: BAND_ROWS },
            Source::Strips => Axis::Strided { len, stride: TILE_ROWS },
        };
        columns.write_offsets(A::TERMS, &mut self.offsets[..len.div_ceil(A::TERMS)]);
    }

    /// The words of `a`, which has at most [`BAND_ROWS`] rows, and the columns that were last [started](Self::start).
    #[inline(always)]
    pub fn of<A: Arithmetic>(&mut self, unit: A, a: Matrix<T>) -> Band<'_, T> {
        let (m, depth) = (a.rows().len(), a.cols().len().div_ceil(A::TERMS));
        let (rows, offsets) = (&mut self.rows[..m], &self.offsets[..depth]);
        let Some(copy) = self.copy.as_mut().map(Aligned::as_mut_slice) else {
            a.rows().write_offsets(1, rows);
            let first = with_values!(a.values(), |data| data.as_ptr().cast());
            let step = if a.cols().stride() == Some(1) { 1 } else { LISTED };
            return Band { first, rows, offsets, step };
        };
        let mut place_rows = |word_of: &dyn Fn(usize) -> usize| {
            rows.iter_mut().enumerate().for_each(|(i, offset)| *offset = word_of(i) * A::TERMS)
        };
        let step = match (self.source, a.sums().zip(a.cols().stride())) {
            (Source::Strips, Some(words)) => {
                pack::strips(words, m, depth, copy);
                place_rows(&|i| i / TILE_ROWS * TILE_ROWS * depth + i % TILE_ROWS);
                TILE_ROWS
            }
            (Source::Rows, _) => {
                pack::lines(unit, a, copy);
                place_rows(&|i| i * pack::line_stride(depth));
                1
            }
            _ => {
                pack::panels(unit, a.t(), BAND_ROWS, copy);
                place_rows(&|i| i);
                LISTED
            }
        };
        Band { first: copy.as_ptr(), rows, offsets, step }
    }
}
