use candle_core::{DType, Tensor};
use image::ImageEncoder;

use crate::{Error, Result};

/// Something to log that is not a number.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Media {
    /// A picture.
    Image {
        /// The PNG file's bytes.
        png: Vec<u8>,
        /// In pixels.
        height: usize,
        /// In pixels.
        width: usize,
    },
    /// The spread of a tensor's elements.
    Histogram(Histogram),
    /// Markdown.
    Text(String),
}

/// Counts of the finite elements of a tensor, in equally wide buckets from `min` to `max`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Histogram {
    /// The least element.
    pub min: f64,
    /// The greatest element.
    pub max: f64,
    /// The sum of the elements.
    pub sum: f64,
    /// The sum of their squares.
    pub sum_of_squares: f64,
    /// For each bucket.
    pub counts: Vec<f64>,
}

impl Media {
    /// A picture from (channels, height, width), or a grid from a batch of those. There are 1 or 3
    /// channels, of u8 or of floats from 0 to 1.
    pub fn image(images: &Tensor) -> Result<Self> {
        let (count, channels, height, width) = match *images.dims() {
            [channels @ (1 | 3), height, width] if images.elem_count() > 0 => {
                (1, channels, height, width)
            }
            [count, channels @ (1 | 3), height, width] if images.elem_count() > 0 => {
                (count, channels, height, width)
            }
            _ => {
                return Err(Error::other(format!(
                    "{:?} is not an image or a batch of images with 1 or 3 channels",
                    images.dims()
                )));
            }
        };
        let scale = if images.dtype() == DType::U8 { 1. } else { 255. };
        let values = images.detach().to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        const GAP: usize = 2;
        let columns = (count as f64).sqrt().ceil() as usize;
        let (grid_height, grid_width) =
            (count.div_ceil(columns) * (height + GAP) - GAP, columns * (width + GAP) - GAP);
        let mut pixels = vec![0; grid_height * grid_width * channels];
        for (line, values) in values.chunks(width).enumerate() {
            let (image, channel, row) =
                (line / height / channels, line / height % channels, line % height);
            let first = (image / columns * (height + GAP) + row) * grid_width
                + image % columns * (width + GAP);
            let targets = pixels[first * channels + channel..].iter_mut().step_by(channels);
            targets.zip(values).for_each(|(pixel, value)| *pixel = (value * scale).round() as u8);
        }
        let (mut png, color) =
            (Vec::new(), if channels == 1 { image::ColorType::L8 } else { image::ColorType::Rgb8 });
        let encoder = image::codecs::png::PngEncoder::new(&mut png);
        encoder
            .write_image(&pixels, grid_width as u32, grid_height as u32, color.into())
            .map_err(Error::other)?;
        Ok(Self::Image { png, height: grid_height, width: grid_width })
    }

    /// A histogram of 64 buckets.
    pub fn histogram(values: &Tensor) -> Result<Self> {
        const BUCKETS: usize = 64;
        // Metal has no f64.
        let values = values.detach().to_device(&candle_core::Device::Cpu)?;
        let mut values = values.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?;
        values.retain(|value| value.is_finite());
        let [min, max] =
            [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick).unwrap_or(0.));
        let mut counts = vec![0.; if max > min { BUCKETS } else { 1 }];
        for value in &values {
            counts[(((value - min) / (max - min) * BUCKETS as f64) as usize).min(BUCKETS - 1)] +=
                1.;
        }
        let (sum, sum_of_squares) =
            (values.iter().sum(), values.iter().map(|value| value * value).sum());
        Ok(Self::Histogram(Histogram { min, max, sum, sum_of_squares, counts }))
    }
}
