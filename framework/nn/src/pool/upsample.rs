use candle_core::{Result, ToUsize2};

use super::resample::Resample;
use super::{image_size, resizing};
use crate::image::Image;
use crate::kernels::resample::AxisMap;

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
    target: Target,
    interpolation: Interpolation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Size((usize, usize)),
    Factor((usize, usize)),
}

impl Upsample2d {
    /// Resizes to `size`: one number or (height, width).
    pub fn to_size(size: impl ToUsize2, interpolation: Interpolation) -> Self {
        Self { target: Target::Size(size.to_usize2()), interpolation }
    }

    /// Multiplies the size by `factor`: one number or (height, width).
    pub fn by_factor(factor: impl ToUsize2, interpolation: Interpolation) -> Self {
        Self { target: Target::Factor(factor.to_usize2()), interpolation }
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let resample = self.plan(&x.dims())?;
        x.run("upsample2d", &resample, [])
    }

    pub(crate) fn plan(&self, dims: &[usize]) -> Result<Resample> {
        let name = "upsample2d";
        let [height, width] = image_size(name, dims)?;
        let size = match self.target {
            Target::Size(size) => size,
            Target::Factor(by) => (height.saturating_mul(by.0), width.saturating_mul(by.1)),
        };
        let maps = resizing(name, dims, size)?.map(|(input_len, output_len)| {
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
