//! The transformer that `vit`, `clip` and `mae` share.

use candle_lightning::candle;
use candle_lightning::nn::{LayerNorm, Linear, Sequential, ops};
use candle_lightning::prelude::*;
use candle_lightning::{check_count, ensure_config};
use serde::{Deserialize, Serialize};

pub(crate) const EPS: f64 = 1e-5;

/// The size of a stack of pre-norm transformer layers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Transformer {
    /// Of a token.
    pub width: usize,
    /// The number of layers.
    pub depth: usize,
    /// Of the attention.
    pub heads: usize,
}

impl Transformer {
    /// Each layer is a block under its own dotted name. `key` names these settings in errors.
    pub(crate) fn build(self, key: &str, is_causal: bool, vb: VarBuilder) -> Result<Sequential> {
        let Self { width, depth, heads } = self;
        check_count(&format!("{key}.width"), width, 4096)?;
        check_count(&format!("{key}.depth"), depth, 128)?;
        ensure_config!(
            width.is_multiple_of(heads),
            "{key}.width = {width} does not divide into {heads} heads"
        );
        let layer = |vb: VarBuilder| -> Result<_> {
            let layer = Layer {
                heads,
                attention: ops::Attention::new().causal(is_causal),
                ln1: nn::layer_norm(width, EPS, vb.pp("ln1"))?,
                qkv: nn::linear(width, 3 * width, vb.pp("qkv"))?,
                proj: nn::linear(width, width, vb.pp("proj"))?,
                ln2: nn::layer_norm(width, EPS, vb.pp("ln2"))?,
                fc1: nn::linear(width, 4 * width, vb.pp("fc1"))?,
                fc2: nn::linear(4 * width, width, vb.pp("fc2"))?,
            };
            Ok(nn::Block::new(vb.prefix(), layer))
        };
        (0..depth).try_fold(nn::seq(), |layers, index| Ok(layers.add(layer(vb.pp(index))?)))
    }
}

struct Layer {
    heads: usize,
    attention: ops::Attention,
    ln1: LayerNorm,
    qkv: Linear,
    proj: Linear,
    ln2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
}

impl Module for Layer {
    fn forward(&self, x: &Tensor) -> candle::Result<Tensor> {
        let attended =
            self.attention.forward_qkv(&x.apply(&self.ln1)?.apply(&self.qkv)?, self.heads)?;
        let x = self.proj.forward_residual(&attended, x)?;
        let hidden = ops::gelu_erf(&x.apply(&self.ln2)?.apply(&self.fc1)?)?;
        self.fc2.forward_residual(&hidden, &x)
    }
}

/// A learned table of positions, or a learned token.
pub(crate) fn learned(dims: &[usize], name: &str, vb: &VarBuilder) -> Result<Tensor> {
    Ok(vb.get_with_hints(dims, name, nn::Init::Randn { mean: 0., stdev: 0.02 })?)
}
