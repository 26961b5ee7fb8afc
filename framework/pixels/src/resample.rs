//! Changes to a picture that mix neighbouring pixels: resizing and blurring.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};

use crate::colour::{to_grey, to_rgb};
use crate::geometry::{Region, Size};
use crate::picture::{Picture, pixel_count};
use crate::{Result, message};

pub(crate) fn resize(
    image: &Picture,
    region: Region,
    size: Size,
    filter: FilterType,
) -> Result<Picture> {
    // Each kind of pixel adds a megabyte of code to the build, and files open as RGB anyway.
    if image.channels == 1 {
        return resize(&to_rgb(image.clone()), region, size, filter).map(to_grey);
    }
    if filter == FilterType::Bilinear {
        return convolve(image, region, size, filter);
    }
    // A cubic filter overshoots and is clipped after each axis, so their order matters. Pillow and
    // torchvision take the width first, and `fast_image_resize` the height.
    let (_, width) = size;
    let across = convolve(image, region, (region.height, width), filter)?;
    convolve(&across, Region { top: 0, left: 0, width, ..region }, size, filter)
}

fn convolve(image: &Picture, region: Region, size: Size, filter: FilterType) -> Result<Picture> {
    let (height, width) = size;
    let pixels = vec![0; pixel_count(height, width)? * image.channels];
    let mut resized = Picture::new(pixels, height, width, image.channels)?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).crop(
        region.left as f64,
        region.top as f64,
        region.width as f64,
        region.height as f64,
    );
    let from =
        TypedImageRef::<U8x3>::from_buffer(image.width as u32, image.height as u32, &image.pixels)
            .map_err(message)?;
    let mut to = TypedImage::from_buffer(width as u32, height as u32, &mut resized.pixels)
        .map_err(message)?;
    Resizer::new().resize_typed(&from, &mut to, &options).map_err(message)?;
    Ok(resized)
}

/// With a Gaussian kernel of an odd size, and the picture mirrored at its edges.
pub(crate) fn blur(mut image: Picture, kernel_size: usize, sigma: f64) -> Result<Picture> {
    let Picture { height, width, channels, .. } = image;
    let radius = kernel_size / 2;
    if radius >= height.min(width) {
        return Err(format!(
            "an image of {height} × {width} is too small for a blur of {kernel_size} pixels"
        ));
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
