//! A forward pass through a decoder's layers, and how they attend in it.

use std::sync::Arc;

use candle_lightning::candle::{self, D};
use candle_lightning::nn::{Block, ops};
use candle_lightning::prelude::*;

use super::cache::{Cache, LayerCache};
use super::layout::Layout;
use super::sharing::Sharing;
use crate::rope::Angles;

/// What the layers of one forward pass share.
pub(super) struct Pass {
    pub train: bool,
    /// Of the layers that see all tokens, and of those that have a window.
    pub angles: Option<[Angles; 2]>,
    pub sharing: Option<Sharing>,
    full: ops::Attention,
    windowed: ops::Attention,
}

/// How one layer attends.
#[derive(Clone, Copy)]
pub(super) struct Attend {
    /// Of the queries.
    pub heads: usize,
    pub scale: f64,
    pub dropout: f32,
    pub is_windowed: bool,
}

impl Pass {
    pub fn new(
        layout: &Layout,
        window: Option<usize>,
        train: bool,
        device: &Device,
    ) -> Result<Self> {
        let full = layout.attention(None, device)?;
        let windowed = match window.filter(|&window| window < layout.len()) {
            Some(window) => layout.attention(Some(window), device)?,
            None => full.clone(),
        };
        Ok(Self { train, angles: None, sharing: None, full, windowed })
    }

    pub fn angles(&self, how: Attend) -> &Angles {
        &self.angles.as_ref().expect("a model that rotates has made them")
            [usize::from(how.is_windowed)]
    }

    fn attention(&self, how: Attend) -> ops::Attention {
        let attention = if how.is_windowed { &self.windowed } else { &self.full };
        attention.clone().scale(how.scale).dropout(if self.train { how.dropout } else { 0. })
    }

    /// Attention to the tokens in any `cache` too. Queries, keys, values and the result are (rows, tokens, width).
    pub fn attend(
        &self,
        how: Attend,
        mut qkv: [Tensor; 3],
        cache: Option<&mut LayerCache>,
    ) -> candle::Result<Tensor> {
        if let Some(cache) = cache {
            let depth = qkv[0].dim(D::Minus1)? / how.heads;
            for part in &mut qkv {
                [*part] = ops::split_heads(part, part.dim(D::Minus1)? / depth)?;
            }
            let [queries, keys, values] = qkv;
            let [keys, values] = cache.extend([keys, values])?;
            return ops::merge_heads(&self.attention(how).forward(&queries, &keys, &values)?);
        }
        if let Some(sharing) = &self.sharing {
            for part in &mut qkv {
                *part = sharing.spread(part)?;
            }
        }
        let [queries, keys, values] = qkv;
        let attended = self.attention(how).forward_merged(&queries, &keys, &values, how.heads)?;
        self.sharing.as_ref().map_or(Ok(attended.clone()), |sharing| sharing.gather(&attended))
    }

    /// [`Self::attend`] for the three side by side, and of one width.
    pub fn attend_joined(
        &self,
        how: Attend,
        qkv: &Tensor,
        cache: Option<&mut LayerCache>,
    ) -> candle::Result<Tensor> {
        if cache.is_none() && self.sharing.is_none() {
            return self.attention(how).forward_qkv(qkv, how.heads);
        }
        let parts = qkv.chunk(3, D::Minus1)?.try_into().expect("there are three");
        self.attend(how, parts, cache)
    }
}

pub(super) trait Layer: Send + Sync + 'static {
    fn forward(
        &self,
        x: &Tensor,
        pass: &Pass,
        cache: Option<&mut LayerCache>,
    ) -> candle::Result<Tensor>;
}

/// With a cache there is no backward pass, and so nothing for a strategy to schedule.
pub(super) fn run_layers<L: Layer>(
    layers: &[Block<L>],
    mut x: Tensor,
    pass: &Arc<Pass>,
    cache: Option<&mut Cache>,
) -> candle::Result<Tensor> {
    if let Some(cache) = cache {
        cache.layers.resize(layers.len(), LayerCache::default());
        for (layer, cache) in layers.iter().zip(&mut cache.layers) {
            x = L::forward(layer, &x, pass, Some(cache))?;
        }
        return Ok(x);
    }
    for layer in layers {
        let pass = pass.clone();
        [x] = layer.call([&x], move |layer, [x]| Ok([layer.forward(x, &pass, None)?]))?;
    }
    Ok(x)
}
