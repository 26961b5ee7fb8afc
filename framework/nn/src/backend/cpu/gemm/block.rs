//! One thread's matrix product, blocked for the caches.
//!
//! A block of `b` is packed to stay in L2. Six rows of `a` at a time stay in L1 and meet each of its
//! panels in a tile of registers. Elements of `a` are broadcast from wherever they lie, so `a` is
//! packed only when its stride would make its cache lines evict each other.

use std::ops::Range;

use super::matrix::{Axis, Matrix};
use super::tile::{Band, LISTED, Output, Panels, TILE_ROWS, multiply_band, panel_width};
use super::{Start, pack, ranges};
use crate::backend::cpu::Simd;
use crate::backend::cpu::buffer::Aligned;
use crate::backend::cpu::element::Element;
use crate::backend::cpu::simd::{Real, Vector};

const MAX_DEPTH: usize = 384;
pub(super) const PACKED_B_BYTES: usize = 192 << 10;
const KEPT_B_BYTES: usize = 320 << 10;
pub(super) const PACKED_A_ROWS: usize = 8 * TILE_ROWS;
const L1_BYTES: usize = 32 << 10;

/// The size of the packed block of `b`. A larger one is worth its slower reads only if many rows of
/// `a` are then fetched less often, and processors with 32 registers have the L2 for it.
fn packed_b_bytes<S: Simd>(rows: usize) -> usize {
    if S::REGISTER_COUNT >= 32 && rows > 128 { 512 << 10 } else { PACKED_B_BYTES }
}

/// Whether a task can keep all of `b` packed, and so take on any rows of `a` at no extra cost.
pub(super) fn can_keep<T: Real>(b: Matrix<impl Element<Sum = T>>, scratch: usize) -> bool {
    b.rows().len() * b.cols().len().next_multiple_of(64) * size_of::<T>()
        <= KEPT_B_BYTES.min(scratch / 2)
}

