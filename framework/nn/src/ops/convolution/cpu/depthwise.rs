//! Convolution with one filter per channel, on channels-last images.
//!
//! Each term joins a pixel of the input, a tap of the filter and a pixel of the output. The result and both
//! gradients group the terms by one of the three, and sum the products of the other two. The rows of all planes count
//! as one axis.

use crate::backend::cpu::{Span, lanes, transpose_each};
use crate::ops::prelude::cpu::*;
use crate::ops::window::{AXES, Sweep};

/// The vectors of channels that are summed at a time, so that no addition waits for the one before.
const VECTORS: usize = 4;

/// The weight's gradient is summed over about this many pixels at a time, which stay in the cache from tap to tap.
const BLOCK_PIXELS: usize = 256;

/// Where a term lies along one axis.
#[derive(Clone, Copy)]
struct Term {
    input: usize,
    tap: usize,
    output: usize,
}

/// The numbers of rows and of columns.
fn flattened([depth, height, width]: [usize; AXES]) -> [usize; 2] {
    [depth * height, width]
}

/// The terms along the rows of all planes, and along the columns.
fn terms(sweep: &Sweep) -> [Vec<Term>; 2] {
    let [deep, down, across] = std::array::from_fn(|axis| {
        let window = sweep.windows[axis];
        let mut terms = Vec::with_capacity(sweep.output[axis] * window.size.min(sweep.input[axis]));
        for output in 0..sweep.output[axis] {
            let term = |tap| Term { input: window.position(output, tap), tap, output };
            terms.extend(window.taps_inside(output, sweep.input[axis]).map(term));
        }
        terms
    });
    let mut rows = Vec::with_capacity(deep.len() * down.len());
    for plane in deep {
        rows.extend(down.iter().map(|row| Term {
            input: plane.input * sweep.input[1] + row.input,
            tap: plane.tap * sweep.windows[1].size + row.tap,
            output: plane.output * sweep.output[1] + row.output,
        }));
    }
    [rows, across]
}

/// For each row of the sums, and for each column, the offsets that its terms have in the two factors.
struct Groups([Vec<Vec<[usize; 2]>>; 2]);

impl Groups {
    /// The sums have these `sizes`, and the factors these `widths`. Along each axis, `place` gives a term's
    /// position in the sums and in the factors.
    fn new(
        sweep: &Sweep,
        channels: usize,
        sizes: [usize; 2],
        widths: [usize; 2],
        place: impl Fn(usize, Term) -> (usize, [usize; 2]),
    ) -> Self {
        let steps = [widths.map(|width| width * channels), [channels; 2]];
        let terms = terms(sweep);
        Self([0, 1].map(|axis| {
            let mut groups = vec![Vec::new(); sizes[axis]];
            for &term in &terms[axis] {
                let (group, [left, right]) = place(axis, term);
                groups[group].push([left * steps[axis][0], right * steps[axis][1]]);
            }
            groups
        }))
    }

    /// The sums of each image of the batch, for which `factors` gives the two factors.
    fn sums<'a, T: Real, E: Element<Sum = T>>(
        &self,
        sweep: &Sweep,
        channels: usize,
        bias: Option<&[T]>,
        factors: impl Fn(usize) -> (&'a [T], &'a [E]) + Sync,
    ) -> Vec<T> {
        let [down, across] = &self.0;
        let row_len = across.len() * channels;
        let cost = (sweep.output_pixels() * sweep.taps()).div_ceil(down.len() * across.len());
        let mut all = unfilled(sweep.batch * down.len() * row_len);
        for_row_runs(&mut all, (row_len, cost), |first, run| {
            for (row, sums) in (first..).zip(run.chunks_exact_mut(row_len)) {
                let (factors, down) = (factors(row / down.len()), &down[row % down.len()]);
                simd!(T, |s| for (across, sums) in
                    across.iter().zip(sums.chunks_exact_mut(channels))
                {
                    let (lanes, terms) = (lanes::<T, _>(s), [&down[..], &across[..]]);
                    let whole = channels - channels % (VECTORS * lanes);
                    for first in (0..whole).step_by(VECTORS * lanes) {
                        sum::<T, _, VECTORS>(
                            Span::new(s, first, lanes),
                            terms,
                            factors,
                            bias,
                            sums,
                        );
                    }
                    spans!(s, T, channels - whole, |at| {
                        sum::<T, _, 1>(at.shift(whole), terms, factors, bias, sums)
                    });
                });
            }
        });
        all
    }
}

