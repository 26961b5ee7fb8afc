use candle_lightning_pixels::{Adjustment, Change, FilterType, Move, Region, Size};
use rand::Rng as _;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::{Image, Mask};
use crate::nn::Rng;
use crate::{Error, Result, ensure_config};

/// A change to an image, as in torchvision. Sizes are (height, width), and ranges are (least,
/// greatest). Resizing is antialiased, and bilinear unless its name says otherwise.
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
    /// [`Self::Resize`], bicubic.
    BicubicResize(usize, usize),
    /// [`Self::ResizeShorter`], bicubic.
    BicubicResizeShorter(usize),
    /// [`Self::RandomResizedCrop`], bicubic.
    BicubicRandomResizedCrop {
        /// Of the result.
        size: (usize, usize),
        /// The range of the share of the area.
        scale: (f64, f64),
    },
    /// Mirrors half of the images top to bottom.
    RandomVerticalFlip,
    /// Turns counter-clockwise about the centre, to the nearest pixels, with black in the corners.
    RandomRotation {
        /// The range of the angle.
        degrees: (f64, f64),
    },
    /// Makes these four changes, in a random order.
    ColorJitter {
        /// The range of the factor.
        brightness: (f64, f64),
        /// The range of the factor.
        contrast: (f64, f64),
        /// The range of the factor.
        saturation: (f64, f64),
        /// The range of the turn of the colour wheel, within ±0.5.
        hue: (f64, f64),
        /// The share of the images that it changes.
        probability: f64,
    },
    /// Blurs, with the image mirrored at its edges.
    GaussianBlur {
        /// An odd number of pixels.
        kernel_size: usize,
        /// The range of the standard deviation.
        sigma: (f64, f64),
        /// The share of the images that it changes.
        probability: f64,
    },
    /// Takes the colour out of some images, and keeps their channels.
    RandomGrayscale {
        /// The share of the images that it changes.
        probability: f64,
    },
    /// [`Self::CenterCrop`] as in `transformers`: of an odd margin, the top and the left get the smaller half.
    CenterCropRoundedDown(usize, usize),
}

impl Transform {
    /// A square [`Self::RandomResizedCrop`] of 8% to 100% of the area, as for ImageNet.
    pub fn random_resized_crop(size: usize) -> Self {
        Self::RandomResizedCrop { size: (size, size), scale: (0.08, 1.) }
    }

    /// A [`Self::ColorJitter`] of every image, with torchvision's arguments: how far each may stray.
    pub fn color_jitter(brightness: f64, contrast: f64, saturation: f64, hue: f64) -> Self {
        let around_one = |spread: f64| ((1. - spread).max(0.), 1. + spread);
        Self::ColorJitter {
            brightness: around_one(brightness),
            contrast: around_one(contrast),
            saturation: around_one(saturation),
            hue: (-hue, hue),
            probability: 1.,
        }
    }

    /// Applies this one step.
    pub fn apply(self, image: Image, rng: &mut Rng) -> Result<Image> {
        let change = self.draw(image.size(), rng)?;
        image.changed(change)
    }

