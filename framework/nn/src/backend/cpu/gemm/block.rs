//! One thread's matrix product, blocked for the caches.
//!
//! A block of `b` is packed to stay in L2. Six rows of `a` at a time stay in L1 and meet each of its
//! panels in a tile of registers.

use std::ops::Range;

use super::arithmetic::{Arithmetic, Lanes};
use super::band::{BAND_ROWS, Bands, spreads_past_l1};
use super::matrix::Matrix;
use super::tile::{Output, Panels, TILE_ROWS, multiply_band, panel_width};
use super::{Start, pack, ranges};
use crate::backend::cpu::Simd;
use crate::backend::cpu::buffer::Aligned;
use crate::backend::cpu::simd::Real;

/// In words.
const MAX_DEPTH: usize = 384;
pub(super) const PACKED_B_BYTES: usize = 192 << 10;
const KEPT_B_BYTES: usize = 320 << 10;

/// The size of the packed block of `b`. A larger one is worth its slower reads only if many rows of
/// `a` are then fetched less often, and processors with 32 registers have the L2 for it.
fn packed_b_bytes<S: Simd>(rows: usize) -> usize {
    if S::REGISTER_COUNT >= 32 && rows > 128 { 512 << 10 } else { PACKED_B_BYTES }
}

/// Whether a task can keep all of `b` packed, and so take on any rows of `a` at no extra cost.
pub(super) fn can_keep<T: Real, A: Arithmetic>(_: A, b: Matrix<T>, scratch: usize) -> bool {
    b.rows().len().div_ceil(A::TERMS) * b.cols().len().next_multiple_of(64) * size_of::<T>()
        <= KEPT_B_BYTES.min(scratch / 2)
}

/// Writes `start + a · b` to `out`, with packed copies of about `scratch` bytes at most. Given
/// `shares`, it writes only the rows that it claims there.
///
/// # Safety
/// No dimension is zero, a bias has a value for every column, and the caller alone may write those
/// rows of the `a.rows() × b.cols()` matrix at `out`.
#[inline(always)]
pub(super) unsafe fn multiply<T: Real, A: Arithmetic>(
    unit: A,
    (a, b): (Matrix<T>, Matrix<T>),
    out: Output<T>,
    start: Start<T>,
    scratch: usize,
    shares: Option<&mut dyn Iterator<Item = Range<usize>>>,
) {
    let [m, k, n] = a.sizes_with(b);
    let words = k.div_ceil(A::TERMS);
    let width = panel_width::<T, _>(unit.simd(), n);
    let depth_blocks =
        words.div_ceil((scratch / 2 / size_of::<T>() / width.max(BAND_ROWS)).clamp(1, MAX_DEPTH));
    let max_depth = words.div_ceil(depth_blocks);
    let block_bytes = (scratch / 2).clamp(1, packed_b_bytes::<A::Simd>(m));
    let column_blocks = (n * max_depth * size_of::<T>()).div_ceil(block_bytes);
    let max_cols = n.div_ceil(column_blocks).next_multiple_of(width);
    let b_in_place = b.rows().stride().zip(b.sums()).filter(|&(stride, data)| {
        let lanes = Lanes::<T, A>::LANES;
        let is_whole_vectors = unit.is_exact() && b.cols().stride() == Some(1) && n % lanes == 0;
        // The allocator does not align, and a vector that straddles two lines of L2 is slow to read.
        let is_aligned =
            stride % lanes == 0 && data.as_ptr().addr().is_multiple_of(lanes * size_of::<T>());
        let is_quick = stride <= 2 * width && (is_aligned || m <= BAND_ROWS);
        is_whole_vectors && (m <= TILE_ROWS || is_quick || !spreads_past_l1::<T>(stride, max_depth))
    });
    let keeps_b = shares.is_some();
    let packed_len = if keeps_b { words * n.next_multiple_of(width) } else { max_depth * max_cols };
    let mut packed_b = b_in_place.is_none().then(|| Aligned::new(packed_len));
    let mut bands = Bands::new(unit, a, max_depth, n > width);

    let mut all = std::iter::once(0..m);
    for (turn, own) in shares.unwrap_or(&mut all).enumerate() {
        let a = a.row_range(own.clone());
        let blocks = ranges(n, column_blocks, width).flat_map(|cols| {
            ranges(words, depth_blocks, 1).map(move |depth| (cols.clone(), depth))
        });
        for (cols, depth) in blocks {
            let terms = depth.start * A::TERMS..k.min(depth.end * A::TERMS);
            let b = b.row_range(terms.clone()).col_range(cols.clone());
            let (first, panel_step, row_step) = match (&mut packed_b, b.sums().zip(b_in_place)) {
                (Some(packed), _) => {
                    let kept_at =
                        cols.start * words + depth.start * cols.len().next_multiple_of(width);
                    let packed = &mut packed.as_mut_slice()[if keeps_b { kept_at } else { 0 }..];
                    if turn == 0 {
                        pack::panels(unit, b, width, packed);
                    }
                    (packed.as_ptr(), width * depth.len(), width)
                }
                (None, Some((data, (stride, _)))) => (data.as_ptr(), width, stride),
                (None, None) => unreachable!("`b` is packed or read in place"),
            };
            let panels = Panels { first, panel_step, row_step, cols: cols.len() };
            let out = out.at(own.start, cols.start);
            let start =
                if depth.start == 0 { start.skip_columns(cols.start) } else { Start::Output };
            // SAFETY: the panels were just filled, and these rows and columns are a part of the caller's output.
            unsafe { multiply_panels(unit, a.col_range(terms), &mut bands, &panels, out, start) }
        }
    }
}

/// Writes `start + a · panels` to `out`.
///
/// # Safety
/// `bands` was made for `a`, the panels are as deep as that, and `out` has room for their product.
#[inline(always)]
unsafe fn multiply_panels<T: Real, A: Arithmetic>(
    unit: A,
    a: Matrix<T>,
    bands: &mut Bands<T>,
    panels: &Panels<T>,
    out: Output<T>,
    start: Start<T>,
) {
    let m = a.rows().len();
    bands.start(unit, a.cols());
    for top in (0..m).step_by(BAND_ROWS) {
        let band = bands.of(unit, a.row_range(top..m.min(top + BAND_ROWS)));
        // SAFETY: a `Matrix` is in bounds, and a band's copy was just filled.
        unsafe { multiply_band(unit, band, panels, out.at(top, 0), start) }
    }
}
