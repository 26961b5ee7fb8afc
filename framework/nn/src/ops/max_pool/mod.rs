//! Max pooling.

pub(super) mod cpu;
pub(super) mod cuda;
#[cfg(test)]
mod tests;

use std::ops::Range;

use candle_core::{Module, ToUsize2};

use super::image::{Image, image_modules, with_channels_first};
use super::max;
use super::window::{PoolingWindow, adaptive_windows, resizing};
use crate::ops::prelude::*;

/// Max pooling with windows that do not overlap. [`MaxPool2d`] can also pad.
pub fn max_pool2d(x: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    MaxPool2d::new(size).forward(x)
}

/// Max pooling with windows `stride` apart.
pub fn max_pool2d_with_stride<T: ToUsize2>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    MaxPool2d::new(size).stride(stride).forward(x)
}

/// The maximum of each window of (batch, channels, height, width). The first of equals gets the
/// gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MaxPool2d(PoolingWindow);

impl MaxPool2d {
    /// Windows of `size` that do not overlap. Sizes are one number or (height, width).
    pub fn new(size: impl ToUsize2) -> Self {
        Self(PoolingWindow::new(size.to_usize2()))
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: impl ToUsize2) -> Self {
        Self(PoolingWindow { stride: stride.to_usize2(), ..self.0 })
    }

    /// Lets windows reach past the edges, by at most half their size.
    pub fn padding(self, padding: impl ToUsize2) -> Self {
        Self(PoolingWindow { padding: padding.to_usize2(), ..self.0 })
    }

    pub(crate) fn plan(&self, dims: &[usize]) -> Result<MaxPooling> {
        let sweep = self.0.plan("max_pool2d", dims)?;
        Ok(MaxPooling { batch: sweep.batch, input: sweep.input, windows: sweep.coverage() })
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let pooling = self.plan(&x.dims())?;
        x.run("max_pool2d", pooling, [])
    }
}

/// Max pooling to a given output size, with PyTorch's windows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptiveMaxPool2d((usize, usize));

impl AdaptiveMaxPool2d {
    /// `output` is one number or (height, width).
    pub fn new(output: impl ToUsize2) -> Self {
        Self(output.to_usize2())
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let name = "adaptive_max_pool2d";
        let dims = x.dims();
        let axes = resizing(name, &dims, self.0)?;
        let input = axes.map(|axis| axis.0);
        let windows = axes.map(adaptive_windows);
        x.run(name, MaxPooling { batch: dims[0], input, windows }, [])
    }
}

image_modules!(MaxPool2d, AdaptiveMaxPool2d);

/// The windows of one pooling. Pairs are (height, width).
#[derive(Clone)]
pub(crate) struct MaxPooling {
    batch: usize,
    input: [usize; 2],
    /// The input positions behind each output position; none is empty.
    windows: [Vec<Range<usize>>; 2],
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
        let input = (batch, self.input[0] * self.input[1], channels);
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
            for (axis, windows) in [(3, &self.windows[1]), (2, &self.windows[0])] {
                let size = windows.iter().map(|window| window.len()).max().unwrap_or(1);
                let tap =
                    |window: &Range<usize>, i| window.end.min(window.start + i + 1) as u32 - 1;
                let positions = windows.iter().flat_map(|window| (0..size).map(|i| tap(window, i)));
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
        (self.batch, self.windows[0].len(), self.windows[1].len(), inputs[0].dims()[3]).into()
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}
