//! The innermost part of a matrix product, which sums a tile of the output in registers.

use super::Start;
use super::arithmetic::{Arithmetic, Lanes, using};
use crate::backend::cpu::buffer::prefetch;
use crate::backend::cpu::simd::{Real, Span, Vector};
use crate::backend::cpu::{Simd, compiled_for, spans};

pub(crate) const TILE_ROWS: usize = 6;
const B_ROWS_AHEAD: usize = 8;
const STRIPS_AHEAD: usize = 2;

/// The top left of an output matrix that tasks share.
#[derive(Clone, Copy)]
pub(super) struct Output<T> {
    pub first: *mut T,
    pub stride: usize,
}

// SAFETY: it is only an address; `multiply` makes its callers keep their writes apart.
unsafe impl<T: Send> Sync for Output<T> {}

impl<T> Output<T> {
    #[inline(always)]
    pub fn at(&self, row: usize, col: usize) -> Self {
        Self { first: self.first.wrapping_add(row * self.stride + col), stride: self.stride }
    }
}

/// A block of `b`: word (p, j) of panel `i` is at `first + i * panel_step + p * row_step + j`,
/// and each row of a panel can be read up to the end of its last vector.
#[derive(Clone, Copy)]
pub(super) struct Panels<T> {
    pub first: *const T,
    pub panel_step: usize,
    pub row_step: usize,
    pub cols: usize,
}

/// Some rows of `a`: word (i, p) is `rows[i] + offsets[p]` terms after `first`.
#[derive(Clone, Copy)]
pub(super) struct Band<'a, T> {
    pub first: *const T,
    pub rows: &'a [usize],
    pub offsets: &'a [usize],
    /// The words from one offset to the next, or [`LISTED`]. It is `TILE_ROWS` only for packed strips.
    pub step: usize,
}

/// Up to `TILE_ROWS` rows of a band: word (i, p) is `offsets[p]` terms after `rows[i]`. Entries from `len`
/// on repeat the last row.
#[derive(Clone, Copy)]
struct Strip<'a, T> {
    rows: [*const T; TILE_ROWS],
    len: usize,
    offsets: &'a [usize],
}

/// In place of the constant step between a strip's offsets: they must be looked up.
pub(super) const LISTED: usize = 0;

/// As many vectors as leave room in the register file for a row of `b` and a broadcast.
const fn panel_vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// The columns of a panel of a matrix with `cols` of them. One that is narrower than a tile is packed
/// without gaps, which would waste sets of the cache.
#[inline(always)]
pub(super) fn panel_width<T: Real, S: Simd>(_: S, cols: usize) -> usize {
    let lanes = Vector::<T, S>::LANES;
    panel_vectors::<S>().min(cols.div_ceil(lanes)) * lanes
}

/// Multiplies a band's whole strips with every panel, and then its remaining rows.
///
/// # Safety
/// The operands are as their types describe, and `out` has room for their product.
#[inline(always)]
pub(super) unsafe fn multiply_band<T: Real, A: Arithmetic>(
    unit: A,
    band: Band<T>,
    panels: &Panels<T>,
    out: Output<T>,
    start: Start<T>,
) {
    let (whole, rest) = band.rows.split_at(band.rows.len() / TILE_ROWS * TILE_ROWS);
    let rest_out = out.at(whole.len(), 0);
    let whole = &Band { rows: whole, ..band };
    let rest = &Band { rows: rest, ..band };
    // SAFETY: as the caller promised.
    unsafe {
        match band.step {
            // Products in f64 only check gradients, which does not repay compiling more variants.
            _ if const { size_of::<T>() != 4 } => {
                sweep::<T, A, TILE_ROWS, LISTED>(unit, whole, panels, out, start)
            }
            TILE_ROWS => sweep::<T, A, TILE_ROWS, TILE_ROWS>(unit, whole, panels, out, start),
            1 => sweep::<T, A, TILE_ROWS, 1>(unit, whole, panels, out, start),
            _ => sweep::<T, A, TILE_ROWS, LISTED>(unit, whole, panels, out, start),
        }
        match rest.rows.len() {
            0 => {}
            1..=2 => sweep::<T, A, 2, LISTED>(unit, rest, panels, rest_out, start),
            3..=4 => sweep::<T, A, 4, LISTED>(unit, rest, panels, rest_out, start),
            _ => sweep::<T, A, TILE_ROWS, LISTED>(unit, rest, panels, rest_out, start),
        }
    }
}

