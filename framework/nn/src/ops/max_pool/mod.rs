//! Max pooling.

pub(super) mod cpu;
pub(super) mod cuda;
#[cfg(test)]
mod tests;

use candle_core::Module;

use super::image::{Image, image_modules, with_channels_first};
use super::pooling::{Coverage, PoolingWindow, Taps, resizing};
use super::{PerAxis, max, reshape};
use crate::ops::prelude::*;

/// Max pooling with windows that do not overlap. [`MaxPool2d`] can also pad and dilate.
pub fn max_pool2d(x: &Tensor, size: impl PerAxis<2>) -> Result<Tensor> {
    MaxPool2d::new(size).forward(x)
}

/// Max pooling with windows `stride` apart.
pub fn max_pool2d_with_stride<T: PerAxis<2>>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    MaxPool2d::new(size).stride(stride).forward(x)
}

/// [`max_pool2d`] in three dimensions.
pub fn max_pool3d(x: &Tensor, size: impl PerAxis<3>) -> Result<Tensor> {
    MaxPool3d::new(size).forward(x)
}

/// [`max_pool2d_with_stride`] in three dimensions.
pub fn max_pool3d_with_stride<T: PerAxis<3>>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    MaxPool3d::new(size).stride(stride).forward(x)
}

/// The maximum of each window over `N` axes. The first of equals gets the gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MaxPool<const N: usize>(PoolingWindow<N>);

/// Max pooling of (batch, channels, height, width).
pub type MaxPool2d = MaxPool<2>;

/// Max pooling of (batch, channels, depth, height, width).
pub type MaxPool3d = MaxPool<3>;

impl<const N: usize> MaxPool<N> {
    /// Windows of `size` that do not overlap. Sizes are one number, or a tuple with one for each axis.
    pub fn new(size: impl PerAxis<N>) -> Self {
        Self(PoolingWindow::new(size.per_axis()))
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: impl PerAxis<N>) -> Self {
        Self(PoolingWindow { stride: stride.per_axis(), ..self.0 })
    }

    /// Lets windows reach past the edges, by at most half their size.
    pub fn padding(self, padding: impl PerAxis<N>) -> Self {
        Self(PoolingWindow { padding: padding.per_axis(), ..self.0 })
    }

    /// Sets the distance between the elements of a window.
    pub fn dilation(self, dilation: impl PerAxis<N>) -> Self {
        Self(PoolingWindow { dilation: dilation.per_axis(), ..self.0 })
    }
}

impl MaxPool2d {
    pub(crate) fn plan(&self, dims: &[usize]) -> Result<MaxPooling> {
        let axes = self.0.plan("max_pool2d", dims)?;
        Ok(MaxPooling { batch: dims[0], axes })
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let pooling = self.plan(&x.dims())?;
        x.run("max_pool2d", pooling, [])
    }
}

impl MaxPool3d {
    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let name = "max_pool3d";
        pool_volume(name, self.0.plan(name, &x.dims())?, x)
    }
}

/// Max pooling over `N` axes to a given output size, with PyTorch's windows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptiveMaxPool<const N: usize>([usize; N]);

/// Adaptive max pooling of (batch, channels, height, width).
pub type AdaptiveMaxPool2d = AdaptiveMaxPool<2>;

/// Adaptive max pooling of (batch, channels, depth, height, width).
pub type AdaptiveMaxPool3d = AdaptiveMaxPool<3>;

impl<const N: usize> AdaptiveMaxPool<N> {
    /// `output` is one number, or a tuple with one for each axis.
    pub fn new(output: impl PerAxis<N>) -> Self {
        Self(output.per_axis())
    }
}

impl AdaptiveMaxPool2d {
    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let (name, dims) = ("adaptive_max_pool2d", x.dims());
        let axes = resizing(name, &dims, self.0)?.map(Coverage::adaptive);
        x.run(name, MaxPooling { batch: dims[0], axes }, [])
    }
}

impl AdaptiveMaxPool3d {
    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let name = "adaptive_max_pool3d";
        pool_volume(name, resizing(name, &x.dims(), self.0)?.map(Coverage::adaptive), x)
    }
}

image_modules!(MaxPool2d, MaxPool3d, AdaptiveMaxPool2d, AdaptiveMaxPool3d);

/// Pools each plane, and then the planes. In that order the first of equals is the one that PyTorch finds.
fn pool_volume(name: &'static str, axes: [Coverage; 3], x: Image) -> Result<Image> {
    let x = x.operand(name)?;
    let (batch, depth, height, width, channels) = x.dims5()?;
    let [planes, rows, cols] = axes.each_ref().map(|axis| axis.windows.len());
    let [deep, down, across] = axes;
    let within = MaxPooling { batch: batch * depth, axes: [down, across] };
    let y = driver::run(name, within, [&reshape(&x, (batch * depth, height, width, channels))?])?;
    // A whole plane counts as the channels of one pixel, which fills the vectors.
    let between = MaxPooling { batch, axes: [deep, Coverage::adaptive((1, 1))] };
    let y = driver::run(name, between, [&reshape(&y, (batch, depth, 1, rows * cols * channels))?])?;
    reshape(&y, (batch, planes, rows, cols, channels)).map(Image::ChannelsLast)
}

/// The windows of one pooling in two dimensions.
#[derive(Clone)]
pub(crate) struct MaxPooling {
    batch: usize,
    /// Down and across.
    axes: [Coverage; 2],
}

impl MaxPooling {
    /// The gradient as a function of `dy`, given the `pixels` of each image that have won its windows.
    fn scatter_composed(
        &self,
        pixels: &Tensor,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        let (batch, height, width, channels) = dy.dims4()?;
        let by_pixel = |x: &Tensor| x.reshape((batch, height * width, channels))?.contiguous();
        let input = (batch, self.axes[0].input_len * self.axes[1].input_len, channels);
        let zeros = Tensor::zeros(input, dy.dtype(), dy.device())?;
        back.give(0, |back| {
            zeros.scatter_add(&by_pixel(pixels)?, &by_pixel(dy)?, 1)?.reshape(back.shape(0))
        })
    }
}

impl Op for MaxPooling {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        with_channels_first(inputs[0], |x| {
            // Along the rows first, so that the first of equals is the one that PyTorch finds.
            let mut x = x.clone();
            for (axis, coverage) in [(3, &self.axes[1]), (2, &self.axes[0])] {
                let windows = &coverage.windows;
                let size = windows.iter().map(|taps| taps.count).max().unwrap_or(1);
                let tap =
                    |taps: Taps, i: usize| coverage.position(taps, i.min(taps.count - 1)) as u32;
                let positions =
                    windows.iter().flat_map(|&taps| (0..size).map(move |i| tap(taps, i)));
                let positions = Tensor::from_iter(positions, x.device())?;
                let taps = x.contiguous()?.index_select(&positions, axis)?;
                let mut dims = x.dims().to_vec();
                dims.splice(axis..=axis, [windows.len(), size]);
                x = max(&taps.reshape(dims)?, axis + 1)?;
            }
            Ok(x)
        })
    }

    fn shape(&self, inputs: &[&Tensor]) -> Shape {
        let [down, across] = &self.axes;
        (self.batch, down.windows.len(), across.windows.len(), inputs[0].dims()[3]).into()
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}
