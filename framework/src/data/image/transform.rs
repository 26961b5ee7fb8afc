use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use rand::Rng as _;
use serde::{Deserialize, Serialize};

use super::{Image, pixel_count};
use crate::nn::Rng;
use crate::{Error, Result, ensure_config};

/// A change to an image, as in torchvision. Sizes are (height, width), and resizing is bilinear
/// with antialiasing.
///
/// ```
/// use candle_lightning::data::{Image, Transform};
/// use candle_lightning::nn::Rng;
///
/// let steps = [Transform::random_resized_crop(8), Transform::RandomHorizontalFlip];
/// let image = Image::new(vec![7; 20 * 30], 20, 30, 1)?.transform(&steps, &mut Rng::new(0))?;
/// assert_eq!(image.dims(), [1, 8, 8]);
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Transform {
    /// Resizes to exactly this size.
    Resize(usize, usize),
    /// Resizes the shorter side to this, keeping the proportions.
    ResizeShorter(usize),
    /// Cuts out the middle, with black around an image that is too small.
    CenterCrop(usize, usize),
    /// Cuts out a random part.
    RandomCrop {
        /// Of the result.
        size: (usize, usize),
        /// Black pixels to add on every side first.
        padding: usize,
    },
    /// Cuts out a random part with proportions between 3:4 and 4:3, and resizes it.
    RandomResizedCrop {
        /// Of the result.
        size: (usize, usize),
        /// The least and the greatest share of the area.
        scale: (f64, f64),
    },
    /// Mirrors half of the images left to right.
    RandomHorizontalFlip,
    /// Turns RGB into one channel.
    Grayscale,
    /// Turns one channel into RGB.
    Rgb,
}

impl Transform {
    /// A square [`Self::RandomResizedCrop`] of 8% to 100% of the area, as for ImageNet.
    pub fn random_resized_crop(size: usize) -> Self {
        Self::RandomResizedCrop { size: (size, size), scale: (0.08, 1.) }
    }

    /// Applies this one step.
    pub fn apply(self, image: Image, rng: &mut Rng) -> Result<Image> {
        let (height, width) = (image.height, image.width);
        match self {
            Self::Resize(to_height, to_width) => {
                image.resize([0, 0, height, width], (to_height, to_width))
            }
            Self::ResizeShorter(side) => {
                let scaled = |len: usize| len.saturating_mul(side) / height.min(width);
                image.resize([0, 0, height, width], (scaled(height), scaled(width)))
            }
            Self::CenterCrop(to_height, to_width) => {
                let start = |len: usize, to: usize| match (len as f64 - to as f64) / 2. {
                    margin if margin < 0. => margin as isize,
                    margin => margin.round_ties_even() as isize,
                };
                image
                    .crop([start(height, to_height), start(width, to_width)], (to_height, to_width))
            }
            Self::RandomCrop { size, padding } => {
                let mut start = |len: usize, to: usize| {
                    let room = padding
                        .checked_mul(2)
                        .and_then(|both| both.checked_add(len)?.checked_sub(to));
                    room.map(|room| rng.random_range(0..=room).wrapping_sub(padding) as isize).ok_or_else(|| {
                        Error::Data(format!("an image of {height} × {width} padded by {padding} has no crop of {size:?}"))
                    })
                };
                image.crop([start(height, size.0)?, start(width, size.1)?], size)
            }
            Self::RandomResizedCrop { size, scale } => {
                ensure_config!(
                    0. < scale.0 && scale.0 <= scale.1 && scale.1 <= 1.,
                    "a crop's scale must lie within (0, 1], got {scale:?}"
                );
                image.resize(random_region(height, width, scale, rng), size)
            }
            Self::RandomHorizontalFlip => Ok(if rng.random() { image.flipped() } else { image }),
            Self::Rgb if image.channels == 3 => Ok(image),
            Self::Rgb => Image::new(
                image.pixels.iter().flat_map(|&grey| [grey; 3]).collect(),
                height,
                width,
                3,
            ),
            Self::Grayscale if image.channels == 1 => Ok(image),
            Self::Grayscale => {
                let luma = |&[r, g, b]: &[u8; 3]| {
                    ((299 * u32::from(r) + 587 * u32::from(g) + 114 * u32::from(b) + 500) / 1000)
                        as u8
                };
                Image::new(image.pixels.as_chunks().0.iter().map(luma).collect(), height, width, 1)
            }
        }
    }
}