/// Multiplies each strip of `ROWS` rows with every panel. It is a function of its own so that the tile
/// gets all the registers.
///
/// # Safety
/// As for `multiply_band`.
#[inline(never)]
unsafe fn sweep<T: Real, A: Arithmetic, const ROWS: usize, const STEP: usize>(
    unit: A,
    band: &Band<T>,
    panels: &Panels<T>,
    out: Output<T>,
    start: Start<T>,
) {
    // SAFETY: as the caller promised.
    using!(unit, unsafe { strips::<T, A, ROWS, STEP>(unit, *band, *panels, out, start) });
}

/// The body of `sweep`, with copies of what its closure captures, which would be read again after each
/// store.
///
/// # Safety
/// As for `sweep`.
#[inline(always)]
unsafe fn strips<T: Real, A: Arithmetic, const ROWS: usize, const STEP: usize>(
    unit: A,
    band: Band<T>,
    panels: Panels<T>,
    mut out: Output<T>,
    start: Start<T>,
) {
    let lanes = Lanes::<T, A>::LANES;
    let width = panel_vectors::<A::Simd>() * lanes;
    for rows in band.rows.chunks(ROWS) {
        let mut strip =
            Strip { rows: [band.first; TILE_ROWS], len: rows.len(), offsets: band.offsets };
        let mut offset = 0;
        for (i, first) in strip.rows.iter_mut().enumerate() {
            offset = rows.get(i).copied().unwrap_or(offset);
            *first = first.wrapping_byte_add(offset * size_of::<T>() / A::TERMS);
        }
        let mut col = 0;
        let mut first = panels.first;
        while col < panels.cols {
            let panel = Panels { first, cols: width.min(panels.cols - col), ..panels };
            let out = out.at(0, col);
            let start = start.skip_columns(col);
            // SAFETY: the tile has exactly the vectors that this panel's columns need.
            unsafe {
                match panel.cols.div_ceil(lanes) {
                    1 => tile::<T, A, ROWS, 1, STEP>(unit, &strip, panel, out, start),
                    3 if const { panel_vectors::<A::Simd>() > 2 } => {
                        tile::<T, A, ROWS, 3, STEP>(unit, &strip, panel, out, start)
                    }
                    4 if const { panel_vectors::<A::Simd>() > 2 } => {
                        tile::<T, A, ROWS, 4, STEP>(unit, &strip, panel, out, start)
                    }
                    _ => tile::<T, A, ROWS, 2, STEP>(unit, &strip, panel, out, start),
                }
            }
            col += width;
            first = first.wrapping_add(panels.panel_step);
        }
        out = out.at(ROWS, 0);
    }
}

/// # Safety
/// As for `sweep`, with one panel whose columns end in its vector number `VECTORS`.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant ranges unroll, which keeps sums in registers"
)]
unsafe fn tile<
    T: Real,
    A: Arithmetic,
    const ROWS: usize,
    const VECTORS: usize,
    const STEP: usize,
