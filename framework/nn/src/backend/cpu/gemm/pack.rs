//! Copies of operands, as words in the order that the tile kernel reads them.

use super::arithmetic::{Arithmetic, Lanes, using};
use super::matrix::Matrix;
use super::tile::TILE_ROWS;
use crate::backend::cpu::buffer::{prefetch, unfilled};
use crate::backend::cpu::element::{Element, Values, with_values};
use crate::backend::cpu::simd::{MAX_LANES, Real, Span};
use crate::backend::cpu::transpose::transpose;

const ROWS_AHEAD: usize = 8;

/// Lays `b` out as panels of `width` columns, which is a number of whole vectors. A panel has a row for each word
/// of the depth. Zeros complete the last vector, and the last word.
#[inline(never)]
pub(super) fn panels<T: Real, A: Arithmetic>(
    unit: A,
    b: Matrix<T>,
    width: usize,
    packed: &mut [T],
) {
    if b.cols().has_runs_of(Lanes::<T, A>::LANES) {
        with_values!(b.values(), |data| using!(unit, from_rows(unit, b, data, width, packed)))
    } else if b.rows().is_contiguous() {
        from_columns(unit, b, width, packed)
    } else {
        with_values!(b.values(), |data| using!(unit, gathered(unit, b, data, width, packed)))
    }
}

#[inline(always)]
fn from_rows<T: Real, A: Arithmetic, E: Element<Sum = T>>(
    unit: A,
    b: Matrix<T>,
    data: &[E],
    width: usize,
    packed: &mut [T],
) {
    let (s, lanes) = (unit.simd(), Lanes::<T, A>::LANES);
    let (k, n) = (b.rows().len(), b.cols().len());
    let depth = k.div_ceil(A::TERMS);
    // Where each vector of a row lies, and where its words go in the first row of the panels.
    let mut places = Vec::with_capacity(n.div_ceil(lanes));
    for (panel, left) in (0..n).step_by(width).enumerate() {
        let cols = (left..n.min(left + width)).step_by(lanes);
        places.extend(cols.map(|col| (b.cols().offset(col), panel * depth * width + col - left)));
    }
    let (whole, partial) = places.split_at(n / lanes);
    let row = |term: usize| &data[b.rows().offset(term.min(k - 1))..];
    for word in 0..depth {
        let (term, to) = (word * A::TERMS, &mut packed[word * width..]);
        let (first, second) = (row(term), row(term + A::TERMS - 1));
        // The processor does not foresee jumps from row to row.
        let ahead = [row(term + ROWS_AHEAD), row(term + ROWS_AHEAD + 1)];
        macro_rules! copy_words {
            ($places:expr, $len:expr, |$at:ident| $second:expr) => {
                for &(from, place) in $places {
                    let $at = Span::new(s, from, $len);
                    for row in &ahead[..A::TERMS] {
                        $at.prefetch(row, 0);
                    }
                    let words = match A::TERMS == 1 && E::as_sums(data).is_none() {
                        true => $at.load(first),
                        false => unit.interleave($at.load(first), $second),
                    };
                    Span::new(s, place, lanes).store(to, words);
                }
            };
        }
        if term + A::TERMS <= k {
            copy_words!(whole, lanes, |at| at.load(second));
            copy_words!(partial, n % lanes, |at| at.load(second));
        } else {
            copy_words!(whole, lanes, |at| at.zero());
            copy_words!(partial, n % lanes, |at| at.zero());
        }
    }
}

fn from_columns<T: Real, A: Arithmetic>(unit: A, b: Matrix<T>, width: usize, packed: &mut [T]) {
    let (depth, n) = (b.rows().len().div_ceil(A::TERMS), b.cols().len());
    if !n.is_multiple_of(Lanes::<T, A>::LANES) {
        packed[n / width * width * depth..n.next_multiple_of(width) * depth].fill(T::zero());
    }
    let in_place = words_in_place(unit, b.t());
    let stride = line_stride(depth);
    let mut copy = unfilled(if in_place.is_some() { 0 } else { MAX_LANES * stride });
    for (left, panel) in (0..n).step_by(width).zip(packed.chunks_mut(width * depth)) {
        let cols = width.min(n - left);
        if let Some((words, stride)) = in_place {
            transpose((&words[left * stride..], stride), (panel, width), cols, depth);
            continue;
        }
        // So few columns at a time that their words stay in L1.
        for first in (0..cols).step_by(MAX_LANES) {
            let count = MAX_LANES.min(cols - first);
            lines(unit, b.t().row_range(left + first..left + first + count), &mut copy);
            transpose((&copy, stride), (&mut panel[first..], width), count, depth);
        }
    }
}

