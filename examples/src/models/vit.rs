use candle_lightning::candle;
use candle_lightning::nn::{Conv2d, Conv2dConfig, LayerNorm, Sequential, ops};
use candle_lightning::prelude::*;

use super::Hparams;
use super::transformer::{EPS, Transformer, learned};
use crate::fashion_mnist::SIDE;

const PATCH: usize = 4;

/// From images to the mean of their tokens.
pub(super) struct Vit {
    patch: Conv2d,
    positions: Tensor,
    blocks: Sequential,
    norm: LayerNorm,
}

impl Vit {
    pub fn new(&Hparams { width, depth, heads, .. }: &Hparams, vb: &VarBuilder) -> Result<Self> {
        let patches = Conv2dConfig { stride: PATCH, ..Default::default() };
        Ok(Self {
            patch: nn::conv2d(1, width, PATCH, patches, vb.pp("patch"))?,
            positions: learned(&[(SIDE / PATCH).pow(2), width], "pos", vb)?,
            blocks: Transformer { width, depth, heads }.build("model", false, vb.pp("blocks"))?,
            norm: nn::layer_norm(width, EPS, vb.pp("ln"))?,
        })
    }
}

impl Module for Vit {
    fn forward(&self, images: &Tensor) -> candle::Result<Tensor> {
        let tokens = ops::transpose(&ops::flatten_from(&images.apply(&self.patch)?, 2)?)?;
        ops::mean(&ops::add(&tokens, &self.positions)?.apply(&self.blocks)?.apply(&self.norm)?, 1)
    }
}
