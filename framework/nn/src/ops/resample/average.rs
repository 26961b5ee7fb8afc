//! Average pooling.

use candle_core::{Module, Result, Shape, Tensor};

use super::{AxisMap, Resample};
use crate::backend::widened;
use crate::ops::image::{Image, image_modules};
use crate::ops::pooling::{Coverage, PoolingWindow, Taps, image_size, resizing};
use crate::ops::{PerAxis, driver, flatten_from, mean, reshape};

/// Average pooling with windows that do not overlap. [`AvgPool2d`] can also pad.
pub fn avg_pool2d(x: &Tensor, size: impl PerAxis<2>) -> Result<Tensor> {
    AvgPool2d::new(size).forward(x)
}

/// Average pooling with windows `stride` apart.
pub fn avg_pool2d_with_stride<T: PerAxis<2>>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    AvgPool2d::new(size).stride(stride).forward(x)
}

/// [`avg_pool2d`] in three dimensions.
pub fn avg_pool3d(x: &Tensor, size: impl PerAxis<3>) -> Result<Tensor> {
    AvgPool3d::new(size).forward(x)
}

/// [`avg_pool2d_with_stride`] in three dimensions.
pub fn avg_pool3d_with_stride<T: PerAxis<3>>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    AvgPool3d::new(size).stride(stride).forward(x)
}

/// The mean of each window over `N` axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AvgPool<const N: usize> {
    window: PoolingWindow<N>,
    count_include_pad: bool,
}

/// Average pooling of (batch, channels, height, width).
pub type AvgPool2d = AvgPool<2>;

/// Average pooling of (batch, channels, depth, height, width).
pub type AvgPool3d = AvgPool<3>;

impl<const N: usize> AvgPool<N> {
    /// Windows of `size` that do not overlap. Sizes are one number, or a tuple with one for each axis.
    pub fn new(size: impl PerAxis<N>) -> Self {
        Self { window: PoolingWindow::new(size.per_axis()), count_include_pad: true }
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: impl PerAxis<N>) -> Self {
        Self { window: PoolingWindow { stride: stride.per_axis(), ..self.window }, ..self }
    }

    /// Surrounds the input with zeros, at most half a window wide.
    pub fn padding(self, padding: impl PerAxis<N>) -> Self {
        Self { window: PoolingWindow { padding: padding.per_axis(), ..self.window }, ..self }
    }

    /// Whether the padding counts towards the means, as it does by default.
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }

    fn maps(&self, name: &str, dims: &[usize]) -> Result<[AxisMap; N]> {
        let axes = self.window.plan(name, dims)?;
        let count = |axis: usize| self.count_include_pad.then_some(self.window.size[axis]);
        Ok(std::array::from_fn(|axis| averages(&axes[axis], count(axis))))
    }
}

impl AvgPool2d {
    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let resample = self.plan(&x.dims())?;
        x.run("avg_pool2d", resample, [])
    }

    pub(crate) fn plan(&self, dims: &[usize]) -> Result<Resample> {
        self.maps("avg_pool2d", dims).map(Resample)
    }
}

impl AvgPool3d {
    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let name = "avg_pool3d";
        resample_volume(name, self.maps(name, &x.dims())?, x)
    }
}

/// Average pooling over `N` axes to a given output size, with PyTorch's windows. A size of 1 is global pooling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptiveAvgPool<const N: usize>([usize; N]);

/// Adaptive average pooling of (batch, channels, height, width).
pub type AdaptiveAvgPool2d = AdaptiveAvgPool<2>;

/// Adaptive average pooling of (batch, channels, depth, height, width).
pub type AdaptiveAvgPool3d = AdaptiveAvgPool<3>;

impl<const N: usize> AdaptiveAvgPool<N> {
    /// `output` is one number, or a tuple with one for each axis.
    pub fn new(output: impl PerAxis<N>) -> Self {
        Self(output.per_axis())
    }

    fn maps(&self, name: &str, dims: &[usize]) -> Result<[AxisMap; N]> {
        Ok(resizing(name, dims, self.0)?.map(|axis| averages(&Coverage::adaptive(axis), None)))
    }
}

impl AdaptiveAvgPool2d {
    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let name = "adaptive_avg_pool2d";
        let maps = self.maps(name, &x.dims())?;
        x.run(name, Resample(maps), [])
    }
}

impl AdaptiveAvgPool3d {
    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let (name, dims) = ("adaptive_avg_pool3d", x.dims());
        match x {
            // Moving the channels would take longer than the means.
            Image::ChannelsFirst(x) if self.0 == [1; 3] => {
                image_size::<3>(name, &dims)?;
                driver::check_float(name, &x)?;
                let means = mean(&flatten_from(&x, 2)?, 2)?;
                reshape(&means, (dims[0], dims[1], 1, 1, 1)).map(Image::ChannelsFirst)
            }
            x => resample_volume(name, self.maps(name, &dims)?, x),
        }
    }
}

image_modules!(AvgPool2d, AvgPool3d, AdaptiveAvgPool2d, AdaptiveAvgPool3d);

/// Divides each window's sum by `count`, or else by its length.
fn averages(axis: &Coverage, count: Option<usize>) -> AxisMap {
    let average = |&taps: &Taps| {
        let weight = 1. / count.unwrap_or(taps.count) as f64;
        axis.positions(taps).map(|position| (position, weight)).collect()
    };
    AxisMap { input_len: axis.input_len, sources: axis.windows.iter().map(average).collect() }
}

/// Resamples a volume as one image, which has the rows of all its planes.
fn resample_volume(name: &'static str, maps: [AxisMap; 3], mut x: Image) -> Result<Image> {
    let [planes, rows, cols] = maps.each_ref().map(|map| map.sources.len());
    let [mut deep, down, across] = maps;
    let (batch, channels, depth, height, width) = Shape::from(x.dims()).dims5()?;
    // Whole planes can be averaged where they lie, which leaves less to move. In 16 bits it would round twice.
    if let Image::ChannelsFirst(volume) = &x
        && 2 * planes <= depth
        && widened(volume.dtype()) == volume.dtype()
    {
        let identity = |len| averages(&Coverage::adaptive((len, len)), None);
        let between = Resample([std::mem::replace(&mut deep, identity(planes)), identity(1)]);
        let stacks = reshape(volume, (batch * channels, depth, 1, height * width))?;
        let fewer = driver::run(name, between, [&stacks])?;
        x = Image::ChannelsFirst(reshape(&fewer, (batch, channels, planes, height, width))?);
    }
    let image = reshape(&x.operand(name)?, (batch, deep.input_len * height, width, channels))?;
    let y = driver::run(name, Resample([deep.merged_with(&down), across]), [&image])?;
    reshape(&y, (batch, planes, rows, cols, channels)).map(Image::ChannelsLast)
}
