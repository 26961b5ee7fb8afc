//! Changes to a picture that mix neighbouring pixels: resizing and blurring.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use super::geometry::{Region, Size};
use super::{Image, pixel_count};
use crate::{Error, Result};

pub(super) fn resize(
    image: &Image,
    region: Region,
    size: Size,
    filter: FilterType,
) -> Result<Image> {
    if filter == FilterType::Bilinear {
        return convolve(image, region, size, filter);
    }
    // A cubic filter overshoots and is clipped after each axis, so their order matters. Pillow and
    // torchvision take the width first, and `fast_image_resize` the height.
    let (_, width) = size;
    let across = convolve(image, region, (region.height, width), filter)?;
    convolve(&across, Region { top: 0, left: 0, width, ..region }, size, filter)
}

fn convolve(image: &Image, region: Region, size: Size, filter: FilterType) -> Result<Image> {
    let (height, width) = size;
    let pixels = vec![0; pixel_count(height, width)? * image.channels];
    let mut resized = Image::new(pixels, height, width, image.channels)?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).crop(
        region.left as f64,
        region.top as f64,
        region.width as f64,
        region.height as f64,
    );
    // The untyped `resize` would be compiled for a dozen kinds of pixel.
    let resize = if image.channels == 1 { resize_into::<U8> } else { resize_into::<U8x3> };
    resize(image, &mut resized, &options)?;
    Ok(resized)
}

fn resize_into<P: PixelTrait>(from: &Image, to: &mut Image, options: &ResizeOptions) -> Result<()> {
    let from = TypedImageRef::<P>::from_buffer(from.width as u32, from.height as u32, &from.pixels)
        .map_err(Error::other)?;
    let mut to = TypedImage::from_buffer(to.width as u32, to.height as u32, &mut to.pixels)
        .map_err(Error::other)?;
    Resizer::new().resize_typed(&from, &mut to, options).map_err(Error::other)
}

/// With a Gaussian kernel of an odd size, and the picture mirrored at its edges.
pub(super) fn blur(mut image: Image, kernel_size: usize, sigma: f64) -> Result<Image> {
    let Image { height, width, channels, .. } = image;
    let radius = kernel_size / 2;
    if radius >= height.min(width) {
        return Err(Error::Data(format!(
            "an image of {height} × {width} is too small for a blur of {kernel_size} pixels"
        )));
    }
    let bell = |tap: usize| (-0.5 * ((tap as f64 - radius as f64) / sigma).powi(2)).exp();
    let total: f64 = (0..kernel_size).map(bell).sum();
    let kernel: Vec<f32> = (0..kernel_size).map(|tap| (bell(tap) / total) as f32).collect();
    // The pixel under a tap, when the kernel's middle is at `position`.
    let under = |position: usize, tap: usize, len: usize| {
        let from_start = (position + tap).abs_diff(radius);
        len - 1 - from_start.abs_diff(len - 1)
    };

    let row_len = width * channels;
    let original = image.pixels.clone();
    for (row, to) in image.pixels.chunks_mut(row_len).enumerate() {
        let mut down = vec![0.; row_len];
        for (tap, weight) in kernel.iter().enumerate() {
            let from = &original[under(row, tap, height) * row_len..];
            for (sum, &value) in down.iter_mut().zip(from) {
                *sum += weight * f32::from(value);
            }
        }
        let mut padded = Vec::with_capacity(row_len + 2 * radius * channels);
        for column in 0..width + 2 * radius {
            padded.extend_from_slice(&down[under(column, 0, width) * channels..][..channels]);
        }
        let mut across = vec![0.; row_len];
        for (tap, weight) in kernel.iter().enumerate() {
            for (sum, value) in across.iter_mut().zip(&padded[tap * channels..]) {
                *sum += weight * value;
            }
        }
        for (pixel, sum) in to.iter_mut().zip(across) {
            *pixel = (sum + 0.5) as u8;
        }
    }
    Ok(image)
}
