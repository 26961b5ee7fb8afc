//! Pictures and their masks in memory.

use crate::Result;

/// 16,384 squared. A file that claims more is refused before it is decoded.
const MAX_PIXELS: usize = 1 << 28;

/// Refuses a size that is empty or absurd.
pub fn pixel_count(height: usize, width: usize) -> Result<usize> {
    let count = height.checked_mul(width).filter(|count| (1..=MAX_PIXELS).contains(count));
    count.ok_or_else(|| {
        format!("an image of {height} × {width} pixels is empty or larger than 2^28 pixels")
    })
}

/// A grey or RGB picture of eight bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub(crate) pixels: Vec<u8>,
    pub(crate) height: usize,
    pub(crate) width: usize,
    pub(crate) channels: usize,
}

impl Picture {
    /// A picture from its pixels, row by row, each of 1 or 3 `channels`.
    pub fn new(pixels: Vec<u8>, height: usize, width: usize, channels: usize) -> Result<Self> {
        let count = pixel_count(height, width)?;
        if !matches!(channels, 1 | 3) || count * channels != pixels.len() {
            return Err(format!(
                "{} bytes are not an image of {height} × {width} pixels with {channels} channels (1 or 3)",
                pixels.len()
            ));
        }
        Ok(Self { pixels, height, width, channels })
    }

    /// The pixels, row by row.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// Channels, height and width.
    pub fn dims(&self) -> [usize; 3] {
        [self.channels, self.height, self.width]
    }

    /// Appends one channel after another to `planes`.
    pub fn append_planes(&self, planes: &mut Vec<u8>) {
        if self.channels == 1 {
            return planes.extend_from_slice(&self.pixels);
        }
        let (colours, _) = self.pixels.as_chunks::<3>();
        for channel in 0..3 {
            planes.extend(colours.iter().map(|colour| colour[channel]));
        }
    }
}

/// `value / divisor - shift` for planes of `plane_len` values, which take the pairs of `constants` in turn.
pub fn to_floats(planes: &[u8], plane_len: usize, constants: &[[f32; 2]]) -> Vec<f32> {
    let mut floats = Vec::with_capacity(planes.len());
    for (plane, [divisor, shift]) in planes.chunks(plane_len.max(1)).zip(constants.iter().cycle()) {
        floats.extend(plane.iter().map(|&value| f32::from(value) / divisor - shift));
    }
    floats
}

/// A label for each pixel.
#[derive(Clone, Debug, PartialEq)]
pub struct Labels {
    /// Row by row.
    pub values: Vec<u32>,
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
}