/// The contiguous rows of `matrix` and their stride, if they are words as they lie.
fn words_in_place<T: Real, A: Arithmetic>(unit: A, matrix: Matrix<'_, T>) -> Option<(&[T], usize)> {
    let stride = matrix.rows().stride()?;
    match matrix.values() {
        Values::Wide(words) if unit.is_exact() => Some((words, stride)),
        Values::Narrow(terms)
            if A::TERMS == 2 && matrix.has_pairs() && stride.is_multiple_of(2) =>
        {
            Some((bytemuck::try_cast_slice(&terms[..matrix.reach()]).ok()?, stride / 2))
        }
        _ => None,
    }
}

#[inline(always)]
fn gathered<T: Real, A: Arithmetic>(
    unit: A,
    b: Matrix<T>,
    data: &[impl Element<Sum = T>],
    width: usize,
    packed: &mut [T],
) {
    let (s, lanes) = (unit.simd(), Lanes::<T, A>::LANES);
    let (k, n) = (b.rows().len(), b.cols().len());
    let columns: Vec<_> = (0..n).map(|j| b.cols().offset(j)).collect();
    let mut terms = vec![T::zero(); 2 * width];
    let panels = packed.chunks_mut(width * k.div_ceil(A::TERMS));
    for (columns, panel) in columns.chunks(width).zip(panels) {
        for (word, to) in panel.chunks_exact_mut(width).enumerate() {
            terms.fill(T::zero());
            for (term, row) in (word * A::TERMS..k).zip(terms.chunks_mut(width)).take(A::TERMS) {
                let from = &data[b.rows().offset(term)..];
                for (to, &column) in row.iter_mut().zip(columns) {
                    *to = from[column].widen();
                }
            }
            for at in (0..width).step_by(lanes).map(|col| Span::new(s, col, lanes)) {
                at.store(to, unit.interleave(at.load(&terms), at.shift(width).load(&terms)));
            }
        }
    }
}

/// The distance between the rows that [`lines`] makes of this many words. An odd number of cache lines spreads
/// them over the sets of the cache.
pub(super) fn line_stride(words: usize) -> usize {
    (words.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

/// Makes words of the contiguous rows of `matrix`, which then lie [`line_stride`] apart.
#[inline(never)]
pub(super) fn lines<T: Real, A: Arithmetic>(unit: A, matrix: Matrix<T>, packed: &mut [T]) {
    let (rows, len) = (matrix.rows(), matrix.cols().len());
    let (words, lanes) = (len.div_ceil(A::TERMS), Lanes::<T, A>::LANES);
    let packed = packed.chunks_exact_mut(line_stride(words)).take(rows.len());
    with_values!(matrix.values(), |data| using!(
        unit,
        for (row, to) in packed.enumerate() {
            let line = &data[rows.offset(row)..][..len];
            let ahead = data.as_ptr().wrapping_add(rows.offset((row + 2).min(rows.len() - 1)));
            for first in (0..words).step_by(lanes) {
                prefetch(ahead.wrapping_add(first * A::TERMS), lanes * A::TERMS);
                Span::new(unit.simd(), first, lanes).store(to, unit.words(line, first));
            }
        }
    ));
}

/// Lays `m` rows of words out as strips of `TILE_ROWS` rows, each `depth × TILE_ROWS`. The `depth` columns of the
/// words are contiguous, and lie `stride` apart.
#[inline(always)]
pub(super) fn strips<T: Real>(
    (words, stride): (&[T], usize),
    m: usize,
    depth: usize,
    packed: &mut [T],
) {
    let packed = &mut packed.as_chunks_mut::<TILE_ROWS>().0[..m.div_ceil(TILE_ROWS) * depth];
    for p in 0..depth {
        // They may straddle a further line.
        prefetch(words.as_ptr().wrapping_add((p + ROWS_AHEAD) * stride), m + 15);
        let (whole, rest) = words[p * stride..][..m].as_chunks::<TILE_ROWS>();
        for (to, values) in packed[p..].iter_mut().step_by(depth).zip(whole) {
            *to = *values;
        }
        if !rest.is_empty() {
            packed[whole.len() * depth + p][..rest.len()].copy_from_slice(rest);
        }
    }
}
