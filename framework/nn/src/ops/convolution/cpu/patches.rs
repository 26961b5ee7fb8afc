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
        let Sweep { batch, input, output, windows: [down, across] } = conv.sweep;
        let pixel = conv.in_channels;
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
                    padded.fill(E::zero());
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
            GridAxis { len: down.size, step: down.dilation * line },
            GridAxis { len: across.size, step: across.dilation * pixel },
        ];
        taps.rotate_left(channels_last.into());
        Self {
            padded,
            corners: OffsetGrid::new([
                GridAxis { len: batch, step: image },
                GridAxis { len: output[0], step: down.stride * line },
                GridAxis { len: output[1], step: across.stride * pixel },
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
