//! From the bytes of a file to a picture or a mask.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageBuffer, ImageDecoder};
use png::ColorType;

use crate::picture::{Labels, Picture, pixel_count};
use crate::{Result, message};

impl Picture {
    /// Decodes a file of any known format to RGB, turned upright.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let reader =
            image::ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(message)?;
        if reader.format() == Some(image::ImageFormat::Jpeg) && !is_whole_jpeg(bytes) {
            return Err("the file is cut short".into());
        }
        let mut decoder = reader.into_decoder().map_err(message)?;
        let (width, height) = decoder.dimensions();
        pixel_count(height as usize, width as usize)?;
        // Viewers show a picture with damaged metadata as it is stored.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut decoded = DynamicImage::from_decoder(decoder).map_err(message)?;
        decoded.apply_orientation(orientation);
        let (width, height) = decoded.dimensions();
        Self::new(decoded.into_rgb8().into_raw(), height as usize, width as usize, 3)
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

impl Labels {
    /// Decodes a PNG file with a palette, or a grey one, turned upright.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        // Unlike the `image` crate, this leaves indices as they are.
        let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info().map_err(message)?;
        let (width, height) = reader.info().size();
        let mut labels = Vec::with_capacity(pixel_count(height as usize, width as usize)?);
        let mut packed = vec![0; reader.output_buffer_size().unwrap_or(0)];
        let frame = reader.next_frame(&mut packed).map_err(message)?;
        let has_colours = matches!(frame.color_type, ColorType::Rgb | ColorType::Rgba);
        for row in packed[..frame.buffer_size()].chunks(frame.line_size) {
            let sample = |position| unpack(row, position, frame.bit_depth as usize);
            for column in 0..frame.width as usize {
                let first = column * frame.color_type.samples();
                let label = sample(first);
                if has_colours && [sample(first + 1), sample(first + 2)] != [label; 2] {
                    return Err("it has colours and no palette; save it with one, or look up the colours of Image::open \
                         and use Mask::new".into());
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
        let values = upright.iter().copied().map(u32::from).collect();
        Ok(Self { values, height: upright.height() as usize, width: upright.width() as usize })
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
