//! Images stay eight-bit until they are batched.

mod mask;
mod normalize;
mod transform;

use std::path::Path;

use candle_core::{Device, Tensor};
use candle_lightning_pixels::{self as pixels, Change, Picture, Size};
pub use mask::Mask;
pub use normalize::Normalize;
pub use transform::Transform;

use super::Collate;
use super::collate::common_shape;
use crate::{Error, Result};

/// A grey or RGB image. A batch of them is a u8 tensor of (samples, channels, height, width).
#[derive(Clone, Debug, PartialEq)]
pub struct Image(Picture);

impl Image {
    /// An image from its pixels, row by row, each of 1 or 3 `channels`.
    pub fn new(pixels: Vec<u8>, height: usize, width: usize, channels: usize) -> Result<Self> {
        Picture::new(pixels, height, width, channels).map(Self).map_err(Error::Data)
    }

    /// Decodes a JPEG, PNG, BMP, GIF, PNM, TIFF or WebP file, whatever its extension, to RGB. It is
    /// turned upright as viewers show it, and any alpha channel is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        Picture::decode(&bytes).map(Self).map_err(|error| {
            Error::Data(format!("{path:?} is not a whole image of a known format: {error}"))
        })
    }

    /// The pixels, row by row.
    pub fn pixels(&self) -> &[u8] {
        self.0.pixels()
    }

    /// Channels, height and width.
    pub fn dims(&self) -> [usize; 3] {
        self.0.dims()
    }

    fn size(&self) -> Size {
        let [_, height, width] = self.dims();
        (height, width)
    }

    fn changed(self, change: Change) -> Result<Self> {
        change.of_picture(self.0).map(Self).map_err(Error::Data)
    }
}

pub(super) fn pixel_count(height: usize, width: usize) -> Result<usize> {
    pixels::pixel_count(height, width).map_err(Error::Data)
}

impl Collate for Image {
    type Batch = Tensor;

    fn collate(images: Vec<Self>) -> Result<Tensor> {
        let [channels, height, width] = common_shape(&images, Image::dims)?;
        let mut planes = Vec::with_capacity(images.len() * channels * height * width);
        for image in &images {
            image.0.append_planes(&mut planes);
        }
        Ok(Tensor::from_vec(planes, (images.len(), channels, height, width), &Device::Cpu)?)
    }

    fn bytes(&self) -> usize {
        self.pixels().len()
    }
}
