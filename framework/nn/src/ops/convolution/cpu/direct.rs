//! Convolution as products with the matrix of its patches.

use std::iter;
use std::ops::Range;

use super::patches::Patches;
use crate::backend::cpu::elementwise::{add_or_assign, add_serial};
use crate::backend::cpu::transpose_each;
use crate::ops::convolution::Conv;
use crate::ops::prelude::cpu::*;
use crate::ops::window::Sweep;
use crate::runtime::context::Context;

/// The gradients of this many patch elements are held at a time, so that they stay in L2.
const PATCH_BLOCK: usize = 48 << 10;

impl Conv {
    /// One group's columns of `pixels` rows of the output or its gradient.
    fn group_of<'a, T: Real>(&self, y: &'a [T], pixels: usize, group: usize) -> Matrix<'a, T> {
        let y = y.get(group * self.group_outputs()..).unwrap_or_default();
        Matrix::with_stride(y, pixels, self.group_outputs(), self.out_channels)
    }

    pub(super) fn direct_forward<T: Real>(
        &self,
        x: &[impl Element<Sum = T>],
        weight: &[T],
        bias: Option<&[T]>,
    ) -> Vec<T> {
        let weight = match self.pairs_channels::<T>() && self.sweep.taps() > 1 {
            true => &transpose_each(weight, self.group_inputs(), self.sweep.taps()),
            false => weight,
        };
        let y_image = self.sweep.output_pixels() * self.out_channels;
        let mut y = unfilled(self.sweep.batch * y_image);
        let images = self.images_per_forward_task::<T>();
        let tasks = self.runs(images).zip(y.chunks_mut(images * y_image));
        parallel::for_each_part(tasks, |(task, y)| {
            task.conv.forward_in_pieces(&x[task.inputs], weight, bias, y);
        });
        y
    }

    fn forward_in_pieces<T: Real>(
        &self,
        x: &[impl Element<Sum = T>],
        weight: &[T],
        bias: Option<&[T]>,
        y: &mut [T],
    ) {
        let (filters, start) = (self.group_outputs(), Start::bias(bias));
        for piece in self.runs(self.images_per_piece::<T>()) {
            let patches = Patches::new(&piece.conv, &x[piece.inputs], self.pairs_channels::<T>());
            let y = &mut y[piece.outputs];
            for (group, weight) in weight.chunks(filters * self.filter_len()).enumerate() {
                let weight = Matrix::dense(weight, filters, self.filter_len()).t();
                let out = (&mut y[group * filters..], self.out_channels);
                gemm(patches.of_group(group), weight, out, start.skip_columns(group * filters));
            }
        }
    }

    pub(super) fn direct_weight_gradient<T: Real>(
        &self,
        x: &[impl Element<Sum = T>],
        dy: &[T],
        dw: &mut [T],
        accumulate: bool,
    ) {
        if self.sweep.batch == 0 && !accumulate {
            return dw.fill(T::zero());
        }

        let len = dw.len();
        // The first task writes to `dw` itself, and the others return their terms.
        let targets = iter::once(Some(&mut *dw)).chain(iter::repeat_with(|| None));
        let tasks = self.runs(self.images_per_gradient_task::<T>()).zip(targets);
        let terms = parallel::map_parts(tasks, |(task, target)| {
            let x = &x[task.inputs];
            let dy = &dy[task.outputs];
            if let Some(dw) = target {
                task.conv.weight_gradient_in_pieces(x, dy, dw, accumulate);
                return None;
            }
            let mut term = unfilled(len);
            task.conv.weight_gradient_in_pieces(x, dy, &mut term, false);
            Some(term)
        });
        for_row_runs(dw, (1, terms.len()), |first, sums| {
            for term in terms.iter().flatten() {
                add_serial(sums, &term[first..]);
            }
        });
    }

    fn weight_gradient_in_pieces<T: Real>(
        &self,
        x: &[impl Element<Sum = T>],
        dy: &[T],
        dw: &mut [T],
        accumulate: bool,
    ) {
        let filters = self.group_outputs();
        let filter_len = self.filter_len();
        let (taps, channels_last) = (self.sweep.taps(), self.pairs_channels::<T>());
        // Either the patches are packed, which without `channels_last` is slow, or the result is transposed.
        let packs_patches =
            channels_last || self.sweep.batch * self.sweep.output_pixels() <= 2 * filters;
        let is_in_order = packs_patches && (!channels_last || taps == 1);
        let mut reordered = unfilled(if is_in_order { 0 } else { dw.len() });
        let sums = if is_in_order { &mut *dw } else { &mut reordered };
        for (number, piece) in self.runs(self.images_per_piece::<T>()).enumerate() {
            let patches = Patches::new(&piece.conv, &x[piece.inputs], channels_last);
            let dy = &dy[piece.outputs];
            let start = Start::accumulating(number > 0 || (accumulate && is_in_order));
            for (group, sums) in sums.chunks_mut(filters * filter_len).enumerate() {
                let patches = patches.of_group(group);
                let dy = self.group_of(dy, patches.rows().len(), group);
                if packs_patches {
                    gemm(dy.t(), patches, (sums, filter_len), start);
                } else {
                    gemm(patches.t(), dy, (sums, filters), start);
                }
            }
        }
        if !is_in_order {
            let [rows, cols] =
                if channels_last { [taps, self.group_inputs()] } else { [filter_len, filters] };
            add_or_assign(dw, &transpose_each(&reordered, rows, cols), accumulate);
        }
    }

    pub(super) fn direct_input_gradient<T: Real>(&self, dy: &[T], weight: &[T]) -> Vec<T> {
        let sweep = &self.sweep;
        let channels = self.group_inputs();
        let filter_len = self.filter_len();
        let x_image = sweep.input_pixels() * self.in_channels;
        let pixels = sweep.output_pixels();
        // With channels last, each tap of a patch's gradient is one run to add to the image.
        let weight = transpose_each(weight, channels, sweep.taps());
        let inside = |place| sweep.windows[2].taps_inside(place, sweep.input[2]);
        let columns = Vec::from_iter((0..sweep.output[2]).map(inside));
        let mut dx = unfilled(sweep.batch * x_image);

        let scratch = Context::kernels().scratch_limit.unwrap_or(usize::MAX) / parallel::threads();
        let most_rows = (scratch / 2 / size_of::<T>() / filter_len).max(1);
        let block_rows = (PATCH_BLOCK / filter_len).max(192).min(most_rows);
        // Each block packs the weights again, so a task for each costs nothing more.
        let threads = self.busy_threads();
        let blocks_per_thread = (sweep.batch * pixels).div_ceil(threads * block_rows);
        let images = self.even_share(threads, blocks_per_thread);
        let images = images.unwrap_or(sweep.batch.div_ceil(threads)).max(1);
        let parts =
            dx.chunks_mut(images * x_image).zip(dy.chunks(images * pixels * self.out_channels));
        parallel::for_each_part(parts, |(dx, dy)| {
            dx.fill(T::zero());
            let rows = dy.len() / self.out_channels;
            let block = rows.div_ceil(rows.div_ceil(block_rows));
            let mut patches = unfilled(block * filter_len);
            for (group, weight) in weight.chunks(self.group_outputs() * filter_len).enumerate() {
                let weight = Matrix::dense(weight, self.group_outputs(), filter_len);
                for first in (0..rows).step_by(block) {
                    let range = first..rows.min(first + block);
                    let dy = self.group_of(dy, rows, group).row_range(range.clone());
                    gemm(dy, weight, (&mut patches, filter_len), Start::Zero);
                    self.add_patches(&columns, range, &patches, &mut dx[group * channels..]);
                }
            }
        });
        dx
    }

    /// Adds the `patches` of these output `pixels` to one group's channels of the input pixels under them. `columns`
    /// has the taps across that are inside the input, for each place.
    fn add_patches<T: Real>(
        &self,
        columns: &[Range<usize>],
        pixels: Range<usize>,
        patches: &[T],
        dx: &mut [T],
    ) {
        let Sweep { input, output, windows: [deep, down, across], .. } = self.sweep;
        let (channels, filter_len, width) = (self.group_inputs(), self.filter_len(), output[2]);
        // The taps across then lie side by side in the input too.
        let is_one_run = self.groups == 1 && across.dilation == 1;
        for line in pixels.start / width..pixels.end.div_ceil(width) {
            let (plane, y) = (line / output[1], line % output[1]);
            let (image, z) = (plane / output[0], plane % output[0]);
            let rows = down.taps_inside(y, input[1]);
            let inside = pixels.start.max(line * width)..pixels.end.min((line + 1) * width);
            simd!(T, |s| for depth_tap in deep.taps_inside(z, input[0]) {
                let x_plane = image * input[0] + deep.position(z, depth_tap);
                for row in rows.clone() {
                    let x_line = x_plane * input[1] + down.position(y, row);
                    let dx = &mut dx[x_line * input[2] * self.in_channels..];
                    let patches =
                        &patches[(depth_tap * down.size + row) * across.size * channels..];
                    for pixel in inside.clone() {
                        let (x, patch) =
                            (pixel - line * width, (pixel - pixels.start) * filter_len);
                        let Range { start: mut tap, end } = columns[x];
                        let run = if is_one_run { end.saturating_sub(tap) } else { 1 };
                        while tap < end {
                            let to = across.position(x, tap) * self.in_channels;
                            spans!(s, T, run * channels, |at| {
                                let term = at.shift(patch + tap * channels).load(patches);
                                at.shift(to).add_to(dx, term);
                            });
                            tap += run;
                        }
                    }
                }
            });
        }
    }
}