    /// Decides what to do to an image of this size.
    fn draw(self, original: Size, rng: &mut Rng) -> Result<Change> {
        let (height, width) = original;
        let whole = Region { top: 0, left: 0, height, width };
        let filter = self.filter();
        Ok(match self {
            Self::Resize(to_height, to_width) | Self::BicubicResize(to_height, to_width) => {
                Change::Resize { region: whole, size: (to_height, to_width), filter }
            }
            Self::ResizeShorter(side) | Self::BicubicResizeShorter(side) => {
                let scaled = |len: usize| len.saturating_mul(side) / height.min(width);
                Change::Resize { region: whole, size: (scaled(height), scaled(width)), filter }
            }
            Self::RandomResizedCrop { size, scale }
            | Self::BicubicRandomResizedCrop { size, scale } => {
                Change::Resize { region: random_region(original, scale, rng)?, size, filter }
            }
            Self::CenterCrop(to_height, to_width) => {
                Change::Move(center_crop(original, (to_height, to_width), f64::round_ties_even))
            }
            Self::CenterCropRoundedDown(to_height, to_width) => {
                Change::Move(center_crop(original, (to_height, to_width), f64::floor))
            }
            Self::RandomCrop { size, padding } => {
                Change::Move(random_crop(original, size, padding, rng)?)
            }
            Self::RandomHorizontalFlip => half_of_the_time(Move::FlipHorizontally, rng),
            Self::RandomVerticalFlip => half_of_the_time(Move::FlipVertically, rng),
            Self::RandomRotation { degrees } => {
                let degrees = draw_within("a rotation's degrees", degrees, (-360., 360.), rng)?;
                Change::Move(Move::Rotate { degrees })
            }
            Self::ColorJitter { brightness, contrast, saturation, hue, probability } => {
                const FACTORS: (f64, f64) = (0., 255.);
                let mut draw = |name, range, bounds| {
                    draw_within(name, range, bounds, rng).map(|value| value as f32)
                };
                let mut adjustments = [
                    Adjustment::Brightness(draw("a jitter's brightness", brightness, FACTORS)?),
                    Adjustment::Contrast(draw("a jitter's contrast", contrast, FACTORS)?),
                    Adjustment::Saturation(draw("a jitter's saturation", saturation, FACTORS)?),
                    Adjustment::Hue(draw("a jitter's hue", hue, (-0.5, 0.5))?),
                ];
                adjustments.shuffle(rng);
                sometimes(Change::Adjust(adjustments), probability, rng)?
            }
            Self::GaussianBlur { kernel_size, sigma, probability } => {
                ensure_config!(
                    kernel_size % 2 == 1,
                    "a blur's kernel_size must be odd, got {kernel_size}"
                );
                let sigma = draw_within("a blur's sigma", sigma, (1e-6, 1e6), rng)?;
                sometimes(Change::Blur { kernel_size, sigma }, probability, rng)?
            }
            Self::RandomGrayscale { probability } => {
                sometimes(Change::Desaturate, probability, rng)?
            }
            Self::Grayscale => Change::ToGrey,
            Self::Rgb => Change::ToRgb,
        })
    }

    fn filter(self) -> FilterType {
        match self {
            // The cubic of Pillow, and of torchvision when it antialiases.
            Self::BicubicResize(..)
            | Self::BicubicResizeShorter(_)
            | Self::BicubicRandomResizedCrop { .. } => FilterType::CatmullRom,
            _ => FilterType::Bilinear,
        }
    }
}

fn half_of_the_time(how: Move, rng: &mut Rng) -> Change {
    if rng.random() { Change::Move(how) } else { Change::Nothing }
}

fn sometimes(change: Change, probability: f64, rng: &mut Rng) -> Result<Change> {
    ensure_config!(
        (0.0..=1.0).contains(&probability),
        "a transform's probability must be from 0 to 1, got {probability}"
    );
    Ok(if rng.random_bool(probability) { change } else { Change::Nothing })
}

fn draw_within(name: &str, range: (f64, f64), bounds: (f64, f64), rng: &mut Rng) -> Result<f64> {
    let (least, greatest) = range;
    let (lower_bound, upper_bound) = bounds;
    ensure_config!(
        lower_bound <= least && least <= greatest && greatest <= upper_bound,
        "{name} must be a rising range within {bounds:?}, got {range:?}"
    );
    Ok(rng.random_range(least..=greatest))
}

fn center_crop((height, width): Size, size: Size, round: fn(f64) -> f64) -> Move {
    let start = |len: usize, to: usize| match (len as f64 - to as f64) / 2. {
        margin if margin < 0. => margin as isize,
        margin => round(margin) as isize,
    };
    let (to_height, to_width) = size;
    Move::Crop { top: start(height, to_height), left: start(width, to_width), size }
}

fn random_crop((height, width): Size, size: Size, padding: usize, rng: &mut Rng) -> Result<Move> {
    let mut start = |len: usize, to: usize| {
        let padded = padding.checked_mul(2).and_then(|both| both.checked_add(len));
        match padded.and_then(|padded| padded.checked_sub(to)) {
            Some(room) => Ok(rng.random_range(0..=room).wrapping_sub(padding) as isize),
            None => Err(Error::Data(format!(
                "an image of {height} × {width} padded by {padding} has no crop of {size:?}"
            ))),
        }
    };
    let (to_height, to_width) = size;
    Ok(Move::Crop { top: start(height, to_height)?, left: start(width, to_width)?, size })
}

