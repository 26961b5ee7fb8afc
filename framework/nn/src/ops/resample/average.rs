//! Average pooling.

use std::ops::Range;

use candle_core::{Module, Result, Tensor, ToUsize2};

use super::{AxisMap, Resample};
use crate::ops::image::{Image, image_modules};
use crate::ops::window::{PoolingWindow, adaptive_windows, resizing};

/// Average pooling with windows that do not overlap. [`AvgPool2d`] can also pad.
pub fn avg_pool2d(x: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    AvgPool2d::new(size).forward(x)
}

/// Average pooling with windows `stride` apart.
pub fn avg_pool2d_with_stride<T: ToUsize2>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    AvgPool2d::new(size).stride(stride).forward(x)
}

/// The mean of each window of (batch, channels, height, width).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AvgPool2d {
    window: PoolingWindow,
    count_include_pad: bool,
}

impl AvgPool2d {
    /// Windows of `size` that do not overlap. Sizes are one number or (height, width).
    pub fn new(size: impl ToUsize2) -> Self {
        Self { window: PoolingWindow::new(size.to_usize2()), count_include_pad: true }
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: impl ToUsize2) -> Self {
        Self { window: PoolingWindow { stride: stride.to_usize2(), ..self.window }, ..self }
    }

    /// Surrounds the input with zeros, at most half a window wide.
    pub fn padding(self, padding: impl ToUsize2) -> Self {
        Self { window: PoolingWindow { padding: padding.to_usize2(), ..self.window }, ..self }
    }

    /// Whether the padding counts towards the means, as it does by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let resample = self.plan(&x.dims())?;
        x.run("avg_pool2d", resample, [])
    }

    pub(crate) fn plan(&self, dims: &[usize]) -> Result<Resample> {
        let sweep = self.window.plan("avg_pool2d", dims)?;
        let coverage = sweep.coverage();
        let maps = [0, 1].map(|axis| {
            let count = self.count_include_pad.then_some(sweep.windows[axis].size);
            averages(sweep.input[axis], &coverage[axis], count)
        });
        Ok(Resample(maps))
    }
}

/// Average pooling to a given output size, with PyTorch's windows. A size of 1 is global pooling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptiveAvgPool2d((usize, usize));

impl AdaptiveAvgPool2d {
    /// `output` is one number or (height, width).
    pub fn new(output: impl ToUsize2) -> Self {
        Self(output.to_usize2())
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let name = "adaptive_avg_pool2d";
        let maps = resizing(name, &x.dims(), self.0)?
            .map(|axis| averages(axis.0, &adaptive_windows(axis), None));
        x.run(name, Resample(maps), [])
    }
}

/// Divides each window's sum by `count`, or else by its length.
fn averages(input_len: usize, windows: &[Range<usize>], count: Option<usize>) -> AxisMap {
    let average = |window: &Range<usize>| {
        let weight = 1. / count.unwrap_or(window.len()) as f64;
        window.clone().map(|position| (position, weight)).collect()
    };
    AxisMap { input_len, sources: windows.iter().map(average).collect() }
}

image_modules!(AvgPool2d, AdaptiveAvgPool2d);
