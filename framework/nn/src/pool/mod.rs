//! Pooling and upsampling, which are faster than the `Tensor` methods of the same names.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let x = Tensor::ones((1, 3, 8, 8), DType::F32, &Device::Cpu)?;
//! assert_eq!(x.apply(&nn::MaxPool2d::new(3).stride(2).padding(1))?.dims(), [1, 3, 4, 4]);
//! # Ok::<(), Error>(())
//! ```

mod average;
mod max;
mod resample;
mod upsample;

use std::ops::Range;

use candle_core::{Result, bail};

use crate::kernels::window::{Sweep, Window};
pub use average::{AdaptiveAvgPool2d, AvgPool2d};
pub use max::{AdaptiveMaxPool2d, MaxPool2d};
pub(crate) use resample::Resample;
pub use upsample::{Interpolation, Upsample2d};

/// A pooling window; pairs are (height, width).
#[derive(Clone, Copy, Debug, PartialEq)]
struct Geometry {
    size: (usize, usize),
    stride: (usize, usize),
    padding: (usize, usize),
}

impl Geometry {
    fn new(size: (usize, usize)) -> Self {
        Self { size, stride: size, padding: (0, 0) }
    }

    fn plan(&self, layer: &str, dims: &[usize]) -> Result<Sweep> {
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
        crate::op::check_size(layer, &[height, width, size.0, size.1])?;
        Ok(Sweep { batch: dims[0], input, output: [height, width], windows })
    }
}

fn image_size(layer: &str, dims: &[usize]) -> Result<[usize; 2]> {
    match *dims {
        [_, _, height, width] if !dims[1..].contains(&0) => Ok([height, width]),
        _ => bail!(
            "{layer}: input {dims:?} is not (batch, channels, height, width) with pixels in it"
        ),
    }
}

/// Checks that an image can be resized to `output`, and returns both sizes.
fn resizing(layer: &str, dims: &[usize], output: (usize, usize)) -> Result<[(usize, usize); 2]> {
    let input = image_size(layer, dims)?;
    if output.0 == 0 || output.1 == 0 {
        bail!("{layer}: cannot bring input {dims:?} to a size of {output:?}")
    }
    crate::op::check_size(layer, &[dims[0], dims[1], output.0, output.1])?;
    Ok([(input[0], output.0), (input[1], output.1)])
}

/// The windows of an adaptive pooling along one axis.
fn adaptive_windows((input, output): (usize, usize)) -> Vec<Range<usize>> {
    (0..output).map(|i| i * input / output..((i + 1) * input).div_ceil(output)).collect()
}

/// Implements `Module` through the layer's `apply`.
macro_rules! impl_module {
    ($($layer:ty),*) => {$(
        impl candle_core::Module for $layer {
            fn forward(&self, x: &candle_core::Tensor) -> Result<candle_core::Tensor> {
                self.apply(x.into())?.into_channels_first()
            }
        }
    )*};
}
impl_module!(MaxPool2d, AdaptiveMaxPool2d, AvgPool2d, AdaptiveAvgPool2d, Upsample2d);
