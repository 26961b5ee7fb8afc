//! Changes to a picture's colours, with the formulas of torchvision.

use crate::picture::Picture;

#[derive(Clone, Copy)]
pub enum Adjustment {
    /// This and the next two are factors, of which 1 changes nothing.
    Brightness(f32),
    Contrast(f32),
    Saturation(f32),
    /// A share of the colour wheel.
    Hue(f32),
}

fn luma(&[red, green, blue]: &[u8; 3]) -> u8 {
    ((299 * u32::from(red) + 587 * u32::from(green) + 114 * u32::from(blue) + 500) / 1000) as u8
}

pub(crate) fn to_grey(image: Picture) -> Picture {
    if image.channels == 1 {
        return image;
    }
    let (colours, _) = image.pixels.as_chunks();
    Picture { pixels: colours.iter().map(luma).collect(), channels: 1, ..image }
}

pub(crate) fn to_rgb(image: Picture) -> Picture {
    if image.channels == 3 {
        return image;
    }
    let pixels = image.pixels.iter().flat_map(|&grey| [grey; 3]).collect();
    Picture { pixels, channels: 3, ..image }
}

impl Adjustment {
    pub(crate) fn apply(self, image: &mut Picture) {
        match self {
            Self::Brightness(factor) => scale_about(&mut image.pixels, 0., factor),
            Self::Contrast(factor) => {
                let grey = to_grey(image.clone()).pixels;
                let sum: u64 = grey.iter().copied().map(u64::from).sum();
                scale_about(&mut image.pixels, sum as f32 / grey.len() as f32, factor);
            }
            Self::Saturation(factor) => {
                for colour in colours_of(image) {
                    let grey = luma(colour);
                    scale_about(colour, grey.into(), factor);
                }
            }
            Self::Hue(turn) => {
                for colour in colours_of(image) {
                    *colour = turned(*colour, turn);
                }
            }
        }
    }
}

/// A grey picture has none.
fn colours_of(image: &mut Picture) -> &mut [[u8; 3]] {
    if image.channels == 3 { image.pixels.as_chunks_mut().0 } else { &mut [] }
}

/// The cast to a byte saturates.
fn scale_about(values: &mut [u8], centre: f32, factor: f32) {
    for value in values {
        *value = (factor * f32::from(*value) + (1. - factor) * centre) as u8;
    }
}

/// The colour with the same value and saturation, a `turn` further round the wheel.
fn turned(colour: [u8; 3], turn: f32) -> [u8; 3] {
    let [red, green, blue] = colour.map(f32::from);
    let value = red.max(green).max(blue);
    let chroma = value - red.min(green).min(blue);
    if chroma == 0. {
        return colour;
    }
    // In sixths of the wheel, with red at 0, green at 2 and blue at 4.
    let hue = if value == red {
        (green - blue) / chroma
    } else if value == green {
        2. + (blue - red) / chroma
    } else {
        4. + (red - green) / chroma
    };
    [0f32, 2., 4.].map(|primary| {
        let distance = ((hue + 6. * turn - primary + 3.).rem_euclid(6.) - 3.).abs();
        (value - chroma * (distance - 1.).clamp(0., 1.) + 0.5) as u8
    })
}
