//! Where the tokens of a batch stand in their documents, and so which see which.

use candle_lightning::candle;
use candle_lightning::ensure_config;
use candle_lightning::nn::{device, ops};
use candle_lightning::prelude::*;

use super::cache::Cache;
use crate::Tokens;

/// The positions of a batch's tokens in their documents, after those of any cached ones. Padding has none.
pub(super) struct Layout {
    pub rows: Vec<Vec<Option<usize>>>,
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

    /// The tokens in a row, with the cached ones and the padding.
    pub fn len(&self) -> usize {
        self.cached + self.new
    }

    /// The tokens of the longest document.
    pub fn longest(&self) -> usize {
        self.rows.iter().flatten().flatten().max().map_or(0, |last| last + 1)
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
    pub fn attention(&self, window: Option<usize>, device: &Device) -> Result<ops::Attention> {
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