/// The middle of the image if ten draws do not fit.
fn random_region((height, width): Size, scale: (f64, f64), rng: &mut Rng) -> Result<Region> {
    const WIDEST: f64 = 4. / 3.;
    let (least, greatest) = scale;
    ensure_config!(
        0. < least && least <= greatest && greatest <= 1.,
        "a crop's scale must lie within (0, 1], got {scale:?}"
    );
    for _ in 0..10 {
        let area = (height * width) as f64 * rng.random_range(least..=greatest);
        let ratio = WIDEST.powf(rng.random_range(-1.0..=1.0));
        let rows = (area / ratio).sqrt().round() as usize;
        let columns = (area * ratio).sqrt().round() as usize;
        if (1..=height).contains(&rows) && (1..=width).contains(&columns) {
            let top = rng.random_range(0..=height - rows);
            let left = rng.random_range(0..=width - columns);
            return Ok(Region { top, left, height: rows, width: columns });
        }
    }
    let within = |len: usize, other: usize| len.min((other as f64 * WIDEST).round() as usize);
    let rows = within(height, width);
    let columns = within(width, height);
    Ok(Region {
        top: (height - rows) / 2,
        left: (width - columns) / 2,
        height: rows,
        width: columns,
    })
}

/// Enlarging a thin strip would take gigabytes, of which a centre crop keeps only the middle. So if the
/// `steps` begin with those two, both ends go first. What is left is still far longer than the crop, and
/// has the same middle.
fn trim_for_crop((height, width): Size, steps: &[Transform]) -> Change {
    const LONGEST: usize = 16;
    let [
        Transform::ResizeShorter(side) | Transform::BicubicResizeShorter(side),
        Transform::CenterCrop(crop_height, crop_width)
        | Transform::CenterCropRoundedDown(crop_height, crop_width),
        ..,
    ] = *steps
    else {
        return Change::Nothing;
    };
    let shorter = height.min(width);
    let crops = crop_height.max(crop_width).div_ceil(side.max(1)).max(1);
    let wanted = (LONGEST * shorter).saturating_mul(crops);
    let [rows, columns] = [height, width].map(|len| len.saturating_sub(wanted) / 2);
    if rows + columns == 0 || shorter >= side {
        return Change::Nothing;
    }
    let size = (height - 2 * rows, width - 2 * columns);
    Change::Move(Move::Crop { top: rows as isize, left: columns as isize, size })
}

impl Image {
    /// Applies `steps` in order.
    pub fn transform(self, steps: &[Transform], rng: &mut Rng) -> Result<Self> {
        self.transform_noting(steps, rng, |_| {})
    }

    /// [`Self::transform`], which crops, flips, turns and resizes the `mask` alike. Labels are never mixed:
    /// each pixel takes the nearest one.
    pub fn transform_with_mask(
        self,
        mask: Mask,
        steps: &[Transform],
        rng: &mut Rng,
    ) -> Result<(Self, Mask)> {
        let [mask_height, mask_width] = mask.dims();
        let (height, width) = self.size();
        if [height, width] != mask.dims() {
            return Err(Error::Data(format!(
                "an image of {height} × {width} pixels has a mask of {mask_height} × {mask_width}"
            )));
        }
        let mut changes = Vec::new();
        let image = self.transform_noting(steps, rng, |change| changes.push(change))?;
        let mask = changes.into_iter().try_fold(mask, Mask::changed)?;
        Ok((image, mask))
    }

    fn transform_noting(
        mut self,
        steps: &[Transform],
        rng: &mut Rng,
        mut note: impl FnMut(Change),
    ) -> Result<Self> {
        for (index, step) in steps.iter().enumerate() {
            let trim = trim_for_crop(self.size(), &steps[index..]);
            note(trim);
            self = self.changed(trim)?;
            let change = step.draw(self.size(), rng)?;
            note(change);
            self = self.changed(change)?;
        }
        Ok(self)
    }
}
