//! Resizing by repeating or blending pixels.

use candle_core::{Module, ToUsize2};

use super::{AxisMap, Resample};
use crate::ops::image::{Image, image_modules};
use crate::ops::permute::reshape;
use crate::ops::pooling::{image_size, resizing};
use crate::ops::prelude::*;

/// Resizes (batch, channels, length) by repeating elements.
pub fn upsample_nearest1d(x: &Tensor, length: usize) -> Result<Tensor> {
    let &[batch, channels, input] = x.dims() else {
        bail!("upsample_nearest1d: input {:?} is not (batch, channels, length)", x.dims())
    };
    let resized = upsample_nearest2d(&reshape(x, (batch, channels, 1, input))?, 1, length)?;
    reshape(&resized, (batch, channels, length))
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

/// How [`Upsample2d`] makes new pixels, as in PyTorch's `interpolate`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Interpolation {
    /// Repeats pixels.
    Nearest,
    /// Blends the four nearest pixels.
    Bilinear {
        /// Whether the centres of the corner pixels line up, or else the edges of the images.
        align_corners: bool,
    },
}

/// Resizes (batch, channels, height, width), up or down and by any factor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Upsample2d {
    new_size: NewSize,
    interpolation: Interpolation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum NewSize {
    Exactly((usize, usize)),
    Times((usize, usize)),
}

impl Upsample2d {
    /// Resizes to `size`: one number or (height, width).
    pub fn to_size(size: impl ToUsize2, interpolation: Interpolation) -> Self {
        Self { new_size: NewSize::Exactly(size.to_usize2()), interpolation }
    }

    /// Multiplies the size by `factor`: one number or (height, width).
    pub fn by_factor(factor: impl ToUsize2, interpolation: Interpolation) -> Self {
        Self { new_size: NewSize::Times(factor.to_usize2()), interpolation }
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let resample = self.plan(&x.dims())?;
        x.run("upsample2d", resample, [])
    }

    pub(crate) fn plan(&self, dims: &[usize]) -> Result<Resample> {
        let name = "upsample2d";
        let [height, width] = image_size(name, dims)?;
        let size = match self.new_size {
            NewSize::Exactly(size) => size,
            NewSize::Times(by) => (height.saturating_mul(by.0), width.saturating_mul(by.1)),
        };
        let maps = resizing(name, dims, size.into())?.map(|(input_len, output_len)| {
            let sources =
                (0..output_len).map(|at| self.interpolation.sources(at, input_len, output_len));
            AxisMap { input_len, sources: sources.collect() }
        });
        Ok(Resample(maps))
    }
}

impl Interpolation {
    fn sources(self, position: usize, input_len: usize, output_len: usize) -> Vec<(usize, f64)> {
        let at = position as f64;
        let from = input_len as f64;
        let to = output_len as f64;
        let centre = match self {
            Self::Nearest => return vec![(position * input_len / output_len, 1.)],
            Self::Bilinear { align_corners: true } => at * (from - 1.) / (to - 1.).max(1.),
            Self::Bilinear { align_corners: false } => ((at + 0.5) * from / to - 0.5).max(0.),
        };
        let before = centre as usize;
        let fraction = centre.fract();
        vec![(before, 1. - fraction), ((before + 1).min(input_len - 1), fraction)]
    }
}

image_modules!(Upsample2d);
