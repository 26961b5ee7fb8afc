//! Reading the patches of a batch of images in place.

use std::borrow::Cow;

use crate::backend::cpu::{GridAxis, OffsetGrid};
use crate::ops::convolution::Conv;
use crate::ops::prelude::cpu::*;
use crate::ops::window::Sweep;

/// The input as a matrix with a row for each output pixel and a column for each weight of a filter.
pub(super) struct Patches<'a, E: Element> {
    padded: Cow<'a, [E]>,
    corners: OffsetGrid,
    taps: OffsetGrid,
    group_channels: usize,
}

impl<'a, E: Element> Patches<'a, E> {
    /// The columns are in the order of PyTorch's weights, or with `channels_last` tap by tap.
    pub fn new(conv: &Conv, x: &'a [E], channels_last: bool) -> Self {
        let Sweep { batch, input, output, windows: [deep, down, across] } = conv.sweep;
        let [depth, height, width] = conv.sweep.reach();
        let pixel = conv.in_channels;
        let line = width * pixel;
        let plane = height * line;
        let padded = if [depth, height, width] == input {
            Cow::Borrowed(x)
        } else {
            let mut padded = unfilled(batch * depth * plane);
            let x_line = input[2] * pixel;
            let x_plane = input[1] * x_line;
            for_row_runs(&mut padded, (plane, 1), |first, run| {
                for (number, padded) in (first..).zip(run.chunks_mut(plane)) {
                    padded.fill(E::zero());
                    // Padding before the image wraps around, and so counts as beyond it.
                    let position = (number % depth).wrapping_sub(deep.padding);
                    if position >= input[0] {
                        continue;
                    }
                    let x = &x[(number / depth * input[0] + position) * x_plane..][..x_plane];
                    let inside =
                        padded[down.padding * line + across.padding * pixel..].chunks_mut(line);
                    for (to, x) in inside.zip(x.chunks(x_line)) {
                        to[..x_line].copy_from_slice(x);
                    }
                }
            });
            Cow::Owned(padded)
        };
        let mut taps = [
            GridAxis { len: conv.group_inputs(), step: 1 },
            GridAxis { len: deep.size, step: deep.dilation * plane },
            GridAxis { len: down.size, step: down.dilation * line },
            GridAxis { len: across.size, step: across.dilation * pixel },
        ];
        taps.rotate_left(channels_last.into());
        Self {
            padded,
            corners: OffsetGrid::new([
                GridAxis { len: batch, step: depth * plane },
                GridAxis { len: output[0], step: deep.stride * plane },
                GridAxis { len: output[1], step: down.stride * line },
                GridAxis { len: output[2], step: across.stride * pixel },
            ]),
            taps: OffsetGrid::new(taps),
            group_channels: conv.group_inputs(),
        }
    }

    pub fn of_group(&self, group: usize) -> Matrix<'_, E::Sum> {
        let data = self.padded.get(group * self.group_channels..).unwrap_or_default();
        Matrix::new(data, self.corners.axis(), self.taps.axis())
    }
}
