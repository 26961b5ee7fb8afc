//! The pooling and upsampling layers under the names of `Tensor`'s methods.

use candle_core::{Module, Result, Tensor, ToUsize2, bail};

use crate::pool::{AvgPool2d, Interpolation, MaxPool2d, Upsample2d};

/// Max pooling with windows that do not overlap. [`MaxPool2d`] can also pad.
pub fn max_pool2d(x: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    MaxPool2d::new(size).forward(x)
}

/// Max pooling with windows `stride` apart.
pub fn max_pool2d_with_stride<T: ToUsize2>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    MaxPool2d::new(size).stride(stride).forward(x)
}

/// Average pooling with windows that do not overlap. [`AvgPool2d`] can also pad.
pub fn avg_pool2d(x: &Tensor, size: impl ToUsize2) -> Result<Tensor> {
    AvgPool2d::new(size).forward(x)
}

/// Average pooling with windows `stride` apart.
pub fn avg_pool2d_with_stride<T: ToUsize2>(x: &Tensor, size: T, stride: T) -> Result<Tensor> {
    AvgPool2d::new(size).stride(stride).forward(x)
}

/// Resizes (batch, channels, length) by repeating elements.
pub fn upsample_nearest1d(x: &Tensor, length: usize) -> Result<Tensor> {
    let &[batch, channels, input] = x.dims() else {
        bail!("upsample_nearest1d: input {:?} is not (batch, channels, length)", x.dims())
    };
    let resized = upsample_nearest2d(&super::reshape(x, (batch, channels, 1, input))?, 1, length)?;
    super::reshape(&resized, (batch, channels, length))
}

/// Resizes an image by repeating pixels.
pub fn upsample_nearest2d(x: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    Upsample2d::to_size((height, width), Interpolation::Nearest).forward(x)
}

/// Resizes an image by blending pixels.
pub fn upsample_bilinear2d(
    x: &Tensor,
    height: usize,
    width: usize,
    align_corners: bool,
) -> Result<Tensor> {
    Upsample2d::to_size((height, width), Interpolation::Bilinear { align_corners }).forward(x)
}
