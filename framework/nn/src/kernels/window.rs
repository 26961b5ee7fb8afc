//! The geometry of a window sliding over an image, for convolution and pooling.

use std::ops::Range;

/// A window along one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Window {
    /// Leaves an axis as it is.
    pub const IDENTITY: Self = Self { size: 1, stride: 1, padding: 0, dilation: 1 };

    /// From the first tap to the last; `None` if that is zero or overflows.
    pub fn extent(self) -> Option<usize> {
        let gaps = self.size.checked_sub(1).filter(|_| self.dilation > 0 && self.stride > 0)?;
        gaps.checked_mul(self.dilation)?.checked_add(1)
    }

    /// How many places the window has on an axis of `len`; `None` if it has none.
    pub fn places(self, len: usize) -> Option<usize> {
        let padded = self.padding.checked_mul(2)?.checked_add(len)?;
        Some(padded.checked_sub(self.extent()?)? / self.stride + 1)
    }

    /// The taps of the window at `place` that fall inside an axis of `len`.
    #[inline(always)]
    pub fn taps_inside(self, place: usize, len: usize) -> Range<usize> {
        let start = place * self.stride;
        let taps_before = |bound: usize| match self.dilation {
            1 => bound.saturating_sub(start),
            _ => bound.saturating_sub(start).div_ceil(self.dilation),
        };
        taps_before(self.padding)..taps_before(self.padding + len).min(self.size)
    }

    /// Where on the axis one of [`Self::taps_inside`] falls.
    #[inline(always)]
    pub fn position(self, place: usize, tap: usize) -> usize {
        place * self.stride + tap * self.dilation - self.padding
    }
}

/// A window's passage over a batch of channels-last images. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sweep {
    pub batch: usize,
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub windows: [Window; 2],
}

impl Sweep {
    pub fn input_pixels(&self) -> usize {
        self.input[0] * self.input[1]
    }

    pub fn output_pixels(&self) -> usize {
        self.output[0] * self.output[1]
    }

    pub fn taps(&self) -> usize {
        self.windows[0].size * self.windows[1].size
    }

    /// The taps of every output pixel that fall inside the input, the same for all images.
    pub fn tap_table(&self) -> TapTable {
        let [down, across] = self.windows;
        let mut table = TapTable { taps: Vec::new(), ends: vec![0] };
        for (y, x) in (0..self.output[0]).flat_map(|y| (0..self.output[1]).map(move |x| (y, x))) {
            for row in down.taps_inside(y, self.input[0]) {
                let line = down.position(y, row) * self.input[1];
                let tap = |col| (row * across.size + col, line + across.position(x, col));
                table.taps.extend(across.taps_inside(x, self.input[1]).map(tap));
            }
            table.ends.push(table.taps.len());
        }
        table
    }

    /// For each axis, the input positions under each place of an undilated window.
    pub fn coverage(&self) -> [Vec<Range<usize>>; 2] {
        [0, 1].map(|axis| {
            let window = self.windows[axis];
            let covered = |place| {
                let taps = window.taps_inside(place, self.input[axis]);
                window.position(place, taps.start)..window.position(place, taps.end)
            };
            (0..self.output[axis]).map(covered).collect()
        })
    }
}

/// For each pixel of an output image, its (tap number, input pixel) pairs.
pub(crate) struct TapTable {
    taps: Vec<(usize, usize)>,
    ends: Vec<usize>,
}

impl TapTable {
    #[inline(always)]
    pub fn of(&self, pixel: usize) -> &[(usize, usize)] {
        &self.taps[self.ends[pixel]..self.ends[pixel + 1]]
    }
}
