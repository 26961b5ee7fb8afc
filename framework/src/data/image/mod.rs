//! Images stay eight-bit until they are batched.

mod change;
mod colour;
mod geometry;
mod mask;
mod normalize;
mod resample;
mod transform;

use std::path::Path;

use candle_core::{Device, Tensor};
use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageDecoder};
pub use mask::Mask;
pub use normalize::Normalize;
pub use transform::Transform;

use super::Collate;
use super::collate::common_shape;
use crate::{Error, Result};

/// 16,384 squared. A file that claims more is refused before it is decoded.
const MAX_PIXELS: usize = 1 << 28;

/// A grey or RGB image. A batch of them is a u8 tensor of (samples, channels, height, width).
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    pixels: Vec<u8>,
    height: usize,
    width: usize,
    channels: usize,
}

impl Image {
    /// An image from its pixels, row by row, each of 1 or 3 `channels`.
    pub fn new(pixels: Vec<u8>, height: usize, width: usize, channels: usize) -> Result<Self> {
        if pixel_count(height, width)? * channels.min(4) != pixels.len()
            || !matches!(channels, 1 | 3)
        {
            return Err(Error::Data(format!(
                "{} bytes are not an image of {height} × {width} pixels with {channels} channels (1 or 3)",
                pixels.len()
            )));
        }
        Ok(Self { pixels, height, width, channels })
    }

    /// Decodes a JPEG, PNG, BMP, GIF, PNM, TIFF or WebP file, whatever its extension, to RGB. It is
    /// turned upright as viewers show it, and any alpha channel is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        Self::decode(&bytes).map_err(|error| {
            Error::Data(format!("{path:?} is not a whole image of a known format: {error}"))
        })
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let reader = image::ImageReader::new(std::io::Cursor::new(bytes))
            .with_guessed_format()
            .map_err(Error::other)?;
        if reader.format() == Some(image::ImageFormat::Jpeg) && !is_whole_jpeg(bytes) {
            return Err(Error::other("the file is cut short"));
        }
        let mut decoder = reader.into_decoder().map_err(Error::other)?;
        let (width, height) = decoder.dimensions();
        pixel_count(height as usize, width as usize)?;
        // Viewers show a picture with damaged metadata as it is stored.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut decoded = DynamicImage::from_decoder(decoder).map_err(Error::other)?;
        decoded.apply_orientation(orientation);
        let (width, height) = decoded.dimensions();
        Self::new(decoded.into_rgb8().into_raw(), height as usize, width as usize, 3)
    }

    /// The pixels, row by row.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// Channels, height and width.
    pub fn dims(&self) -> [usize; 3] {
        [self.channels, self.height, self.width]
    }
}

/// The decoder fills a truncated JPEG with grey and says nothing, so walk its markers to the one that
/// ends it. Thumbnails lie inside segments, and phones append videos and depth maps after that end.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const END: u8 = 0xd9;
    let mut rest = bytes;
    while let Some(at) = rest.iter().position(|&byte| byte == 0xff) {
        let skipped = match rest[at + 1..] {
            [END, ..] => return true,
            // Padding, an escaped byte of compressed data, or a marker without a length.
            [0xff | 0x00 | 0x01 | 0xd0..=0xd8, ..] => 1,
            [_, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            _ => return false,
        };
        rest = rest.get(at + skipped..).unwrap_or_default();
    }
    false
}

pub(super) fn pixel_count(height: usize, width: usize) -> Result<usize> {
    height.checked_mul(width).filter(|count| (1..=MAX_PIXELS).contains(count)).ok_or_else(|| {
        Error::Data(format!(
            "an image of {height} × {width} pixels is empty or larger than 2^28 pixels"
        ))
    })
}

impl Collate for Image {
    type Batch = Tensor;

    fn collate(images: Vec<Self>) -> Result<Tensor> {
        let [channels, height, width] = common_shape(&images, Image::dims)?;
        let mut planes = Vec::with_capacity(images.len() * channels * height * width);
        for image in &images {
            if channels == 1 {
                planes.extend_from_slice(&image.pixels);
            } else {
                (0..3).for_each(|channel| {
                    planes.extend(image.pixels.as_chunks::<3>().0.iter().map(|rgb| rgb[channel]))
                });
            }
        }
        Ok(Tensor::from_vec(planes, (images.len(), channels, height, width), &Device::Cpu)?)
    }

    fn bytes(&self) -> usize {
        self.pixels.len()
    }
}
