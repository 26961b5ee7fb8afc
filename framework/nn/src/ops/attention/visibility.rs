//! Which keys each query may see, without a mask of all pairs.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::device::moved;
use crate::ops::prelude::*;

/// For each token of some rows, the first token that it may see: where its sample starts, if a row has several. Make it
/// once, for the [attention](super::Attention::starts) of all layers.
#[derive(Clone, Debug)]
pub struct Starts {
    /// The rows, and the tokens in each.
    pub(super) dims: [usize; 2],
    /// For each token, its start and the first token that does not see it.
    spans: Arc<[[u32; 2]]>,
    /// The same, for kernels.
    pub(super) on_device: Tensor,
}

impl Starts {
    /// For attention on `device`. Samples of two and of three tokens make the row `[0, 0, 2, 2, 2]`. A start cannot lie after
    /// its token, nor before the previous start.
    pub fn new(rows: &[Vec<usize>], device: &Device) -> Result<Self> {
        let tokens = rows.first().map_or(0, Vec::len);
        let mut spans = Vec::with_capacity(rows.len() * tokens);
        for (number, row) in rows.iter().enumerate() {
            let is_ahead = row.iter().enumerate().any(|(token, &start)| start > token);
            if row.len() != tokens || is_ahead || !row.is_sorted() {
                bail!(
                    "attention: row {number} needs {tokens} starts that never fall, and that are not after their tokens"
                )
            }
            let end_of = |token| row.partition_point(|&start| start <= token);
            spans.extend((0..tokens).map(|token| [row[token] as u32, end_of(token) as u32]));
        }
        let table = Tensor::new(spans.as_flattened(), &Device::Cpu)?;
        Ok(Self {
            dims: [rows.len(), tokens],
            spans: spans.into(),
            on_device: moved(&table, device)?,
        })
    }
}

/// The last query lines up with the last key, as a key-value cache needs.
#[derive(Clone)]
pub(super) struct Visibility {
    queries: usize,
    keys: usize,
    /// How many keys a query sees before its own place, and after it.
    pub behind: usize,
    pub ahead: usize,
    pub starts: Option<Starts>,
}

impl Visibility {
    pub fn new(
        [queries, keys]: [usize; 2],
        is_causal: bool,
        window: Option<usize>,
        starts: Option<Starts>,
    ) -> Self {
        let behind = window.unwrap_or(usize::MAX).min(queries + keys) - 1;
        Self { queries, keys, behind, ahead: if is_causal { 0 } else { behind }, starts }
    }

    pub fn hides_nothing(&self) -> bool {
        self.starts.is_none() && self.behind + 1 >= self.keys && self.ahead + 1 >= self.queries
    }

    /// Neither end falls from one `query` of a `row` to the next.
    #[inline]
    pub fn keys_of(&self, row: usize, query: usize) -> Range<usize> {
        let Self { queries, keys, behind, ahead, ref starts } = *self;
        let first = (query + keys).saturating_sub(queries + behind);
        let end = (query + keys + ahead + 1).saturating_sub(queries).min(keys);
        let Some(starts) = starts else { return first..end };
        let [start, last_end] = starts.spans[row * keys + query + keys - queries];
        first.max(start as usize)..end.min(last_end as usize)
    }

    /// The pairs of a query and a key that it sees, for one head of each of so many `rows`.
    pub fn pairs(&self, rows: usize) -> usize {
        let of_row =
            |row| (0..self.queries).map(|query| self.keys_of(row, query).len()).sum::<usize>();
        if self.starts.is_some() { (0..rows).map(of_row).sum() } else { rows * of_row(0) }
    }

    /// A mask of (rows or 1, 1, queries, keys) that is 1 at those pairs.
    pub fn to_mask(&self, device: &Device) -> Result<Tensor> {
        let rows = self.starts.as_ref().map_or(1, |starts| starts.dims[0]);
        let mut mask = vec![0u8; rows * self.queries * self.keys];
        for (index, of_query) in mask.chunks_mut(self.keys).enumerate() {
            of_query[self.keys_of(index / self.queries, index % self.queries)].fill(1);
        }
        Tensor::from_vec(mask, (rows, 1, self.queries, self.keys), device)
    }
}
