//! Which tokens see which, and the cache of those that came before.

use std::sync::Arc;

use candle_lightning::candle::{self, Shape};
use candle_lightning::ensure_config;
use candle_lightning::nn::{Block, device, memory, ops};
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
pub(super) struct KeysAndValues {
    pub keys: Tensor,
    pub values: Tensor,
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

/// Where a token is.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    document: usize,
    position: usize,
}

/// The places of a batch's tokens, after those of any cached ones. Padding has none.
pub(super) struct Layout {
    rows: Vec<Vec<Option<Place>>>,
    cached: usize,
    new: usize,
    /// Whether each row is one document and then any padding. No token sees what follows it, so such
    /// rows need no mask.
    is_plain: bool,
}

fn places_of(segments: &[u32]) -> Vec<Option<Place>> {
    let mut current = 0;
    let mut next = Place { document: 0, position: 0 };
    let mut places = Vec::with_capacity(segments.len());
    for &segment in segments {
        if segment == 0 {
            places.push(None);
            continue;
        }
        if current != 0 && segment != current {
            next = Place { document: next.document + 1, position: 0 };
        }
        current = segment;
        places.push(Some(next));
        next.position += 1;
    }
    places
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
        let rows: Vec<_> = segments.iter().map(|row| places_of(row)).collect();
        let is_in_order = |(index, place): (usize, &Option<Place>)| {
            place.is_none_or(|place| place.position == index)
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
        let places = self.rows.iter().flat_map(|row| &row[self.cached..]);
        let positions = places.map(|place| place.map_or(0, |place| place.position as u32));
        Tensor::from_iter(positions, &Device::Cpu)?.reshape((self.rows.len(), self.new))
    }

    /// What to add to the scores of causal attention that sees `window` tokens, if anything.
    fn mask(&self, window: usize, device: &Device) -> Result<Option<Tensor>> {
        let keys = self.cached + self.new;
        if self.is_plain && window >= keys {
            return Ok(None);
        }
        let shape = Shape::from((self.rows.len(), 1, self.new, keys));
        let bytes = shape.elem_count().saturating_mul(size_of::<f32>());
        ensure_config!(
            memory::fits(bytes),
            "{}; use shorter or fewer rows, and no packing",
            memory::refusal(format_args!("the attention mask of {shape:?}"), bytes)
        );
        let mut mask = Vec::with_capacity(shape.elem_count());
        for row in &self.rows {
            for query in &row[self.cached..] {
                let sees = |key: &Option<Place>| {
                    query.zip(*key).is_some_and(|(query, key)| {
                        key.document == query.document
                            && query.position.abs_diff(key.position) < window
                    })
                };
                mask.extend(row.iter().map(|key| if sees(key) { 0. } else { f32::NEG_INFINITY }));
            }
        }
        Ok(Some(device::moved(&Tensor::from_vec(mask, shape, &Device::Cpu)?, device)?))
    }
}

/// What the layers of one forward pass share.
pub(super) struct Pass {
    pub train: bool,
    pub angles: Option<Angles>,
    full_mask: Option<Tensor>,
    windowed_mask: Option<Tensor>,
}

/// How one layer attends.
#[derive(Clone, Copy)]
pub(super) struct Attend {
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
        let full_mask = layout.mask(usize::MAX, device)?;
        let windowed_mask = match window.filter(|&window| window < layout.cached + layout.new) {
            Some(window) => layout.mask(window, device)?,
            None => full_mask.clone(),
        };
        Ok(Self { train, angles: None, full_mask, windowed_mask })
    }

    /// From heads of (rows, heads, tokens, depth) to (rows, tokens, width).
    pub fn attend(
        &self,
        how: Attend,
        queries: &Tensor,
        new: KeysAndValues,
        cache: Option<&mut LayerCache>,
    ) -> candle::Result<Tensor> {
        let KeysAndValues { keys, values } = match cache {
            Some(cache) => cache.extend(new)?,
            None => new,
        };
        let dropout = if self.train { how.dropout } else { 0. };
        let mut attention = ops::Attention::new().causal(true).scale(how.scale).dropout(dropout);
        if let Some(mask) = if how.is_windowed { &self.windowed_mask } else { &self.full_mask } {
            attention = attention.mask(mask);
        }
        ops::merge_heads(&attention.forward(queries, &keys, &values)?)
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
