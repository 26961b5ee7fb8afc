//! Products of a few rows with a large matrix whose terms are contiguous, as in generating text.
//!
//! Memory is the limit there. So the large matrix is read once, in the format that it is held in, and nothing of
//! it is packed.

use super::arithmetic::{Arithmetic, Lanes, Terms, arithmetic, using};
use super::matrix::Matrix;
use super::{Start, pack};
use crate::backend::cpu::Simd;
use crate::backend::cpu::buffer::{Aligned, prefetch, unfilled};
use crate::backend::cpu::element::Element;
use crate::backend::cpu::simd::{Span, Vector};
use crate::runtime::parallel;

/// With more rows on the left, packing repays itself.
pub(crate) const FEW_ROWS: usize = 8;

/// The terms that are decoded at a time, and that share a scale in a quantized matrix.
pub(crate) const BLOCK_LEN: usize = 32;

/// How far ahead of the arithmetic the matrix is fetched, at least.
const BYTES_AHEAD: usize = 4096;

/// A format that a matrix is held in.
pub(crate) trait Format: Copy + Sync {
    type Stored: Copy + Sync;
    type Decoded: Element;

    /// The stored items of a block.
    const ITEMS: usize;

    /// The numbers of one block. A format with an item for each number may get fewer items, and then adds zeros.
    fn decode(block: &[Self::Stored]) -> [Self::Decoded; BLOCK_LEN];
}

impl<E: Element> Format for E {
    type Stored = E;
    type Decoded = E;

    const ITEMS: usize = BLOCK_LEN;

    #[inline(always)]
    fn decode(block: &[E]) -> [E; BLOCK_LEN] {
        let mut numbers = [E::zero(); BLOCK_LEN];
        numbers[..block.len()].copy_from_slice(block);
        numbers
    }
}

/// `count` rows of `len` items, which lie `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, F: Format> {
    pub items: &'a [F::Stored],
    pub count: usize,
    pub len: usize,
    pub stride: usize,
}

impl<'a, E: Element> Rows<'a, E> {
    pub fn plain(items: &'a [E], count: usize, len: usize, stride: usize) -> Self {
        Self { items, count, len, stride }
    }
}

type Sum<F> = <<F as Format>::Decoded as Element>::Sum;

/// Writes `start + a · rowsᵀ` to `out`, whose rows lie `stride` apart. `a` has from 1 to [`FEW_ROWS`] contiguous rows.
pub(crate) fn dots<F: Format>(
    a: Matrix<Sum<F>>,
    rows: Rows<F>,
    (out, stride): (&mut [Sum<F>], usize),
    start: Start<Sum<F>>,
) {
    let m = a.rows().len();
    assert!((1..=FEW_ROWS).contains(&m) && a.cols().is_contiguous());
    assert_eq!(a.cols().len().div_ceil(BLOCK_LEN), rows.len.div_ceil(F::ITEMS));
    let mut by_row = unfilled(rows.count * m);
    let per_task = parallel::items_per_task(rows.count, a.cols().len() / 4).next_multiple_of(4);
    let terms = Terms::current::<Sum<F>>();
    parallel::for_each_part(by_row.chunks_mut(per_task * m).enumerate(), |(task, sums)| {
        let items = &rows.items[task * per_task * rows.stride..];
        let rows = Rows::<F> { items, count: sums.len() / m, ..rows };
        arithmetic!(Sum<F>, terms, |unit| part(unit, a, rows, sums));
    });
    for (i, out) in out.chunks_mut(stride).take(m).enumerate() {
        for (j, (to, sums)) in out.iter_mut().zip(by_row.chunks_exact(m)).enumerate() {
            *to = match start {
                Start::Zero => sums[i],
                Start::Bias(bias) => sums[i] + bias[j],
                Start::Output => sums[i] + *to,
            };
        }
    }
}

