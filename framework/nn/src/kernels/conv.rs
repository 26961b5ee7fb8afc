//! Convolution of channels-last images as matrix products, with weights in PyTorch's layout.

use std::borrow::Cow;
use std::ops::Range;

use super::depthwise;
use super::elementwise::add_or_assign;
use super::gemm::{FMAS_PER_OPERATION, Grid, GridAxis, Matrix, Start, gemm};
use super::simd::{Real, simd, spans};
use super::transpose::transpose_each;
use super::unfilled;
use super::window::Sweep;
use super::winograd::Winograd;
use crate::context::BACKEND;
use crate::parallel;
use crate::survey;

/// The gradients of this many patch elements are held at a time, so that they stay in L2.
const PATCH_BLOCK: usize = 48 << 10;

/// The sizes of one convolution.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conv {
    pub sweep: Sweep,
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
}

/// The input as a matrix with a row for each output pixel and a column for each weight of a filter.
struct Patches<'a, T: Real> {
    padded: Cow<'a, [T]>,
    corners: Grid,
    taps: Grid,
    group_channels: usize,
}

impl<T: Real> Patches<'_, T> {
    fn of_group(&self, group: usize) -> Matrix<'_, T> {
        let data = self.padded.get(group * self.group_channels..).unwrap_or_default();
        Matrix::new(data, self.corners.axis(), self.taps.axis())
    }
}

impl Conv {
    fn group_inputs(&self) -> usize {
        self.in_channels / self.groups
    }

    fn group_outputs(&self) -> usize {
        self.out_channels / self.groups
    }

