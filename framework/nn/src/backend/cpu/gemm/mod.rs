//! Matrix multiplication.
//!
//! The `gemm` crate cannot run on our threads, add a bias, or read a convolution's patches in
//! place, and at the sizes of a training step those decide the speed. This file spreads a product
//! over threads; `block` computes each thread's part.

#![allow(unsafe_code)]

mod arithmetic;
mod band;
mod block;
pub(super) mod dots;
mod matrix;
mod pack;
mod packed;
mod pairs;
mod stack;
mod tile;
mod tiny;

use std::ops::Range;

use bytemuck::Pod;

use self::arithmetic::{Terms, arithmetic};
use self::band::BAND_ROWS;
use self::dots::{BLOCK_LEN, FEW_ROWS, Rows, dots};
use self::pairs::Instructions;
use self::tile::Output;
use super::buffer::unfilled;
use super::element::{Element, with_values};
use super::elementwise;
use super::simd::{MAX_LANES, Real};
use super::transpose::transpose;
use crate::runtime::context::{Context, Footprint};
use crate::runtime::parallel::{self, Shares};
use crate::runtime::{Precision, Rounding, precision};

pub(crate) use matrix::{GridAxis, Matrix, OffsetGrid};
pub(crate) use packed::Packed;
pub(crate) use stack::Stack;
pub(crate) use tile::TILE_ROWS;

/// Multiply-adds that take as long as one elementwise operation.
pub(crate) const FMAS_PER_OPERATION: usize = 8;

/// A transposed product is made this many columns at a time, to keep its buffer small.
const TRANSPOSED_COLS: usize = 2048;

/// What the product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a, T> {
    Zero,
    /// One value for each column.
    Bias(&'a [T]),
    /// What the output already holds.
    Output,
}

impl<'a, T> Start<'a, T> {
    pub fn accumulating(accumulate: bool) -> Self {
        if accumulate { Self::Output } else { Self::Zero }
    }

    pub fn bias(bias: Option<&'a [T]>) -> Self {
        bias.map_or(Self::Zero, Self::Bias)
    }

    /// For generic code that has found its `T` to be `U`.
    pub fn cast<U: Pod>(self) -> Start<'a, U>
    where
        T: Pod,
    {
        match self {
            Self::Zero => Start::Zero,
            Self::Bias(bias) => Start::Bias(bytemuck::cast_slice(bias)),
            Self::Output => Start::Output,
        }
    }

    pub fn skip_columns(self, columns: usize) -> Self {
        match self {
            Self::Bias(bias) => Self::Bias(&bias[columns..]),
            other => other,
        }
    }
}

/// What a product of (m, k) by (k, n) takes.
pub(crate) fn product_footprint<T>([m, k, n]: [usize; 3]) -> Footprint {
    let scratch_bytes = block::PACKED_B_BYTES.min(k * n * size_of::<T>());
    Footprint { cost: m * k * n / FMAS_PER_OPERATION, scratch_bytes, saved_bytes: 0 }
}

/// An emulated IPU has rules for its scratch memory and its partial sums, which only [`gemm`] follows.
pub(crate) fn has_ipu_rules() -> bool {
    let settings = Context::kernels();
    let has_half_partials = settings.precision.is_some_and(|precision| precision.half_partials);
    has_half_partials || settings.scratch_limit.is_some()
}

/// Whether this thread's products multiply pairs of bf16, at twice the speed of f32.
pub(crate) fn multiplies_pairs<T: Real>() -> bool {
    Terms::current::<T>() == Terms::Paired && Instructions::current().is_some()
}

/// Writes `start + a · b` to `out`, whose rows lie `stride` apart. In mixed precision, `a` and `b` are rounded to
/// bf16 as they are read.
pub(crate) fn gemm<T: Real>(
    a: Matrix<T>,
    b: Matrix<T>,
    (out, stride): (&mut [T], usize),
    start: Start<T>,
) {
    let is_narrow = a.sums().is_none();
    let terms = if is_narrow && b.sums().is_none() { Terms::Paired } else { Terms::current::<T>() };
    let has_words = match terms {
        Terms::Paired => a.has_pairs() && Instructions::current().is_some(),
        _ => !is_narrow,
    };
    if has_words || !a.is_scattered() {
        return multiply(Product { a, b, out, stride, start, terms });
    }
    // Patches overlap, so it is quicker to make words of the image than of each patch.
    let mut words = with_values!(a.values(), |data| elementwise::copy(&data[..a.reach()]));
    let terms = if terms == Terms::Exact { terms } else { Terms::Rounded };
    if terms == Terms::Rounded && !is_narrow {
        elementwise::transform(&mut words, |value| T::Narrow::nearest(value).widen());
    }
    multiply(Product { a: a.on(&words), b, out, stride, start, terms });
}

