//! The square pictures that `clip` and `mae` take.

use candle_lightning::data::{Image, Normalize, Transform};
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use candle_lightning::{check_count, ensure_config};
use serde::{Deserialize, Serialize};

use crate::fashion_mnist::SIDE;

/// Their size, and how they are cut into tokens. The default is Fashion-MNIST's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Format {
    /// The height and the width.
    pub size: usize,
    /// 1 or 3.
    pub channels: usize,
    /// The height and the width of a token.
    pub patch: usize,
}

impl Default for Format {
    fn default() -> Self {
        Self { size: SIDE, channels: 1, patch: 4 }
    }
}

impl Format {
    /// The patches in a picture.
    pub fn tokens(self) -> Result<usize> {
        let Self { size, channels, patch } = self;
        check_count("model.pictures.size", size, 4096)?;
        ensure_config!(
            matches!(channels, 1 | 3),
            "model.pictures.channels must be 1 or 3, got {channels}"
        );
        ensure_config!(
            size.is_multiple_of(patch),
            "model.pictures.size = {size} does not divide into patches of {patch}"
        );
        Ok((size / patch).pow(2))
    }

    /// Brings an image to this format, with a random crop if it `is_augmented`.
    pub fn fit(self, image: Image, is_augmented: bool, rng: &mut Rng) -> Result<Image> {
        let colour = if self.channels == 1 { Transform::Grayscale } else { Transform::Rgb };
        let (image, size) = (colour.apply(image, rng)?, self.size);
        match image.dims() {
            _ if is_augmented => {
                Transform::RandomResizedCrop { size: (size, size), scale: (0.5, 1.) }
                    .apply(image, rng)
            }
            [_, height, width] if (height, width) == (size, size) => Ok(image),
            _ => image.transform(
                &[Transform::ResizeShorter(size), Transform::CenterCrop(size, size)],
                rng,
            ),
        }
    }

    /// From (batch, channels, size, size) of u8 to (batch, tokens, a patch's values) from -1 to 1.
    pub fn patches(self, images: &Tensor) -> Result<Tensor> {
        let (Self { size, channels, patch }, batch) = (self, images.dim(0)?);
        let grid = Normalize::new(&[0.5], &[0.5]).forward(images)?.reshape((
            batch,
            channels,
            size / patch,
            patch,
            size / patch,
            patch,
        ))?;
        Ok(grid.permute((0, 2, 4, 1, 3, 5))?.reshape((batch, (), self.patch_len()))?)
    }

    /// Undoes [`Self::patches`], to values from 0 to 1.
    pub fn pictures(self, patches: &Tensor) -> Result<Tensor> {
        let (Self { size, channels, patch }, batch) = (self, patches.dim(0)?);
        let grid = patches.affine(0.5, 0.5)?.reshape((
            batch,
            size / patch,
            size / patch,
            channels,
            patch,
            patch,
        ))?;
        Ok(grid.permute((0, 3, 1, 4, 2, 5))?.reshape((batch, channels, size, size))?)
    }

    /// The values in a patch.
    pub fn patch_len(self) -> usize {
        self.channels * self.patch.pow(2)
    }
}
