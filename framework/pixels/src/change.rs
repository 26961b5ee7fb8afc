//! What a transform does to one picture and its mask, once its random numbers are drawn.

use fast_image_resize::FilterType;

use crate::colour::{self, Adjustment};
use crate::geometry::{Move, Region, Size};
use crate::picture::{Labels, Picture};
use crate::{Result, resample};

#[derive(Clone, Copy)]
pub enum Change {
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
    pub fn of_picture(self, mut image: Picture) -> Result<Picture> {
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

    /// `fill` is the label that surrounds the mask.
    pub fn of_labels(self, labels: Labels, fill: u32) -> Result<Labels> {
        let how = match self {
            Self::Move(how) => how,
            Self::Resize { region, size, .. } => Move::Nearest { region, size },
            _ => return Ok(labels),
        };
        let size = (labels.height, labels.width);
        let (height, width) = how.result_size(size);
        Ok(Labels { values: how.apply(&labels.values, size, fill)?, height, width })
    }
}

/// What lies outside the picture is black.
fn moved(image: &Picture, how: Move) -> Result<Picture> {
    let size = (image.height, image.width);
    let pixels = match image.channels {
        1 => how.apply(&image.pixels, size, 0)?,
        _ => how.apply(image.pixels.as_chunks().0, size, [0; 3])?.into_flattened(),
    };
    let (height, width) = how.result_size(size);
    Picture::new(pixels, height, width, image.channels)
}
