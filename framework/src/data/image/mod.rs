//! Images stay eight-bit until they are batched.

mod normalize;
mod transform;

use std::path::Path;

use candle_core::{Device, Tensor};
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

    /// Decodes a PNG or JPEG file, whatever its extension, to RGB. Any alpha channel is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        Self::decode(&bytes).map_err(|error| {
            Error::Data(format!("{path:?} is not a whole PNG or JPEG image: {error}"))
        })
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let reader = image::ImageReader::new(std::io::Cursor::new(bytes))
            .with_guessed_format()
            .map_err(Error::other)?;
        if reader.format() == Some(image::ImageFormat::Jpeg) && !is_whole_jpeg(bytes) {
            return Err(Error::other("the file is cut short"));
        }
        let decoder = reader.into_decoder().map_err(Error::other)?;
        let (width, height) = image::ImageDecoder::dimensions(&decoder);
        pixel_count(height as usize, width as usize)?;
        let rgb = image::DynamicImage::from_decoder(decoder).map_err(Error::other)?.into_rgb8();
        Self::new(rgb.into_raw(), height as usize, width as usize, 3)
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

/// The decoder fills a truncated JPEG with grey and says nothing, so look for an end marker after
/// the start of the last scan. Neither marker can occur in compressed data.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const END: [u8; 2] = [0xff, 0xd9];
    const SCAN: [u8; 2] = [0xff, 0xda];
    bytes
        .windows(2)
        .rev()
        .find(|pair| *pair == END || *pair == SCAN)
        .is_some_and(|pair| pair == END)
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
}
