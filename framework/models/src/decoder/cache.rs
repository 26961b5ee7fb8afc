//! What a decoder keeps of the tokens that came before.

use candle_lightning::candle::{self, Device, Tensor};
use candle_lightning::nn::device;

/// The keys and values of the tokens that a [`Decoder`](super::Decoder) has seen.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    pub(super) layers: Vec<LayerCache>,
    /// By row.
    pub(super) segments: Vec<Vec<u32>>,
}

/// The keys and the values, each of (rows, heads, tokens, depth).
#[derive(Clone, Debug, Default)]
pub(super) struct LayerCache(Option<[Tensor; 2]>);

impl Cache {
    /// Keeps the `rows` with these numbers, in this order. A row that is named several times goes on in as many ways.
    pub(super) fn select(&mut self, rows: &[usize]) -> candle::Result<()> {
        if rows.iter().copied().eq(0..self.segments.len()) {
            return Ok(());
        }
        self.segments = rows.iter().map(|&row| self.segments[row].clone()).collect();
        let mut indices = Tensor::from_iter(rows.iter().map(|&row| row as u32), &Device::Cpu)?;
        for kept in self.layers.iter_mut().flat_map(|layer| layer.0.iter_mut().flatten()) {
            indices = device::moved(&indices, kept.device())?;
            *kept = kept.contiguous()?.index_select(&indices, 0)?.detach();
        }
        Ok(())
    }
}

impl LayerCache {
    /// Adds the `new` keys and values, and returns all.
    pub fn extend(&mut self, mut new: [Tensor; 2]) -> candle::Result<[Tensor; 2]> {
        for (new, old) in new.iter_mut().zip(self.0.take().into_iter().flatten()) {
            *new = Tensor::cat(&[&old, &*new], 2)?;
        }
        // A step that is being checked keeps histories even under `no_grad`, and this one would hold all earlier caches.
        self.0 = Some(new.each_ref().map(Tensor::detach));
        Ok(new)
    }
}
