//! The gradient of a convolution's input as convolutions of the output's gradient, with the filters turned round.
//!
//! Under a stride, the input's positions fall into phases by their remainder, and each phase meets only some of the taps.

use crate::backend::cpu::{MAX_LANES, has_ipu_rules, multiplies_pairs};
use crate::ops::convolution::Conv;
use crate::ops::prelude::cpu::*;
use crate::ops::window::{AXES, Sweep, Window};

/// The channels are the columns of the products, and fewer leave half of a tile idle.
const FEWEST_CHANNELS: usize = 2 * MAX_LANES;

/// With more filters, the product that gives the gradients of the patches is deep enough to repay adding them up.
const MOST_FILTERS: usize = 64;

/// Turning the filters takes this many output pixels to repay.
const FEWEST_PIXELS: usize = 1024;

/// The positions of one axis of the input that leave the same remainder by the stride.
struct Phase {
    first: usize,
    len: usize,
    /// Those that meet it, from the last to the first.
    taps: Vec<usize>,
    /// Slides over the gradient of the output.
    window: Window,
}

impl Phase {
    /// `None` if it is empty, if no tap meets it, or if it would skip the beginning of the output.
    fn new(window: Window, input_len: usize, first: usize) -> Option<Self> {
        let Window { size, stride, padding, dilation } = window;
        let meets = |tap: &usize| tap * dilation % stride == (first + padding) % stride;
        let taps: Vec<_> = (0..size).rev().filter(meets).collect();
        let window = Window {
            size: taps.len(),
            stride: 1,
            padding: (taps.first()? * dilation).checked_sub(first + padding)? / stride,
            dilation: taps.get(1).map_or(1, |next| (taps[0] - next) * dilation / stride),
        };
        let len = input_len.checked_sub(first + 1)? / stride + 1;
        Some(Self { first, len, taps, window })
    }
}

/// A convolution with the phases of each of its axes.
pub(super) struct Turned {
    conv: Conv,
    phases: [Vec<Phase>; AXES],
}

impl Turned {
    pub fn new(conv: Conv) -> Option<Self> {
        let [deep, down, across] = std::array::from_fn(|axis| {
            let (window, len) = (conv.sweep.windows[axis], conv.sweep.input[axis]);
            Option::from_iter((0..window.stride).map(|first| Phase::new(window, len, first)))
        });
        Some(Self { conv, phases: [deep?, down?, across?] })
    }

    /// Whether this beats adding up the gradients of the patches. It does not in bf16, with a stride across,
    /// or where the border of `dy` needs much padding.
    pub fn suits<T: Real>(conv: &Conv) -> bool {
        let Sweep { batch, windows: [deep, down, across], .. } = conv.sweep;
        let (channels, filters) = (conv.group_inputs(), conv.group_outputs());
        let phases = deep.stride.saturating_mul(down.stride);
        let covered = conv.sweep.output_pixels().saturating_mul(phases);
        channels >= FEWEST_CHANNELS
            && filters <= MOST_FILTERS
            && [channels, filters].iter().all(|count| count.is_multiple_of(MAX_LANES))
            && across.stride == 1
            && conv.sweep.input_pixels() <= covered.saturating_add(covered / 8)
            && batch * conv.sweep.output_pixels() >= FEWEST_PIXELS
            && !multiplies_pairs::<T>()
            && !has_ipu_rules()
    }

    pub fn input_gradient<T: Real>(&self, dy: &[T], weight: &[T]) -> Vec<T> {
        let [deep, down, across] = &self.phases;
        if let ([deep], [down], [across]) = (&deep[..], &down[..], &across[..]) {
            return self.of_phase([deep, down, across], dy, weight);
        }
        let Conv { sweep, in_channels, .. } = self.conv;
        let mut dx = unfilled(sweep.batch * sweep.input_pixels() * in_channels);
        for deep in deep {
            for down in down {
                for across in across {
                    let phase = [deep, down, across];
                    self.interleave(phase, &self.of_phase(phase, dy, weight), &mut dx);
                }
            }
        }
        dx
    }

    /// The gradient at the pixels that are in this `phase` of each axis.
    fn of_phase<T: Real>(&self, phase: [&Phase; AXES], dy: &[T], weight: &[T]) -> Vec<T> {
        let Conv { sweep, in_channels, out_channels, groups } = self.conv;
        let taps = phase.iter().zip(sweep.windows).fold(vec![0], |outer, (phase, window)| {
            let within = |outer| phase.taps.iter().map(move |tap| outer * window.size + tap);
            outer.into_iter().flat_map(within).collect()
        });
        let filter_len = self.conv.filter_len();
        let mut turned = Vec::with_capacity(weight.len() / sweep.taps() * taps.len());
        for group in weight.chunks(self.conv.group_outputs() * filter_len) {
            for channel in (0..filter_len).step_by(sweep.taps()) {
                for filter in group.chunks(filter_len) {
                    turned.extend(taps.iter().map(|tap| filter[channel + tap]));
                }
            }
        }
        let sweep = Sweep {
            batch: sweep.batch,
            input: sweep.output,
            output: phase.map(|phase| phase.len),
            windows: phase.map(|phase| phase.window),
        };
        Conv { sweep, in_channels: out_channels, out_channels: in_channels, groups }
            .direct_forward(dy, &turned, None)
    }

    /// Copies the pixels of a `phase` to their places in `dx`.
    fn interleave<T: Real>(&self, phase: [&Phase; AXES], pixels: &[T], dx: &mut [T]) {
        let Conv { sweep: Sweep { input, windows, .. }, in_channels, .. } = self.conv;
        let place = |axis: usize, position: usize| {
            let stride = windows[axis].stride;
            (position % stride == phase[axis].first).then_some(position / stride)
        };
        let line_len = input[2] * in_channels;
        for_row_runs(dx, (line_len, 1), |first, run| {
            for (line, dx) in (first..).zip(run.chunks_mut(line_len)) {
                let (plane, y) = (line / input[1], line % input[1]);
                let (Some(z), Some(y)) = (place(0, plane % input[0]), place(1, y)) else {
                    continue;
                };
                let line = (plane / input[0] * phase[0].len + z) * phase[1].len + y;
                let pixels = pixels[line * phase[2].len * in_channels..].chunks(in_channels);
                let places = dx.chunks_mut(in_channels).skip(phase[2].first);
                for (dx, pixel) in places.step_by(windows[2].stride).zip(pixels) {
                    dx.copy_from_slice(pixel);
                }
            }
        });
    }
}