/// Writes the `sums` of each of the `rows` with all rows of `a`.
#[inline(always)]
fn part<A: Arithmetic, F: Format>(unit: A, a: Matrix<Sum<F>>, rows: Rows<F>, sums: &mut [Sum<F>]) {
    let (m, block_words) = (a.rows().len(), BLOCK_LEN / A::TERMS);
    let stride = pack::line_stride(a.cols().len().div_ceil(A::TERMS));
    let mut lines = Aligned::new(m * stride);
    lines.as_mut_slice().fill(num_traits::zero());
    pack::lines(unit, a, lines.as_mut_slice());
    // The rows of a tile take turns block by block, with zeros for those that `a` lacks.
    let height = if m == 1 { 1 } else { m.next_multiple_of(4) };
    let blocks = rows.len.div_ceil(F::ITEMS);
    let mut left = Aligned::new(blocks * height * block_words);
    left.as_mut_slice().fill(num_traits::zero());
    for (i, line) in lines.as_slice().chunks_exact(stride).take(m).enumerate() {
        for (block, words) in line.chunks(block_words).take(blocks).enumerate() {
            let to = &mut left.as_mut_slice()[(block * height + i) * block_words..];
            to[..words.len()].copy_from_slice(words);
        }
    }
    let left = left.as_slice();
    match height {
        1 => sweep::<A, F, 1, 4>(unit, left, rows, sums),
        4 if const { A::Simd::REGISTER_COUNT >= 32 } => sweep::<A, F, 4, 4>(unit, left, rows, sums),
        4 => sweep::<A, F, 4, 2>(unit, left, rows, sums),
        _ if const { A::Simd::REGISTER_COUNT >= 32 } => sweep::<A, F, 8, 2>(unit, left, rows, sums),
        _ => sweep::<A, F, 8, 1>(unit, left, rows, sums),
    }
}

/// Multiplies `HEIGHT` rows on the `left` with the `rows`, `COUNT` of those at a time.
#[inline(never)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant ranges unroll, which keeps sums in registers"
)]
fn sweep<A: Arithmetic, F: Format, const HEIGHT: usize, const COUNT: usize>(
    unit: A,
    left: &[Sum<F>],
    rows: Rows<F>,
    sums: &mut [Sum<F>],
) {
    let m = sums.len() / rows.count;
    let group_bytes = (COUNT * rows.stride * size_of::<F::Stored>()).max(1);
    let ahead = BYTES_AHEAD.next_multiple_of(group_bytes);
    using!(
        unit,
        for (group, sums) in sums.chunks_mut(COUNT * m).enumerate() {
            let (s, lanes) = (unit.simd(), Lanes::<Sum<F>, A>::LANES);
            let block_words = BLOCK_LEN / A::TERMS;
            let mut lines = [&rows.items[..0]; COUNT];
            for j in 0..COUNT {
                // The last group repeats its last row.
                let row = (group * COUNT + j).min(rows.count - 1);
                lines[j] = &rows.items[row * rows.stride..][..rows.len];
            }
            let mut totals = [[Vector::zero(s); HEIGHT]; COUNT];
            macro_rules! add_block {
                ($block:expr, $items:expr) => {{
                    let left = &left[$block * HEIGHT * block_words..][..HEIGHT * block_words];
                    let mut numbers = [[num_traits::zero(); BLOCK_LEN]; COUNT];
                    for j in 0..COUNT {
                        let items = &lines[j][$block * F::ITEMS..][..$items];
                        prefetch(items.as_ptr().wrapping_byte_add(ahead), F::ITEMS);
                        numbers[j] = F::decode(items);
                    }
                    for vector in 0..block_words / lanes {
                        let mut right = [Vector::zero(s); COUNT];
                        for j in 0..COUNT {
                            right[j] = unit.words(&numbers[j], vector * lanes);
                        }
                        for i in 0..HEIGHT {
                            let a =
                                Span::new(s, i * block_words + vector * lanes, lanes).load(left);
                            for j in 0..COUNT {
                                totals[j][i] = unit.add_products(a, right[j], totals[j][i]);
                            }
                        }
                    }
                }};
            }
            let whole = rows.len / F::ITEMS;
            for block in 0..whole {
                add_block!(block, F::ITEMS);
            }
            if const { F::ITEMS == BLOCK_LEN } && rows.len > whole * F::ITEMS {
                add_block!(whole, rows.len - whole * F::ITEMS);
            }
            let mut results = [[num_traits::zero(); HEIGHT]; COUNT];
            for j in 0..COUNT {
                for i in 0..HEIGHT {
                    results[j][i] = totals[j][i].sum();
                }
            }
            for (sums, results) in sums.chunks_mut(m).zip(&results) {
                sums.iter_mut().zip(results).for_each(|(sum, result)| *sum = *result);
            }
        }
    );
}
