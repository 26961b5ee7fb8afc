//! What a transform does to one picture and its mask, once its random numbers are drawn.

use fast_image_resize::FilterType;

use super::colour::{self, Adjustment};
use super::geometry::{Move, Region, Size};
use super::{Image, Mask, resample};
use crate::Result;

#[derive(Clone, Copy)]
pub(super) enum Change {
    Nothing,
    Move(Move),
    Resize {
        region: Region,
        size: Size,
        filter: FilterType,
    },
    Adjust([Adjustment; 4]),
    Blur {
        kernel_size: usize,
        sigma: f64,
    },
    /// It keeps the number of channels.
    Desaturate,
    ToGrey,
    ToRgb,
}

impl Change {
    pub fn of_image(self, mut image: Image) -> Result<Image> {
        match self {
            Self::Nothing => Ok(image),
            Self::Move(how) => moved(&image, how),
            Self::Resize { region, size, filter } => resample::resize(&image, region, size, filter),
            Self::Adjust(adjustments) => {
                for adjustment in adjustments {
                    adjustment.apply(&mut image);
                }
                Ok(image)
            }
            Self::Blur { kernel_size, sigma } => resample::blur(image, kernel_size, sigma),
            Self::Desaturate if image.channels == 1 => Ok(image),
            Self::Desaturate => Ok(colour::to_rgb(colour::to_grey(image))),
            Self::ToGrey => Ok(colour::to_grey(image)),
            Self::ToRgb => Ok(colour::to_rgb(image)),
        }
    }

    pub fn of_mask(self, mask: Mask) -> Result<Mask> {
        match self {
            Self::Move(how) => mask.moved(how),
            Self::Resize { region, size, .. } => mask.moved(Move::Nearest { region, size }),
            _ => Ok(mask),
        }
    }
}

/// What lies outside the picture is black.
fn moved(image: &Image, how: Move) -> Result<Image> {
    let size = (image.height, image.width);
    let pixels = match image.channels {
        1 => how.apply(&image.pixels, size, 0)?,
        _ => how.apply(image.pixels.as_chunks().0, size, [0; 3])?.into_flattened(),
    };
    let (height, width) = how.result_size(size);
    Image::new(pixels, height, width, image.channels)
}