/// Writes `start + a · b` to `out`, with packed copies of about `scratch` bytes at most. Given
/// `shares`, it writes only the rows that it claims there.
///
/// # Safety
/// No dimension is zero, a bias has a value for every column, and the caller alone may write those
/// rows of the `a.rows() × b.cols()` matrix at `out`.
#[inline(always)]
pub(super) unsafe fn multiply<T: Real, S: Simd>(
    s: S,
    (a, b): (Matrix<T>, Matrix<impl Element<Sum = T>>),
    out: Output<T>,
    start: Start<T>,
    scratch: usize,
    shares: Option<&mut dyn Iterator<Item = Range<usize>>>,
) {
    let [m, k, n] = a.sizes_with(b);
    let width = panel_width::<T, S>(s, n);
    let depth_blocks =
        k.div_ceil((scratch / 2 / size_of::<T>() / width.max(PACKED_A_ROWS)).clamp(1, MAX_DEPTH));
    let max_depth = k.div_ceil(depth_blocks);
    let column_blocks =
        (n * max_depth * size_of::<T>()).div_ceil((scratch / 2).clamp(1, packed_b_bytes::<S>(m)));
    let max_cols = n.div_ceil(column_blocks).next_multiple_of(width);
    let spreads_past_l1 = |stride: usize| stride * max_depth * size_of::<T>() > L1_BYTES;
    let b_in_place = b.rows().stride().filter(|&stride| {
        let Some(b) = b.as_sums() else { return false };
        let lanes = Vector::<T, S>::LANES;
        let is_whole_vectors = b.cols().stride() == Some(1) && n % lanes == 0;
        // The allocator does not align, and a vector that straddles two lines of L2 is slow to read.
        let is_aligned =
            stride % lanes == 0 && b.data().as_ptr().addr().is_multiple_of(lanes * size_of::<T>());
        let is_quick = stride <= 2 * width && (is_aligned || m <= PACKED_A_ROWS);
        is_whole_vectors && (m <= TILE_ROWS || is_quick || !spreads_past_l1(stride))
    });
    let packs_a =
        n > width && a.rows().stride() == Some(1) && a.cols().stride().is_some_and(spreads_past_l1);
    let keeps_b = shares.is_some();
    let packed_len = if keeps_b { k * n.next_multiple_of(width) } else { max_depth * max_cols };
    let mut packed_b = b_in_place.is_none().then(|| Aligned::new(packed_len));
    let mut packed_a = packs_a.then(|| Aligned::new(max_depth * PACKED_A_ROWS));
    let mut offsets = vec![0; max_depth];
    let step = match a.cols().stride() {
        _ if packs_a => TILE_ROWS,
        Some(1) => 1,
        _ => LISTED,
    };

    let mut all = std::iter::once(0..m);
    for (turn, own) in shares.unwrap_or(&mut all).enumerate() {
        let a = a.row_range(own.clone());
        let out = out.at(own.start, 0);
        let m = own.len();
        let blocks = ranges(n, column_blocks, width)
            .flat_map(|cols| ranges(k, depth_blocks, 1).map(move |depth| (cols.clone(), depth)));
        for (cols, depth) in blocks {
            let start =
                if depth.start == 0 { start.skip_columns(cols.start) } else { Start::Output };
            let kept_at = if keeps_b {
                cols.start * k + depth.start * cols.len().next_multiple_of(width)
            } else {
                0
            };
            let a = a.col_range(depth.clone());
            let b = b.row_range(depth.clone());
            let b = b.col_range(cols.clone());
            let depth = depth.len();
            let (first, panel_step, row_step) = match &mut packed_b {
                Some(packed) => {
                    let packed = &mut packed.as_mut_slice()[kept_at..];
                    if turn == 0 {
                        pack::panels(s, b, width, packed);
                    }
                    (packed.as_ptr(), width * depth, width)
                }
                None => (b.data().as_ptr().cast(), width, b_in_place.unwrap_or_default()),
            };
            let panels = Panels { first, panel_step, row_step, cols: cols.len() };
            let offsets = &mut offsets[..depth];
            let columns =
                if packs_a { Axis::Strided { len: depth, stride: step } } else { a.cols() };
            columns.write_offsets(offsets);

            for top in (0..m).step_by(PACKED_A_ROWS) {
                let a = a.row_range(top..m.min(top + PACKED_A_ROWS));
                let mut rows = [0; PACKED_A_ROWS];
                let rows = &mut rows[..a.rows().len()];
                let first = if let Some(packed) = &mut packed_a {
                    pack::strips(a, packed.as_mut_slice());
                    for (i, offset) in rows.iter_mut().enumerate() {
                        *offset = i / TILE_ROWS * TILE_ROWS * depth + i % TILE_ROWS;
                    }
                    packed.as_slice().as_ptr()
                } else {
                    a.rows().write_offsets(rows);
                    a.data().as_ptr()
                };
                let band = Band { first, rows, offsets };
                // SAFETY: a `Matrix` is in bounds, the packed copies were just filled, and these
                // rows and columns are a part of the caller's output.
                unsafe { multiply_band(s, band, step, &panels, out.at(top, cols.start), start) }
            }
        }
    }
}

/// [`multiply`] for a few contiguous rows of `a`, and a `b` that is packed whole. Each panel meets all
/// of the rows while it is in L1.
///
/// # Safety
/// As for `multiply`. `packed` has the panels of a matrix with `cols` columns, for this instruction set.
#[inline(always)]
pub(super) unsafe fn multiply_packed<T: Real, S: Simd>(
    s: S,
    a: Matrix<T>,
    packed: &[T],
    cols: usize,
    out: Output<T>,
    start: Start<T>,
) {
    let depth = a.cols().len();
    let width = panel_width::<T, S>(s, cols);
    let offsets: Vec<_> = (0..depth).collect();
    let mut rows = vec![0; a.rows().len()];
    a.rows().write_offsets(&mut rows);
    let band = Band { first: a.data().as_ptr(), rows: &rows, offsets: &offsets };
    for col in (0..cols).step_by(width) {
        let first = packed[col * depth..][..width * depth].as_ptr();
        let panel = Panels { first, panel_step: 0, row_step: width, cols: width.min(cols - col) };
        // SAFETY: a `Matrix` is in bounds, and these columns are a part of the output.
        unsafe { multiply_band(s, band, 1, &panel, out.at(0, col), start.skip_columns(col)) }
    }
}