/// The arguments of [`gemm`]. If `a` is scattered, it consists of words.
struct Product<'a, T: Real> {
    a: Matrix<'a, T>,
    b: Matrix<'a, T>,
    out: &'a mut [T],
    stride: usize,
    start: Start<'a, T>,
    terms: Terms,
}

/// `a · b` as a new dense matrix.
fn new_product<T: Real>(a: Matrix<T>, b: Matrix<T>, terms: Terms) -> Vec<T> {
    let stride = b.cols().len();
    let mut out = unfilled(a.rows().len() * stride);
    multiply(Product { a, b, out: &mut out, stride, start: Start::Zero, terms });
    out
}

fn multiply<T: Real>(product: Product<T>) {
    let Product { a, b, ref out, stride, start, .. } = product;
    let [m, k, n] = a.sizes_with(b);
    assert_eq!(k, b.rows().len());
    if m == 0 || n == 0 {
        return;
    }
    assert!(n <= stride && (m - 1) * stride + n <= out.len());
    assert!(!matches!(start, Start::Bias(bias) if bias.len() < n));
    let cost = (m * n).saturating_mul(k) / FMAS_PER_OPERATION;
    let tasks = parallel::task_count(cost);
    let settings = Context::kernels();
    let scratch = settings.scratch_limit.unwrap_or(usize::MAX);
    let partials =
        settings.precision.filter(|precision| precision.half_partials && size_of::<T>() == 4);

    if k == 0 {
        for row in product.out.chunks_mut(stride).take(m) {
            match start {
                Start::Zero => row[..n].fill(T::zero()),
                Start::Bias(bias) => row[..n].copy_from_slice(&bias[..n]),
                Start::Output => {}
            }
        }
    } else if let Some(Precision { rounding, .. }) = partials {
        sum_in_half(product, rounding);
    } else if let Some(b_stride) = b.cols().stride().filter(|_| is_quicker_as_dots(a, b)) {
        with_values!(b.values(), |items| {
            dots(a, Rows::plain(items, n, k, b_stride), (product.out, stride), start)
        });
    } else if is_quicker_transposed(a, b, start, scratch) {
        multiply_transposed(product);
    } else if tasks > 1
        && k >= tasks * m.max(n).max(128)
        && 2 * tasks * m * n * size_of::<T>() <= scratch
    {
        split_depth(product, tasks);
    } else {
        split_output(product, tasks, scratch);
    }
}

/// Whether `a` has so few rows that a column-major `b` is best read once where it lies.
fn is_quicker_as_dots<T: Real>(a: Matrix<T>, b: Matrix<T>) -> bool {
    let [m, k, _] = a.sizes_with(b);
    m <= FEW_ROWS && k >= BLOCK_LEN * m && a.cols().is_contiguous() && b.rows().is_contiguous()
}

/// Whether `b` is column-major, and so much larger than `a` that packing it would take a good part
/// of the time: a linear layer's weight beside a small batch. The rows of `a` must fill whole vectors.
fn is_quicker_transposed<T: Real>(
    a: Matrix<T>,
    b: Matrix<T>,
    start: Start<T>,
    scratch: usize,
) -> bool {
    let [m, k, n] = a.sizes_with(b);
    b.rows().stride() == Some(1)
        && b.cols().stride().is_some_and(|stride| stride > 1)
        && a.cols().stride() == Some(1)
        && a.rows().stride().is_some()
        && m.is_multiple_of(MAX_LANES)
        && m <= 64
        && n >= 2 * m
        && k >= 256
        && !matches!(start, Start::Output)
        && 2 * m * n.min(TRANSPOSED_COLS) * size_of::<T>() <= scratch
}

/// Computes bᵀ · aᵀ, which reads `b` in place, and transposes that into `out`.
fn multiply_transposed<T: Real>(Product { a, b, out, stride, start, terms }: Product<T>) {
    let [m, _, n] = a.sizes_with(b);
    for cols in ranges(n, n.div_ceil(TRANSPOSED_COLS), MAX_LANES) {
        let transposed = new_product(b.col_range(cols.clone()).t(), a.t(), terms);
        let run = m.div_ceil(parallel::task_count(transposed.len())).next_multiple_of(MAX_LANES);
        let parts = out.chunks_mut(run * stride).zip((0..m).step_by(run));
        parallel::for_each_part(parts, |(out, first)| {
            let out = &mut out[cols.start..];
            let rows = first..m.min(first + run);
            transpose((&transposed[rows.start..], m), (out, stride), cols.len(), rows.len());
            if let Start::Bias(bias) = start {
                for row in out.chunks_mut(stride).take(rows.len()) {
                    elementwise::add_serial(&mut row[..cols.len()], &bias[cols.clone()]);
                }
            }
        });
    }
}

