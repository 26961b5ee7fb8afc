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

/// The most spatial axes of an image: depth, height and width. One with fewer has a length of 1 along the first.
pub(crate) const AXES: usize = 3;

/// A window's passage over a batch of channels-last images.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sweep {
    pub batch: usize,
    pub input: [usize; AXES],
    pub output: [usize; AXES],
    pub windows: [Window; AXES],
}

impl Sweep {
    pub fn input_pixels(&self) -> usize {
        self.input.iter().product()
    }

    pub fn output_pixels(&self) -> usize {
        self.output.iter().product()
    }

    pub fn taps(&self) -> usize {
        self.windows.iter().map(|window| window.size).product()
    }

    /// The size of the input with its padding.
    pub fn padded(&self) -> [usize; AXES] {
        let padding = |axis: usize| self.windows[axis].padding.saturating_mul(2);
        std::array::from_fn(|axis| padding(axis).saturating_add(self.input[axis]))
    }

    /// [`Self::padded`], with more zeros at the end of an axis whose `output` has more places than fit in that.
    pub fn reach(&self) -> [usize; AXES] {
        let padded = self.padded();
        std::array::from_fn(|axis| {
            let Window { size, stride, dilation, .. } = self.windows[axis];
            padded[axis].max((self.output[axis] - 1) * stride + (size - 1) * dilation + 1)
        })
    }
}