    /// One filter per channel leaves a matrix product nothing to vectorise over.
    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.in_channels && self.groups == self.out_channels
    }

    /// Winograd's method, where it is quicker. An emulated IPU has rules for its scratch memory and
    /// its partial sums, which only the direct method follows.
    fn winograd(&self) -> Option<Winograd> {
        let backend = BACKEND.get();
        let has_half_partials = backend.precision.is_some_and(|precision| precision.half_partials);
        if self.groups > 1 || has_half_partials || backend.scratch_limit.is_some() {
            return None;
        }
        Winograd::new(self.sweep, self.in_channels, self.out_channels)
            .filter(|winograd| winograd.is_quicker())
    }

    fn filter_len(&self) -> usize {
        self.group_inputs() * self.sweep.taps()
    }

    /// One group's columns of `pixels` rows of the output or its gradient.
    fn output_of_group<'a, T: Real>(
        &self,
        y: &'a [T],
        pixels: usize,
        group: usize,
    ) -> Matrix<'a, T> {
        let y = y.get(group * self.group_outputs()..).unwrap_or_default();
        Matrix::with_stride(y, pixels, self.group_outputs(), self.out_channels)
    }

    fn patches<'a, T: Real>(&self, x: &'a [T]) -> Patches<'a, T> {
        let Sweep { batch, input, output, windows: [down, across] } = self.sweep;
        let pixel = self.in_channels;
        let line = (input[1] + 2 * across.padding) * pixel;
        let image = (input[0] + 2 * down.padding) * line;
        let padded = if down.padding == 0 && across.padding == 0 {
            Cow::Borrowed(x)
        } else {
            let mut padded = unfilled(batch * image);
            let images = parallel::items_per_task(batch, image);
            let x_line = input[1] * pixel;
            let parts = padded.chunks_mut(images * image).zip(x.chunks(images * input[0] * x_line));
            parallel::for_each_part(parts, |(padded, x)| {
                for (padded, x) in padded.chunks_mut(image).zip(x.chunks(input[0] * x_line)) {
                    padded.fill(T::zero());
                    let inside =
                        padded[down.padding * line + across.padding * pixel..].chunks_mut(line);
                    for (to, x) in inside.zip(x.chunks(x_line)) {
                        to[..x_line].copy_from_slice(x);
                    }
                }
            });
            Cow::Owned(padded)
        };
        Patches {
            padded,
            corners: Grid::new([
                GridAxis { len: batch, step: image },
                GridAxis { len: output[0], step: down.stride * line },
                GridAxis { len: output[1], step: across.stride * pixel },
            ]),
            taps: Grid::new([
                GridAxis { len: self.group_inputs(), step: 1 },
                GridAxis { len: down.size, step: down.dilation * line },
                GridAxis { len: across.size, step: across.dilation * pixel },
            ]),
            group_channels: self.group_inputs(),
        }
    }

    /// This convolution on runs of images, each with their place in `x` and in the output. They are
    /// so few that their padded copy and the offsets of their patches fit the scratch limit.
    fn pieces<T: Real>(&self) -> impl Iterator<Item = (Self, Range<usize>, Range<usize>)> {
        let Sweep { batch, input, windows: [down, across], .. } = self.sweep;
        let padded = (input[0] + 2 * down.padding) * (input[1] + 2 * across.padding);
        let copied = if padded > self.sweep.input_pixels() { padded * self.in_channels } else { 0 };
        let per_image = copied * size_of::<T>() + self.sweep.output_pixels() * size_of::<usize>();
        survey::note_kernel(0, batch * per_image);
        let images =
            BACKEND.get().scratch_limit.map_or(batch, |limit| limit / 2 / per_image).max(1);
        let x_image = self.sweep.input_pixels() * self.in_channels;
        let y_image = self.sweep.output_pixels() * self.out_channels;
        (0..batch).step_by(images).map(move |first| {
            let end = batch.min(first + images);
            let piece = Self { sweep: Sweep { batch: end - first, ..self.sweep }, ..*self };
            (piece, first * x_image..end * x_image, first * y_image..end * y_image)
        })
    }

    pub fn forward<T: Real>(&self, x: &[T], weight: &[T], bias: Option<&[T]>) -> Vec<T> {
        if self.is_depthwise() {
            return depthwise::forward(&self.sweep, x, weight, bias);
        }
        if let Some(winograd) = self.winograd() {
            return winograd.forward(x, weight, bias);
        }
        let filters = self.group_outputs();
        let mut y = unfilled(self.sweep.batch * self.sweep.output_pixels() * self.out_channels);
        for (piece, inputs, outputs) in self.pieces::<T>() {
            let patches = piece.patches(&x[inputs]);
            let y = &mut y[outputs];
            for (group, weight) in weight.chunks(filters * self.filter_len()).enumerate() {
                gemm(
                    patches.of_group(group),
                    Matrix::dense(weight, filters, self.filter_len()).t(),
                    (&mut y[group * filters..], self.out_channels),
                    Start::bias(bias.map(|bias| &bias[group * filters..])),
                );
            }
        }
        y
    }

    /// Adds it to `dw` or, without `accumulate`, overwrites that.
    pub fn weight_gradient<T: Real>(&self, x: &[T], dy: &[T], dw: &mut [T], accumulate: bool) {
        if self.is_depthwise() {
            return add_or_assign(
                dw,
                &depthwise::weight_gradient(&self.sweep, self.groups, x, dy),
                accumulate,
            );
        }
        if let Some(winograd) = self.winograd() {
            return winograd.weight_gradient(x, dy, dw, accumulate);
        }
        let filters = self.group_outputs();
        let filter_len = self.filter_len();
        // Either the patches are gathered one value at a time, or the result is transposed.
        let has_few_pixels =
            (1..=2 * filters).contains(&(self.sweep.batch * self.sweep.output_pixels()));
        let mut transposed = vec![T::zero(); if has_few_pixels { 0 } else { dw.len() }];
        for (piece, inputs, outputs) in self.pieces::<T>() {
            let start = Start::accumulating(accumulate || inputs.start > 0);
            let patches = piece.patches(&x[inputs]);
            let dy = &dy[outputs];
            for group in 0..self.groups {
                let dy = self.output_of_group(dy, patches.corners.axis().len(), group);
                let first = group * filters * filter_len;
                match patches.of_group(group) {
                    patches if has_few_pixels => {
                        gemm(dy.t(), patches, (&mut dw[first..], filter_len), start)
                    }
                    patches => {
                        gemm(patches.t(), dy, (&mut transposed[first..], filters), Start::Output)
                    }
                }
            }
        }
        if !has_few_pixels {
            add_or_assign(dw, &transpose_each(&transposed, filter_len, filters), accumulate);
        }
    }

    /// Also the forward pass of a transposed convolution.
    pub fn input_gradient<T: Real>(&self, dy: &[T], weight: &[T]) -> Vec<T> {
        let sweep = &self.sweep;
        if self.is_depthwise() {
            return depthwise::input_gradient(sweep, dy, weight);
        }
        if let Some(winograd) = self.winograd() {
            return winograd.input_gradient(dy, weight);
        }
        let channels = self.group_inputs();
        let filter_len = self.filter_len();
        let x_image = sweep.input_pixels() * self.in_channels;
        let pixels = sweep.output_pixels();
        // With channels last, each tap of a patch's gradient is one run to add to the image.
        let weight = transpose_each(weight, channels, sweep.taps());
        let table = sweep.tap_table();
        let mut dx = unfilled(sweep.batch * x_image);
        let cost = pixels * filter_len * self.out_channels / FMAS_PER_OPERATION;
        // No more tasks than threads, since each packs the weights again.
        let images =
            sweep.batch.div_ceil(parallel::task_count(sweep.batch.saturating_mul(cost))).max(1);
        let scratch = BACKEND.get().scratch_limit.unwrap_or(usize::MAX) / parallel::threads();
        let most_rows = (scratch / 2 / size_of::<T>() / filter_len).max(1);
        let parts =
            dx.chunks_mut(images * x_image).zip(dy.chunks(images * pixels * self.out_channels));
        parallel::for_each_part(parts, |(dx, dy)| {
            dx.fill(T::zero());
            let rows = dy.len() / self.out_channels;
            let block =
                rows.div_ceil(rows.div_ceil((PATCH_BLOCK / filter_len).max(192).min(most_rows)));
            let mut patches = unfilled(block * filter_len);
            for (group, weight) in weight.chunks(self.group_outputs() * filter_len).enumerate() {
                let weight = Matrix::dense(weight, self.group_outputs(), filter_len);
                for first in (0..rows).step_by(block) {
                    let range = first..rows.min(first + block);
                    let dy = self.output_of_group(dy, rows, group).row_range(range.clone());
                    gemm(dy, weight, (&mut patches, filter_len), Start::Zero);
                    simd!(
                        T,
                        |s| for (row, patch) in range.clone().zip(patches.chunks(filter_len)) {
                            let dx = &mut dx[row / pixels * x_image + group * channels..];
                            for &(tap, pixel) in table.of(row % pixels) {
                                spans!(s, T, channels, |at| {
                                    let term = at.shift(tap * channels).load(patch);
                                    at.shift(pixel * self.in_channels).add_to(dx, term);
                                });
                            }
                        }
                    );
                }
            }
        });
        dx
    }
}
