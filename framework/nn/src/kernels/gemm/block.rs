//! One thread's matrix product, blocked for the caches.
//!
//! A block of `b` is packed to stay in L2. Six rows of `a` at a time stay in L1 and meet each of its
//! panels in a tile of registers. Elements of `a` are broadcast from wherever they lie, so `a` is
//! packed only when its stride would make its cache lines evict each other.

use std::ops::Range;

use super::matrix::Matrix;
use super::{Start, pack, ranges};
use crate::kernels::buffer::{Aligned, prefetch};
use crate::kernels::simd::{Real, Simd, Span, Vector, compiled_for};

pub(crate) const TILE_ROWS: usize = 6;
const MAX_DEPTH: usize = 384;
pub(super) const PACKED_B_BYTES: usize = 192 << 10;
const KEPT_B_BYTES: usize = 320 << 10;
pub(super) const PACKED_A_ROWS: usize = 8 * TILE_ROWS;
const L1_BYTES: usize = 32 << 10;
const B_ROWS_AHEAD: usize = 8;

/// The top left of an output matrix that tasks share.
#[derive(Clone, Copy)]
pub(super) struct Target<T> {
    pub first: *mut T,
    pub stride: usize,
}

// SAFETY: a target is only an address; `multiply` makes its callers keep their writes apart.
unsafe impl<T: Send> Sync for Target<T> {}

impl<T> Target<T> {
    #[inline(always)]
    pub fn at(&self, row: usize, col: usize) -> Self {
        Self { first: self.first.wrapping_add(row * self.stride + col), stride: self.stride }
    }
}

/// A block of `b`: element (p, j) of panel `i` is at `first + i * panel_step + p * row_step + j`,
/// and each row of a panel can be read up to the end of its last vector.
#[derive(Clone, Copy)]
struct Panels<T> {
    first: *const T,
    panel_step: usize,
    row_step: usize,
    cols: usize,
}

/// Up to `TILE_ROWS` rows of `a`: element (i, p) is at `rows[i] + offsets[p]`. Entries from `len`
/// on repeat the last row.
#[derive(Clone, Copy)]
struct Strip<'a, T> {
    rows: [*const T; TILE_ROWS],
    len: usize,
    offsets: &'a [usize],
}

/// In place of the constant step between a strip's offsets: they must be looked up.
const LISTED: usize = 0;

/// The size of the packed block of `b`. A larger one is worth its slower reads only if many rows of
/// `a` are then fetched less often, and processors with 32 registers have the L2 for it.
fn packed_b_bytes<S: Simd>(rows: usize) -> usize {
    if S::REGISTER_COUNT >= 32 && rows > 128 { 512 << 10 } else { PACKED_B_BYTES }
}

/// As many vectors as leave room in the register file for a row of `b` and a broadcast.
const fn panel_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The columns of a panel.
#[inline(always)]
pub(super) fn panel_width<T: Real, S: Simd>(_: S) -> usize {
    panel_vectors::<S>() * Vector::<T, S>::LANES
}

