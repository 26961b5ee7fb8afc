use candle_lightning::candle::{Module, Result, Tensor};
use candle_lightning::nn::{
    self, Conv2d, Conv2dConfig, Init, LayerNorm, Linear, Sequential, VarBuilder, ops,
};

use super::Hparams;
use crate::fashion_mnist::SIDE;

const PATCH: usize = 4;
const EPS: f64 = 1e-5;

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
        let add_block = |blocks: Sequential, i| {
            Block::new(width, heads, vb.pp("blocks").pp(i))
                .map(|block| blocks.add(nn::Block::new(format!("blocks.{i}"), block)))
        };
        Ok(Self {
            patch: nn::conv2d(1, width, PATCH, patches, vb.pp("patch"))?,
            positions: vb.get_with_hints(
                ((SIDE / PATCH).pow(2), width),
                "pos",
                Init::Randn { mean: 0., stdev: 0.02 },
            )?,
            blocks: (0..depth).try_fold(nn::seq(), add_block)?,
            norm: nn::layer_norm(width, EPS, vb.pp("ln"))?,
        })
    }
}

impl Module for Vit {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let tokens = ops::transpose(&ops::flatten_from(&images.apply(&self.patch)?, 2)?)?;
        ops::mean(&ops::add(&tokens, &self.positions)?.apply(&self.blocks)?.apply(&self.norm)?, 1)
    }
}

/// A pre-norm transformer block.
struct Block {
    heads: usize,
    ln1: LayerNorm,
    qkv: Linear,
    proj: Linear,
    ln2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
}

impl Block {
    fn new(width: usize, heads: usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            heads,
            ln1: nn::layer_norm(width, EPS, vb.pp("ln1"))?,
            qkv: nn::linear(width, 3 * width, vb.pp("qkv"))?,
            proj: nn::linear(width, width, vb.pp("proj"))?,
            ln2: nn::layer_norm(width, EPS, vb.pp("ln2"))?,
            fc1: nn::linear(width, 4 * width, vb.pp("fc1"))?,
            fc2: nn::linear(4 * width, width, vb.pp("fc2"))?,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [q, k, v] = ops::split_heads(&x.apply(&self.ln1)?.apply(&self.qkv)?, self.heads)?;
        let attended = ops::merge_heads(&ops::Attention::new().forward(&q, &k, &v)?)?;
        let x = ops::add(x, &attended.apply(&self.proj)?)?;
        let hidden = ops::gelu_erf(&x.apply(&self.ln2)?.apply(&self.fc1)?)?;
        ops::add(&x, &hidden.apply(&self.fc2)?)
    }
}
