//! The geometry of a window sliding over an image, for convolution and pooling.

use std::ops::Range;

use candle_core::{Result, bail};

use crate::runtime::memory;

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

/// A pooling window; pairs are (height, width).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PoolingWindow {
    pub size: (usize, usize),
    pub stride: (usize, usize),
    pub padding: (usize, usize),
}

impl PoolingWindow {
    pub fn new(size: (usize, usize)) -> Self {
        Self { size, stride: size, padding: (0, 0) }
    }

    pub fn plan(&self, layer: &str, dims: &[usize]) -> Result<Sweep> {
        let Self { size, stride, padding } = *self;
        let input = image_size(layer, dims)?;
        if padding.0 > size.0 / 2 || padding.1 > size.1 / 2 {
            bail!("{layer}: padding {padding:?} is more than half of the window {size:?}")
        }
        let windows = [(size.0, stride.0, padding.0), (size.1, stride.1, padding.1)]
            .map(|(size, stride, padding)| Window { size, stride, padding, dilation: 1 });
        let (Some(height), Some(width)) =
            (windows[0].places(input[0]), windows[1].places(input[1]))
        else {
            bail!(
                "{layer}: a window of {size:?} with stride {stride:?} and padding {padding:?} \
                 does not fit input {dims:?}"
            )
        };
        memory::check_size(layer, &[height, width, size.0, size.1])?;
        Ok(Sweep { batch: dims[0], input, output: [height, width], windows })
    }
}

pub(super) fn image_size(layer: &str, dims: &[usize]) -> Result<[usize; 2]> {
    match *dims {
        [_, _, height, width] if !dims[1..].contains(&0) => Ok([height, width]),
        _ => bail!(
            "{layer}: input {dims:?} is not (batch, channels, height, width) with pixels in it"
        ),
    }
}

/// Checks that an image can be resized to `output`, and returns both sizes.
pub(super) fn resizing(
    layer: &str,
    dims: &[usize],
    output: (usize, usize),
) -> Result<[(usize, usize); 2]> {
    let input = image_size(layer, dims)?;
    if output.0 == 0 || output.1 == 0 {
        bail!("{layer}: cannot bring input {dims:?} to a size of {output:?}")
    }
    memory::check_size(layer, &[dims[0], dims[1], output.0, output.1])?;
    Ok([(input[0], output.0), (input[1], output.1)])
}

/// The windows of an adaptive pooling along one axis.
pub(super) fn adaptive_windows((input, output): (usize, usize)) -> Vec<Range<usize>> {
    (0..output).map(|i| i * input / output..((i + 1) * input).div_ceil(output)).collect()
}