/// Whether a task can keep all of `b` packed, and so take on any rows of `a` at no extra cost.
pub(super) fn can_keep<T: Real>(b: Matrix<T>, scratch: usize) -> bool {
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
    (a, b): (Matrix<T>, Matrix<T>),
    out: Target<T>,
    start: Start<T>,
    scratch: usize,
    shares: Option<&mut dyn Iterator<Item = Range<usize>>>,
) {
    let m = a.rows().len();
    let k = a.cols().len();
    let n = b.cols().len();
    let width = panel_width::<T, S>(s);
    let depth_blocks =
        k.div_ceil((scratch / 2 / size_of::<T>() / width.max(PACKED_A_ROWS)).clamp(1, MAX_DEPTH));
    let max_depth = k.div_ceil(depth_blocks);
    let column_blocks =
        (n * max_depth * size_of::<T>()).div_ceil((scratch / 2).clamp(1, packed_b_bytes::<S>(m)));
    let max_cols = n.div_ceil(column_blocks).next_multiple_of(width);
    let spreads_past_l1 = |stride: usize| stride * max_depth * size_of::<T>() > L1_BYTES;
    let b_in_place = b.rows().stride().filter(|&stride| {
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
    let mut offsets = Vec::with_capacity(max_depth);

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
                None => (b.data().as_ptr(), width, b_in_place.unwrap_or_default()),
            };
            let panels = Panels { first, panel_step, row_step, cols: cols.len() };
            offsets.clear();
            offsets.extend(
                (0..depth).map(|p| if packs_a { p * TILE_ROWS } else { a.cols().offset(p) }),
            );

            for row in (0..m).step_by(TILE_ROWS) {
                let len = TILE_ROWS.min(m - row);
                let mut rows = [a.data().as_ptr(); TILE_ROWS];
                if let Some(packed) = &mut packed_a {
                    let packed = packed.as_mut_slice();
                    if row % PACKED_A_ROWS == 0 {
                        pack::strips(a.row_range(row..m.min(row + PACKED_A_ROWS)), packed);
                    }
                    for (i, first) in rows.iter_mut().enumerate() {
                        *first = packed[row % PACKED_A_ROWS * depth + i.min(len - 1)..].as_ptr();
                    }
                } else {
                    for (i, first) in rows.iter_mut().enumerate() {
                        *first = first.wrapping_add(a.rows().offset(row + i.min(len - 1)));
                    }
                }
                let strip = Strip { rows, len, offsets: &offsets };
                let out = out.at(row, cols.start);
                // SAFETY: a `Matrix` is in bounds, the packed copies were just filled, and these
                // rows and columns are a part of the caller's output.
                unsafe {
                    match len {
                        ..=2 => sweep::<T, S, 2, LISTED>(s, &strip, &panels, out, start),
                        3..=4 => sweep::<T, S, 4, LISTED>(s, &strip, &panels, out, start),
                        TILE_ROWS if size_of::<T>() == 4 && packs_a => {
                            sweep::<T, S, TILE_ROWS, TILE_ROWS>(s, &strip, &panels, out, start)
                        }
                        _ if size_of::<T>() == 4 && a.cols().stride() == Some(1) => {
                            sweep::<T, S, TILE_ROWS, 1>(s, &strip, &panels, out, start)
                        }
                        _ => sweep::<T, S, TILE_ROWS, LISTED>(s, &strip, &panels, out, start),
                    }
                }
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
    out: Target<T>,
    start: Start<T>,
) {
    let m = a.rows().len();
    let depth = a.cols().len();
    let width = panel_width::<T, S>(s);
    let offsets: Vec<_> = (0..depth).collect();
    for col in (0..cols).step_by(width) {
        let first = packed[col * depth..][..width * depth].as_ptr();
        let panel = Panels { first, panel_step: 0, row_step: width, cols: width.min(cols - col) };
        let start = start.skip_columns(col);
        for row in (0..m).step_by(TILE_ROWS) {
            let len = TILE_ROWS.min(m - row);
            let first_of = |i: usize| a.data()[a.rows().offset(row + i.min(len - 1))..].as_ptr();
            let strip = Strip { rows: std::array::from_fn(first_of), len, offsets: &offsets };
            let out = out.at(row, col);
            // SAFETY: a `Matrix` is in bounds, and these rows and columns are a part of the output.
            unsafe {
                match len {
                    ..=2 => sweep::<T, S, 2, LISTED>(s, &strip, &panel, out, start),
                    3..=4 => sweep::<T, S, 4, LISTED>(s, &strip, &panel, out, start),
                    _ if size_of::<T>() == 4 => {
                        sweep::<T, S, TILE_ROWS, 1>(s, &strip, &panel, out, start)
                    }
                    _ => sweep::<T, S, TILE_ROWS, LISTED>(s, &strip, &panel, out, start),
                }
            }
        }
    }
}

/// Multiplies one strip with every panel. It is a function of its own so that the tile gets all the
/// registers.
///
/// # Safety
/// The operands are as their types describe, `STEP` is `LISTED` or the step of the offsets, and `out` has room for their product.
#[inline(never)]
unsafe fn sweep<T: Real, S: Simd, const ROWS: usize, const STEP: usize>(
    token: S,
    strip: &Strip<T>,
    panels: &Panels<T>,
    out: Target<T>,
    start: Start<T>,
) {
    let lanes = Vector::<T, S>::LANES;
    let width = panel_vectors::<S>() * lanes;
    compiled_for!(token, |s| {
        let mut col = 0;
        let mut first = panels.first;
        while col < panels.cols {
            let panel = Panels { first, cols: width.min(panels.cols - col), ..*panels };
            let out = out.at(0, col);
            let start = start.skip_columns(col);
            // SAFETY: the tile has exactly the vectors that this panel's columns need.
            unsafe {
                match panel.cols.div_ceil(lanes) {
                    1 => tile::<T, S, ROWS, 1, STEP>(s, strip, panel, out, start),
                    3 if panel_vectors::<S>() > 2 => {
                        tile::<T, S, ROWS, 3, STEP>(s, strip, panel, out, start)
                    }
                    4 if panel_vectors::<S>() > 2 => {
                        tile::<T, S, ROWS, 4, STEP>(s, strip, panel, out, start)
                    }
                    _ => tile::<T, S, ROWS, 2, STEP>(s, strip, panel, out, start),
                }
            }
            col += width;
            first = first.wrapping_add(panels.panel_step);
        }
    });
}

/// # Safety
/// As for `sweep`, with one panel whose columns end in its vector number `VECTORS`.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant ranges unroll, which keeps sums in registers"
)]
unsafe fn tile<T: Real, S: Simd, const ROWS: usize, const VECTORS: usize, const STEP: usize>(
    s: S,
    strip: &Strip<T>,
    panel: Panels<T>,
    out: Target<T>,
    start: Start<T>,
) {
    let lanes = Vector::<T, S>::LANES;
    let mut sums = [[Vector::<T, S>::zero(s); VECTORS]; ROWS];
    let mut rows = strip.rows;
    let mut b_row = panel.first;
    // The output is seldom in a cache, and a long sum leaves time to fetch it.
    if strip.offsets.len() >= 32 {
        for i in 0..ROWS {
            prefetch(out.at(i, 0).first, VECTORS * lanes + 1);
        }
    }
    macro_rules! add_terms {
        ($offset:expr) => {{
            let mut b = [Vector::zero(s); VECTORS];
            for v in 0..VECTORS {
                // SAFETY: a panel's rows can be read in whole vectors.
                b[v].1 = unsafe { b_row.add(v * lanes).cast::<T::Lanes<S>>().read_unaligned() };
            }
            for i in 0..ROWS {
                // SAFETY: every row of a strip has an element at each of its offsets.
                let a = Vector::splat(s, unsafe { *rows[i].add($offset) });
                for v in 0..VECTORS {
                    sums[i][v] = a.mul_add(b[v], sums[i][v]);
                }
            }
            // Only the widest tile reads its panel faster than the processor fetches ahead.
            if VECTORS == 4 {
                prefetch(b_row.wrapping_add(B_ROWS_AHEAD * VECTORS * lanes), VECTORS * lanes);
            }
            b_row = b_row.wrapping_add(panel.row_step);
        }};
    }
    // With few instructions to spare beside the arithmetic, even counting shows.
    let unrolled = if STEP == LISTED { 0 } else { strip.offsets.len() / 4 * 4 };
    if STEP == TILE_ROWS {
        rows = std::array::from_fn(|i| rows[0].wrapping_add(i));
    }
    for p in (0..unrolled).step_by(4) {
        add_terms!(p * STEP);
        add_terms!((p + 1) * STEP);
        add_terms!((p + 2) * STEP);
        add_terms!((p + 3) * STEP);
    }
    for &offset in &strip.offsets[unrolled..] {
        add_terms!(offset);
    }

    if panel.cols == VECTORS * lanes && strip.len == ROWS {
        // SAFETY: the caller gave us these rows and columns.
        unsafe { store(s, &sums, VECTORS * lanes, out, start) }
    } else {
        // A copy, so that only edge tiles spill their sums to memory.
        let sums = std::hint::black_box(sums);
        // SAFETY: as above.
        unsafe { store(s, &sums[..strip.len], panel.cols, out, start) }
    }
}

/// # Safety
/// `out` has `sums.len()` rows of `cols` columns.
#[inline(always)]
unsafe fn store<T: Real, S: Simd, const VECTORS: usize>(
    s: S,
    sums: &[[Vector<T, S>; VECTORS]],
    cols: usize,
    out: Target<T>,
    start: Start<T>,
) {
    let lanes = Vector::<T, S>::LANES;
    macro_rules! store_each {
        (|$at:ident, $row:ident, $sum:ident| $value:expr) => {
            for i in 0..sums.len() {
                // SAFETY: as the caller promised.
                let $row = unsafe { std::slice::from_raw_parts_mut(out.at(i, 0).first, cols) };
                for v in 0..VECTORS {
                    let $at = Span::new(s, v * lanes, lanes.min(cols - v * lanes));
                    let $sum = sums[i][v];
                    $at.store($row, $value);
                }
            }
        };
    }
    match start {
        Start::Zero => store_each!(|at, row, sum| sum),
        Start::Bias(bias) => store_each!(|at, row, sum| sum + at.load(bias)),
        Start::Output => store_each!(|at, row, sum| sum + at.load(row)),
    }
}
