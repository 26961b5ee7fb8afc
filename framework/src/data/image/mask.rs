//! A label for each pixel.

use std::io::Cursor;
use std::path::Path;

use candle_core::{Device, Tensor};
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer};
use png::{BitDepth, ColorType};

use super::geometry::Move;
use super::pixel_count;
use crate::data::Collate;
use crate::data::collate::common_shape;
use crate::{Error, Result, files};

/// A segmentation mask. A batch of them is a u32 tensor of (samples, height, width).
///
/// [`Image::transform_with_mask`](super::Image::transform_with_mask) moves it with its picture.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    labels: Vec<u32>,
    height: usize,
    width: usize,
    fill: u32,
}

impl Mask {
    /// A mask from its labels, row by row.
    pub fn new(labels: Vec<u32>, height: usize, width: usize) -> Result<Self> {
        if pixel_count(height, width)? != labels.len() {
            return Err(Error::Data(format!(
                "{} labels are not a mask of {height} × {width} pixels",
                labels.len()
            )));
        }
        Ok(Self { labels, height, width, fill: 0 })
    }

    /// Reads a PNG file: the indices of one with a palette, or the values of a grey one of up to 16 bits.
    /// It is turned upright as viewers show it, and any alpha channel is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        Self::decode(&bytes)
            .map_err(|error| Error::Data(format!("{path:?} is not a mask in a PNG file: {error}")))
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        // Unlike the `image` crate, this leaves indices as they are.
        let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info().map_err(Error::other)?;
        let (width, height) = reader.info().size();
        let mut labels = Vec::with_capacity(pixel_count(height as usize, width as usize)?);
        let mut packed = vec![0; reader.output_buffer_size().unwrap_or(0)];
        let frame = reader.next_frame(&mut packed).map_err(Error::other)?;
        let has_colours = matches!(frame.color_type, ColorType::Rgb | ColorType::Rgba);
        for row in packed[..frame.buffer_size()].chunks(frame.line_size) {
            let sample = |position| unpack(row, position, frame.bit_depth as usize);
            for column in 0..frame.width as usize {
                let first = column * frame.color_type.samples();
                let label = sample(first);
                if has_colours && [sample(first + 1), sample(first + 2)] != [label; 2] {
                    return Err(Error::other(
                        "it has colours and no palette; save it with one, or look up the colours of Image::open \
                         and use Mask::new",
                    ));
                }
                labels.push(label);
            }
        }

        let stored = ImageBuffer::from_raw(frame.width, frame.height, labels);
        let mut mask = DynamicImage::ImageLuma16(stored.expect("there is a label for each pixel"));
        let exif = reader.info().exif_metadata.as_deref();
        if let Some(orientation) = exif.and_then(Orientation::from_exif_chunk) {
            mask.apply_orientation(orientation);
        }
        let upright = mask.into_luma16();
        let labels = upright.iter().copied().map(u32::from).collect();
        Self::new(labels, upright.height() as usize, upright.width() as usize)
    }

    /// Writes a grey PNG file of 16 bits, whose values are the labels.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut samples = Vec::with_capacity(2 * self.labels.len());
        for &label in &self.labels {
            let sample = u16::try_from(label)
                .map_err(|_| Error::Data(format!("label {label} is too large for a PNG file")))?;
            samples.extend(sample.to_be_bytes());
        }
        files::write_atomically(path.as_ref(), |file| {
            let mut encoder = png::Encoder::new(file, self.width as u32, self.height as u32);
            encoder.set_depth(BitDepth::Sixteen);
            let mut writer = encoder.write_header()?;
            writer.write_image_data(&samples)?;
            Ok(writer.finish()?)
        })
    }

    /// Changes each label: to make classes of 0 and 255, say, with `|label| label / 255`.
    pub fn map(self, change: impl FnMut(u32) -> u32) -> Self {
        Self { labels: self.labels.into_iter().map(change).collect(), ..self }
    }

    /// The label that padding and rotating bring in, instead of 0: usually one that the loss ignores.
    pub fn fill(self, fill: u32) -> Self {
        Self { fill, ..self }
    }

    /// The labels, row by row.
    pub fn labels(&self) -> &[u32] {
        &self.labels
    }

    /// Height and width.
    pub fn dims(&self) -> [usize; 2] {
        [self.height, self.width]
    }

    pub(super) fn moved(&self, how: Move) -> Result<Self> {
        let size = (self.height, self.width);
        let (height, width) = how.result_size(size);
        Ok(Self { labels: how.apply(&self.labels, size, self.fill)?, height, width, ..*self })
    }
}

/// The sample at `position` in a PNG row whose samples have this many `bits`, the highest first.
fn unpack(row: &[u8], position: usize, bits: usize) -> u16 {
    if bits == 16 {
        return u16::from_be_bytes([row[2 * position], row[2 * position + 1]]);
    }
    let start = position * bits;
    (u16::from(row[start / 8]) >> (8 - bits - start % 8)) & ((1 << bits) - 1)
}

impl Collate for Mask {
    type Batch = Tensor;

    fn collate(masks: Vec<Self>) -> Result<Tensor> {
        let [height, width] = common_shape(&masks, Mask::dims)?;
        let labels = masks.iter().map(Mask::labels).collect::<Vec<_>>().concat();
        Ok(Tensor::from_vec(labels, (masks.len(), height, width), &Device::Cpu)?)
    }

    fn bytes(&self) -> usize {
        size_of_val(self.labels())
    }
}
