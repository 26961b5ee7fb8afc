//! Which tokens see which, and the cache of those that came before.

use std::sync::Arc;

use candle_lightning::candle;
use candle_lightning::ensure_config;
use candle_lightning::nn::{Block, device, ops};
use candle_lightning::prelude::*;

use super::rope::Angles;
use crate::Tokens;

/// The keys and values of the tokens that a [`Decoder`](super::Decoder) has seen.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    layers: Vec<LayerCache>,
    /// By row.
    segments: Vec<Vec<u32>>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct LayerCache(Option<KeysAndValues>);

#[derive(Clone, Debug)]
struct KeysAndValues {
    keys: Tensor,
    values: Tensor,
}

impl LayerCache {
    /// Adds the `new` ones, and returns all.
    fn extend(&mut self, new: KeysAndValues) -> candle::Result<KeysAndValues> {
        let all = match self.0.take() {
            Some(old) => KeysAndValues {
                keys: Tensor::cat(&[old.keys, new.keys], 2)?,
                values: Tensor::cat(&[old.values, new.values], 2)?,
            },
            None => new,
        };
        // A step that is being checked keeps histories even under `no_grad`, and this one would hold all earlier caches.
        self.0 = Some(KeysAndValues { keys: all.keys.detach(), values: all.values.detach() });
        Ok(all)
    }
}

/// The positions of a batch's tokens in their documents, after those of any cached ones. Padding has none.
pub(super) struct Layout {
    rows: Vec<Vec<Option<usize>>>,
    cached: usize,
    new: usize,
    /// Whether each row is one document and then any padding. No token sees what follows it, so such
    /// rows need no starts.
    is_plain: bool,
}

fn positions_of(segments: &[u32]) -> Vec<Option<usize>> {
    let (mut document, mut count) = (0, 0);
    let position = |&segment: &u32| {
        (segment != 0).then(|| {
            count =
                if std::mem::replace(&mut document, segment) == segment { count + 1 } else { 1 };
            count - 1
        })
    };
    segments.iter().map(position).collect()
}

impl Layout {
    pub fn new(tokens: &Tokens, cache: Option<&mut Cache>) -> Result<Self> {
        let dims = tokens.ids.dims();
        let segment_dims = tokens.segments.as_ref().map_or(dims, Tensor::dims);
        ensure_config!(
            dims.len() == 2 && !dims.contains(&0) && segment_dims == dims,
            "a decoder takes ids and segments of (rows, tokens), got {dims:?} and {segment_dims:?}"
        );
        let (row_count, new) = tokens.ids.dims2()?;
        let mut segments = match &tokens.segments {
            Some(segments) => segments.to_device(&Device::Cpu)?.to_dtype(DType::U32)?.to_vec2()?,
            None => vec![vec![1; new]; row_count],
        };
        if let Some(Cache { segments: cached, .. }) = cache {
            ensure_config!(
                cached.is_empty() || cached.len() == row_count,
                "the cache has {} rows, and the tokens {row_count}",
                cached.len()
            );
            cached.resize(row_count, Vec::new());
            for (cached, new) in cached.iter_mut().zip(&segments) {
                cached.extend(new);
            }
            segments.clone_from(cached);
        }
        let rows: Vec<_> = segments.iter().map(|row| positions_of(row)).collect();
        let is_in_order = |(index, position): (usize, &Option<usize>)| {
            position.is_none_or(|position| position == index)
        };
        let is_plain = rows.iter().all(|row| row.iter().enumerate().all(is_in_order));
        Ok(Self { cached: rows[0].len() - new, rows, new, is_plain })
    }

    /// Those of the new tokens, on the host: (tokens) if all rows have the same, or else (rows, tokens).
    pub fn positions(&self) -> candle::Result<Tensor> {
        if self.is_plain {
            return Tensor::arange(
                self.cached as u32,
                (self.cached + self.new) as u32,
                &Device::Cpu,
            );
        }
        let positions = self.rows.iter().flat_map(|row| &row[self.cached..]);
        let positions = positions.map(|position| position.unwrap_or(0) as u32);
        Tensor::from_iter(positions, &Device::Cpu)?.reshape((self.rows.len(), self.new))
    }

    /// Causal attention in which a token sees the latest `window` of its own document, or all of them.
    fn attention(&self, window: Option<usize>, device: &Device) -> Result<ops::Attention> {
        let causal = ops::Attention::new().causal(true);
        if self.is_plain {
            return Ok(window.into_iter().fold(causal, ops::Attention::window));
        }
        let starts: Vec<_> = self.rows.iter().map(|row| starts_of(row, window)).collect();
        let attention = causal.starts(&ops::Starts::new(&starts, device)?);
        let is_within_document = |(row, starts): (&Vec<Option<usize>>, &Vec<usize>)| {
            (0..row.len()).any(|index| row[index].is_none() && starts[index] < index)
        };
        if !self.rows.iter().zip(&starts).any(is_within_document) {
            return Ok(attention);
        }
        let is_token = self.rows.iter().flatten().map(|position| u8::from(position.is_some()));
        let is_token = Tensor::from_iter(is_token, &Device::Cpu)?.reshape((self.rows.len(), ()))?;
        Ok(attention.key_padding(&device::moved(&is_token, device)?))
    }
}

/// The index of the first token that each sees. Padding sees itself alone, unless a later token sees past it.
fn starts_of(row: &[Option<usize>], window: Option<usize>) -> Vec<usize> {
    let mut starts = vec![usize::MAX; row.len()];
    let mut document = Vec::new();
    for (index, &position) in row.iter().enumerate() {
        let Some(position) = position else { continue };
        document.truncate(position);
        document.push(index);
        starts[index] =
            document[window.map_or(0, |window| document.len().saturating_sub(window.max(1)))];
    }
    let mut next = usize::MAX;
    for (index, start) in starts.iter_mut().enumerate().rev() {
        next = next.min(index).min(*start);
        *start = next;
    }
    starts
}

/// What the layers of one forward pass share.
pub(super) struct Pass {
    pub train: bool,
    pub angles: Option<Angles>,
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
        let windowed = match window.filter(|&window| window < layout.cached + layout.new) {
            Some(window) => layout.attention(Some(window), device)?,
            None => full.clone(),
        };
        Ok(Self { train, angles: None, full, windowed })
    }

    pub fn attention(&self, how: Attend) -> ops::Attention {
        let attention = if how.is_windowed { &self.windowed } else { &self.full };
        attention.clone().scale(how.scale).dropout(if self.train { how.dropout } else { 0. })
    }

    /// Attention to the tokens in the `cache` too, from (rows, heads, tokens, depth) to (rows, tokens, width).
    pub fn attend_after(
        &self,
        how: Attend,
        [queries, keys, values]: [Tensor; 3],
        cache: &mut LayerCache,
    ) -> candle::Result<Tensor> {
        let KeysAndValues { keys, values } = cache.extend(KeysAndValues { keys, values })?;
        ops::merge_heads(&self.attention(how).forward(&queries, &keys, &values)?)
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
