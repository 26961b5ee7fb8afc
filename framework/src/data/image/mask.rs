//! A label for each pixel.

use std::path::Path;

use candle_core::{Device, Tensor};
use candle_lightning_pixels::{Change, Labels};
use png::BitDepth;

use super::pixel_count;
use crate::data::Collate;
use crate::data::collate::common_shape;
use crate::{Error, Result, files};

/// A segmentation mask. A batch of them is a u32 tensor of (samples, height, width).
///
/// [`Image::transform_with_mask`](super::Image::transform_with_mask) moves it with its picture.
#[derive(Clone, Debug, PartialEq)]
pub struct Mask {
    labels: Labels,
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
        Ok(Self { labels: Labels { values: labels, height, width }, fill: 0 })
    }

    /// Reads a PNG file: the indices of one with a palette, or the values of a grey one of up to 16 bits.
    /// It is turned upright as viewers show it, and any alpha channel is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
        let labels = Labels::decode(&bytes).map_err(|error| {
            Error::Data(format!("{path:?} is not a mask in a PNG file: {error}"))
        })?;
        Ok(Self { labels, fill: 0 })
    }

    /// Writes a grey PNG file of 16 bits, whose values are the labels.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut samples = Vec::with_capacity(2 * self.labels().len());
        for &label in self.labels() {
            let sample = u16::try_from(label)
                .map_err(|_| Error::Data(format!("label {label} is too large for a PNG file")))?;
            samples.extend(sample.to_be_bytes());
        }
        files::write_atomically(path.as_ref(), |file| {
            let [height, width] = self.dims();
            let mut encoder = png::Encoder::new(file, width as u32, height as u32);
            encoder.set_depth(BitDepth::Sixteen);
            let mut writer = encoder.write_header()?;
            writer.write_image_data(&samples)?;
            Ok(writer.finish()?)
        })
    }

    /// Changes each label: to make classes of 0 and 255, say, with `|label| label / 255`.
    pub fn map(self, change: impl FnMut(u32) -> u32) -> Self {
        let values = self.labels.values.into_iter().map(change).collect();
        Self { labels: Labels { values, ..self.labels }, ..self }
    }

    /// The label that padding and rotating bring in, instead of 0: usually one that the loss ignores.
    pub fn fill(self, fill: u32) -> Self {
        Self { fill, ..self }
    }

    /// The labels, row by row.
    pub fn labels(&self) -> &[u32] {
        &self.labels.values
    }

    /// Height and width.
    pub fn dims(&self) -> [usize; 2] {
        [self.labels.height, self.labels.width]
    }

    pub(super) fn changed(self, change: Change) -> Result<Self> {
        let labels = change.of_labels(self.labels, self.fill).map_err(Error::Data)?;
        Ok(Self { labels, ..self })
    }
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