/// Top, left, height and width; the middle of the image if ten draws do not fit.
fn random_region(height: usize, width: usize, scale: (f64, f64), rng: &mut Rng) -> [usize; 4] {
    const WIDEST: f64 = 4. / 3.;
    for _ in 0..10 {
        let area = (height * width) as f64 * rng.random_range(scale.0..=scale.1);
        let ratio = WIDEST.powf(rng.random_range(-1.0..=1.0));
        let (rows, cols) =
            ((area / ratio).sqrt().round() as usize, (area * ratio).sqrt().round() as usize);
        if (1..=height).contains(&rows) && (1..=width).contains(&cols) {
            return [
                rng.random_range(0..=height - rows),
                rng.random_range(0..=width - cols),
                rows,
                cols,
            ];
        }
    }
    let within = |len: usize, other: usize| len.min((other as f64 * WIDEST).round() as usize);
    let (rows, cols) = (within(height, width), within(width, height));
    [(height - rows) / 2, (width - cols) / 2, rows, cols]
}

impl Image {
    /// Applies `steps` in order.
    pub fn transform(self, steps: &[Transform], rng: &mut Rng) -> Result<Self> {
        let mut image = self;
        for (index, step) in steps.iter().enumerate() {
            if let [Transform::ResizeShorter(side), Transform::CenterCrop(height, width), ..] =
                steps[index..]
            {
                image = image.trim_for_crop(side, height.max(width))?;
            }
            image = step.apply(image, rng)?;
        }
        Ok(image)
    }

    /// Enlarging a thin strip would take gigabytes, of which a crop keeps only the middle. So both ends
    /// go first. What is left is still far longer than the crop, and has the same middle.
    fn trim_for_crop(self, side: usize, crop: usize) -> Result<Self> {
        const LONGEST: usize = 16;
        let shorter = self.height.min(self.width);
        let wanted = (LONGEST * shorter).saturating_mul(crop.div_ceil(side.max(1)).max(1));
        let [rows, columns] = [self.height, self.width].map(|len| len.saturating_sub(wanted) / 2);
        if rows + columns == 0 || shorter >= side {
            return Ok(self);
        }
        self.crop(
            [rows as isize, columns as isize],
            (self.height - 2 * rows, self.width - 2 * columns),
        )
    }

    fn flipped(mut self) -> Self {
        for row in self.pixels.chunks_mut(self.width * self.channels) {
            if self.channels == 1 { row.reverse() } else { row.as_chunks_mut::<3>().0.reverse() }
        }
        self
    }

    /// What lies outside the image is black.
    fn crop(&self, [top, left]: [isize; 2], (height, width): (usize, usize)) -> Result<Self> {
        let channels = self.channels;
        let mut pixels = vec![0; pixel_count(height, width)? * channels];
        let (skipped, first) = (left.min(0).unsigned_abs(), left.max(0).unsigned_abs());
        let len = width.saturating_sub(skipped).min(self.width.saturating_sub(first)) * channels;
        for (row, to) in pixels.chunks_mut(width * channels).enumerate().filter(|_| len > 0) {
            if let Some(source) = row.checked_add_signed(top).filter(|&source| source < self.height)
            {
                to[skipped * channels..][..len].copy_from_slice(
                    &self.pixels[(source * self.width + first) * channels..][..len],
                );
            }
        }
        Self::new(pixels, height, width, channels)
    }

    /// Resizes the region with this top, left, height and width.
    fn resize(&self, region: [usize; 4], (height, width): (usize, usize)) -> Result<Self> {
        pixel_count(height, width)?;
        let [top, left, rows, cols] = region.map(|len| len as f64);
        let options = ResizeOptions::new()
            .resize_alg(ResizeAlg::Convolution(FilterType::Bilinear))
            .crop(left, top, cols, rows);
        let mut resized =
            Self::new(vec![0; height * width * self.channels], height, width, self.channels)?;
        // The untyped `resize` would be compiled for a dozen kinds of pixel.
        let resize =
            if self.channels == 1 { Self::resize_into::<U8> } else { Self::resize_into::<U8x3> };
        resize(self, &mut resized, &options).map(|()| resized)
    }

    fn resize_into<P: PixelTrait>(&self, to: &mut Self, options: &ResizeOptions) -> Result<()> {
        let from =
            TypedImageRef::<P>::from_buffer(self.width as u32, self.height as u32, &self.pixels)
                .map_err(Error::other)?;
        let mut to = TypedImage::from_buffer(to.width as u32, to.height as u32, &mut to.pixels)
            .map_err(Error::other)?;
        Resizer::new().resize_typed(&from, &mut to, options).map_err(Error::other)
    }
}