/// As an IPU with f16 partials: 16 terms at a time in f32, and the running sum rounded after each.
fn sum_in_half<T: Real>(product: Product<T>, rounding: Rounding) {
    const TERMS: usize = 16;
    let Product { a, b, out, stride, start, .. } = product;
    let [m, k, n] = a.sizes_with(b);
    let rows = (8 * TILE_ROWS).min(m);
    let parts = out.chunks_mut(rows * stride).zip((0..m).step_by(rows));
    parallel::for_each_part(parts, |(out, first_row)| {
        let a = a.row_range(first_row..m.min(first_row + rows));
        for first in (0..k).step_by(TERMS) {
            let terms = first..k.min(first + TERMS);
            let start = if first == 0 { start } else { Start::Output };
            precision::full(|| {
                gemm(a.col_range(terms.clone()), b.row_range(terms), (out, stride), start)
            });
            for (row, sums) in (first_row..m).zip(out.chunks_mut(stride)) {
                rounding
                    .forked(Precision::PARTIAL_SUM_STREAMS + first as u64)
                    .apply_serial(bytemuck::cast_slice_mut(&mut sums[..n]), row * n);
            }
        }
    });
}

/// Cuts `0..len` into at most `parts` ranges that start at multiples of `unit`.
pub(crate) fn ranges(
    len: usize,
    parts: usize,
    unit: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = len.div_ceil(parts).next_multiple_of(unit);
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

/// Gives each task a rectangle of the output.
fn split_output<T: Real>(product: Product<T>, tasks: usize, scratch: usize) {
    let Product { a, b, out, stride, start, terms } = product;
    let out = Output { first: out.as_mut_ptr(), stride };
    let [m, _, n] = a.sizes_with(b);
    let compute = |a, b, out, start, shares: Option<&mut dyn Iterator<Item = _>>| {
        // SAFETY: `gemm` checked the output and the bias, and no two tasks get the same part of it.
        arithmetic!(T, terms, |unit| unsafe {
            block::multiply(unit, (a, b), out, start, scratch / tasks, shares)
        });
    };
    if tasks == 1 {
        return compute(a, b, out, start, None);
    }
    let can_keep = || arithmetic!(T, terms, |unit| block::can_keep(unit, b, scratch / tasks));
    if m >= 4 * tasks * BAND_ROWS && m >= n && can_keep() {
        // Cores seldom run equally fast. Who computes a row makes no difference to its value.
        let runs: Vec<_> = ranges(m, 16 * tasks, BAND_ROWS).collect();
        let shares = Shares::new(runs.len(), tasks);
        return parallel::for_each_part(0..tasks, |task| {
            compute(a, b, out, start, Some(&mut shares.claims(task).map(|run| runs[run].clone())));
        });
    }
    // A task reads its rows of `a` and packs its columns of `b`, which costs about twice as much.
    let traffic = |down: &usize| m.div_ceil(*down) + 2 * n.div_ceil(tasks / down).max(32);
    let down =
        (1..=tasks).filter(|down| tasks.is_multiple_of(*down)).min_by_key(traffic).unwrap_or(1);
    // A wide rectangle is packed in blocks anyway, which might as well be tasks.
    let across = tasks / down * (n * down / tasks / 384).clamp(1, 8);
    let rectangles = ranges(m, down, TILE_ROWS).flat_map(|rows| {
        ranges(n, across, if n >= 128 * across { 64 } else { 16 })
            .map(move |cols| (rows.clone(), cols))
    });
    parallel::for_each_part(rectangles, |(rows, cols)| {
        let out = out.at(rows.start, cols.start);
        let start = start.skip_columns(cols.start);
        compute(a.row_range(rows), b.col_range(cols), out, start, None);
    });
}

/// Gives each task a part of the sum, for products such as a weight gradient, whose operands are
/// much larger than their output.
fn split_depth<T: Real>(product: Product<T>, tasks: usize) {
    let Product { a, b, out, stride, start, terms } = product;
    let n = b.cols().len();
    let first = std::iter::once(Some(&mut *out)).chain(std::iter::repeat_with(|| None));
    let partials = parallel::map_parts(
        ranges(a.cols().len(), tasks, if terms == Terms::Paired { 2 } else { 1 }).zip(first),
        |(depth, out)| {
            let a = a.col_range(depth.clone());
            let b = b.row_range(depth);
            match out {
                Some(out) => {
                    multiply(Product { a, b, out, stride, start, terms });
                    Vec::new()
                }
                None => new_product(a, b, terms),
            }
        },
    );
    let rows = parallel::items_per_task(a.rows().len(), n * (tasks - 1));
    let parts = out.chunks_mut(rows * stride).zip((0..a.rows().len()).step_by(rows));
    parallel::for_each_part(parts, |(out, first_row)| {
        for partial in &partials[1..] {
            for (out, row) in out.chunks_mut(stride).zip(partial[first_row * n..].chunks_exact(n)) {
                elementwise::add_serial(&mut out[..n], row);
            }
        }
    });
}