/// Writes the `sums` of one pixel or tap, for `N` vectors of channels from `at` on.
#[inline(always)]
fn sum<T: Real, S: Simd, const N: usize>(
    at: Span<T, S>,
    [down, across]: [&[[usize; 2]]; 2],
    (left, right): (&[T], &[impl Element<Sum = T>]),
    bias: Option<&[T]>,
    sums: &mut [T],
) {
    let lanes = Vector::<T, S>::LANES;
    let mut totals = [at.zero(); N];
    for &[left_row, right_row] in down {
        for &[left_col, right_col] in across {
            let (left, right) = (&left[left_row + left_col..], &right[right_row + right_col..]);
            for (vector, total) in totals.iter_mut().enumerate() {
                let at = at.shift(vector * lanes);
                *total = at.load(left).mul_add(at.load(right), *total);
            }
        }
    }
    for (vector, total) in totals.into_iter().enumerate() {
        let at = at.shift(vector * lanes);
        at.store(sums, if let Some(bias) = bias { total + at.load(bias) } else { total });
    }
}

pub(super) fn forward<T: Real>(
    sweep: &Sweep,
    x: &[impl Element<Sum = T>],
    weight: &[T],
    bias: Option<&[T]>,
) -> Vec<T> {
    let channels = weight.len() / sweep.taps();
    let by_tap = transpose_each(weight, channels, sweep.taps());
    let widths = [sweep.windows[2].size, sweep.input[2]];
    let place = |_, term: Term| (term.output, [term.tap, term.input]);
    let factors = |image| (&by_tap[..], &x[image * sweep.input_pixels() * channels..]);
    Groups::new(sweep, channels, flattened(sweep.output), widths, place)
        .sums(sweep, channels, bias, factors)
}

pub(super) fn input_gradient<T: Real>(sweep: &Sweep, dy: &[T], weight: &[T]) -> Vec<T> {
    let channels = weight.len() / sweep.taps();
    let by_tap = transpose_each(weight, channels, sweep.taps());
    let widths = [sweep.windows[2].size, sweep.output[2]];
    let place = |_, term: Term| (term.input, [term.tap, term.output]);
    let factors = |image| (&by_tap[..], &dy[image * sweep.output_pixels() * channels..]);
    Groups::new(sweep, channels, flattened(sweep.input), widths, place)
        .sums(sweep, channels, None, factors)
}

pub(super) fn weight_gradient<T: Real>(
    sweep: &Sweep,
    channels: usize,
    x: &[impl Element<Sum = T>],
    dy: &[T],
) -> Vec<T> {
    let taps = flattened(sweep.windows.map(|window| window.size));
    let output = flattened(sweep.output);
    let block = [BLOCK_PIXELS.div_ceil(output[1]), BLOCK_PIXELS];
    let sizes = [0, 1].map(|axis| output[axis].div_ceil(block[axis]) * taps[axis]);
    let place = |axis: usize, term: Term| {
        (term.output / block[axis] * taps[axis] + term.tap, [term.output, term.input])
    };
    let factors = |image| {
        let first = image * channels;
        (&dy[first * sweep.output_pixels()..], &x[first * sweep.input_pixels()..])
    };
    let groups = Groups::new(sweep, channels, sizes, [output[1], sweep.input[2]], place);
    let by_block = groups.sums(sweep, channels, None, factors);
    // The images and the blocks down are summed first, and then the blocks across.
    let row_len = sizes[1] * channels;
    let rows = columns::sums(&by_block, taps[0] * row_len);
    let by_tap: Vec<_> =
        rows.chunks(row_len).flat_map(|row| columns::sums(row, taps[1] * channels)).collect();
    transpose_each(&by_tap, sweep.taps(), channels)
}