>(
    unit: A,
    strip: &Strip<T>,
    panel: Panels<T>,
    out: Output<T>,
    start: Start<T>,
) {
    let (s, lanes) = (unit.simd(), Lanes::<T, A>::LANES);
    let mut sums = [[Lanes::<T, A>::zero(s); VECTORS]; ROWS];
    let mut rows = strip.rows;
    let mut b_row = panel.first;
    // The output is seldom in a cache. A long sum leaves time to fetch its own, and a short one that of
    // a later strip.
    let ahead = if strip.offsets.len() >= 32 { 0 } else { STRIPS_AHEAD * ROWS };
    for i in 0..ROWS {
        prefetch(out.at(ahead + i, 0).first, VECTORS * lanes + 1);
    }
    macro_rules! add_terms {
        ($offset:expr) => {{
            let mut b = [Vector::zero(s); VECTORS];
            for v in 0..VECTORS {
                let vector = b_row.wrapping_add(v * lanes).cast::<T::Lanes<A::Simd>>();
                // SAFETY: a panel's rows can be read in whole vectors.
                b[v].1 = unsafe { vector.read_unaligned() };
            }
            for i in 0..ROWS {
                // SAFETY: every row of a strip has a word at each of its offsets.
                let a = unsafe {
                    rows[i].byte_add($offset * (size_of::<T>() / A::TERMS)).read_unaligned()
                };
                for v in 0..VECTORS {
                    sums[i][v] = unit.add_products(Vector::splat(s, a), b[v], sums[i][v]);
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
        add_terms!(p * STEP * A::TERMS);
        add_terms!((p + 1) * STEP * A::TERMS);
        add_terms!((p + 2) * STEP * A::TERMS);
        add_terms!((p + 3) * STEP * A::TERMS);
    }
    for &offset in &strip.offsets[unrolled..] {
        add_terms!(offset);
    }

    if panel.cols == VECTORS * lanes && strip.len == ROWS {
        // SAFETY: the caller gave us these rows and columns.
        return unsafe { store(s, &sums, out, start) };
    }
    // A copy, so that only edge tiles spill their sums to memory.
    let mut spilled = [[Lanes::<T, A>::zero(s).1; VECTORS]; ROWS];
    for i in 0..ROWS {
        for v in 0..VECTORS {
            spilled[i][v] = sums[i][v].1;
        }
    }
    let spilled = bytemuck::cast_slice(spilled[..strip.len].as_flattened());
    // SAFETY: as above.
    unsafe { store_edge(s, spilled, VECTORS * lanes, panel.cols, out, start) }
}

/// # Safety
/// `out` has room for a whole tile.
#[inline(always)]
unsafe fn store<T: Real, S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: &[[Vector<T, S>; VECTORS]; ROWS],
    out: Output<T>,
    start: Start<T>,
) {
    let lanes = Vector::<T, S>::LANES;
    let cols = VECTORS * lanes;
    macro_rules! store_each {
        (|$at:ident, $row:ident, $sum:ident| $value:expr) => {
            for i in 0..ROWS {
                // SAFETY: as the caller promised.
                let $row = unsafe { std::slice::from_raw_parts_mut(out.at(i, 0).first, cols) };
                for v in 0..VECTORS {
                    let $at = Span::new(s, v * lanes, lanes);
                    let $sum = sums[i][v];
                    $at.store($row, $value);
                }
            }
        };
    }
    match start {
        Start::Zero => store_each!(|at, row, sum| sum),
        Start::Bias(bias) => {
            let bias = &bias[..cols];
            store_each!(|at, row, sum| sum + at.load(bias))
        }
        Start::Output => store_each!(|at, row, sum| sum + at.load(row)),
    }
}

/// Stores the first `cols` of each row of `sums`, whose rows are `width` long. All shapes of tile share it.
///
/// # Safety
/// `out` has as many rows, of `cols` columns.
#[inline(never)]
unsafe fn store_edge<T: Real, S: Simd>(
    token: S,
    sums: &[T],
    width: usize,
    cols: usize,
    out: Output<T>,
    start: Start<T>,
) {
    compiled_for!(token, |s| for (i, sums) in sums.chunks(width).enumerate() {
        // SAFETY: as the caller promised.
        let row = unsafe { std::slice::from_raw_parts_mut(out.at(i, 0).first, cols) };
        spans!(s, T, cols, |at| match start {
            Start::Zero => at.store(row, at.load(sums)),
            Start::Bias(bias) => at.store(row, at.load(sums) + at.load(bias)),
            Start::Output => at.add_to(row, at.load(sums)),
        });
    });
}
