//! The sizes of a call, and where its heads lie.

use crate::ops::prelude::*;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// The queries, the keys, the values and the result are (batch, heads, tokens, depth).
    ByHead,
    /// Each has the heads of a token side by side.
    Merged,
    /// So too, and one input has the queries, the keys and the values of a token side by side.
    Qkv,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub batch: usize,
    pub heads: usize,
    /// Heads of the keys and values; each serves `heads / kv_heads` heads of the queries.
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub depth: usize,
    pub value_depth: usize,
}

impl Sizes {
    pub fn by_head(q: &[usize], k: &[usize], v: &[usize]) -> Result<Self> {
        if let (&[batch, heads, queries, depth], &[_, kv_heads, keys, value_depth]) = (q, v)
            && !q[1..].contains(&0)
            && !v[1..].contains(&0)
            && v[0] == batch
            && k == [batch, kv_heads, keys, depth]
            && heads.is_multiple_of(kv_heads)
        {
            return Ok(Self { batch, heads, kv_heads, queries, keys, depth, value_depth });
        }
        bail!(
            "attention: queries {q:?}, keys {k:?} and values {v:?} do not fit; each must be \
             (batch, heads, tokens, depth), and the queries' heads a multiple of the others'"
        )
    }

    pub fn merged(q: &[usize], k: &[usize], v: &[usize], heads: usize) -> Result<Self> {
        // The batch, the tokens, and the width divided by one of its factors.
        let split = |dims: &[usize], factor: usize| {
            let (&[batch, tokens, width] | &[batch, tokens, width, _]) = dims else { return None };
            let width = width * dims.get(3).unwrap_or(&1);
            (factor > 0 && width.is_multiple_of(factor)).then(|| [batch, tokens, width / factor])
        };
        if let Some([batch, queries, depth]) = split(q, heads)
            && let Some([k_batch, keys, kv_heads]) = split(k, depth)
            && let Some([v_batch, values, value_depth]) = split(v, kv_heads)
        {
            let k = [k_batch, kv_heads, keys, depth];
            return Self::by_head(
                &[batch, heads, queries, depth],
                &k,
                &[v_batch, kv_heads, values, value_depth],
            );
        }
        bail!(
            "attention: queries {q:?} of {heads} heads, keys {k:?} and values {v:?} do not fit; each must be \
             (batch, tokens, heads · depth)"
        )
    }
}

impl Layout {
    /// How many inputs hold the queries, the keys and the values.
    pub fn inputs(self) -> usize {
        if self == Self::Qkv { 1 } else { 3 }
    }

    /// The queries, keys and values in these `inputs` by head, as views if those are contiguous.
    pub fn heads_in(self, inputs: &[&Tensor], sizes: Sizes) -> Result<[Tensor; 3]> {
        let Sizes { batch, heads, kv_heads, queries, keys, depth, value_depth } = sizes;
        if self == Self::Qkv {
            let all = self.view(inputs[0], [batch, 3 * heads, queries, depth])?;
            let part = |index| all.narrow(1, index * heads, heads);
            return Ok([part(0)?, part(1)?, part(2)?]);
        }
        Ok([
            self.view(inputs[0], [batch, heads, queries, depth])?,
            self.view(inputs[1], [batch, kv_heads, keys, depth])?,
            self.view(inputs[2], [batch, kv_heads, keys, value_depth])?,
        ])
    }

    /// [`Self::heads_in`] for the result, or its gradient.
    pub fn heads_of_result(self, y: &Tensor, sizes: Sizes) -> Result<Tensor> {
        self.view(y, [sizes.batch, sizes.heads, sizes.queries, sizes.value_depth])
    }

    pub fn result_shape(self, Sizes { batch, heads, queries, value_depth, .. }: Sizes) -> Shape {
        match self {
            Self::ByHead => (batch, heads, queries, value_depth).into(),
            _ => (batch, queries, heads * value_depth).into(),
        }
    }

    fn view(self, x: &Tensor, [batch, heads, tokens, depth]: [usize; 4]) -> Result<Tensor> {
        match self {
            Self::ByHead => Ok(x.clone()),
            _ => x.reshape((batch, tokens, heads, depth))?.transpose(1, 2),
        }
    }
}
