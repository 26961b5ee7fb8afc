//! Scaled dot-product attention.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use super::activation::functions::tanh;
use super::dropout::DropMask;
use super::matmul::matmul;
use super::softmax::softmax_last_dim;
use crate::ops::prelude::*;

/// Scaled dot-product attention: softmax(q · kᵀ · scale + masks) · v.
///
/// A query that may attend to no key gives zeros.
///
/// ```
/// use candle_lightning_nn::{Rng, candle::*, ops};
///
/// let qkv = Rng::new(0).randn((2, 5, 3 * 16), &Device::Cpu)?;
/// let [q, k, v] = ops::split_heads(&qkv, 4)?;
/// let attended = ops::Attention::new().causal(true).forward(&q, &k, &v)?;
/// assert_eq!(ops::merge_heads(&attended)?.dims(), [2, 5, 16]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Attention {
    scale: Option<f64>,
    causal: bool,
    mask: Option<Tensor>,
    key_padding: Option<Tensor>,
    dropout: f32,
    softcap: Option<f64>,
}

impl Attention {
    /// Unmasked attention with a scale of 1/√depth.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what the scores are multiplied by.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides later keys from each query. The last query lines up with the last key, as a key-value
    /// cache needs; PyTorch lines up the first, which differs only if the lengths do.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A mask that broadcasts to (batch, heads, queries, keys). Floats are added to the scores;
    /// integers are nonzero where a query may attend.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// A (batch, keys) mask that is zero at padding, as a tokenizer's attention mask is.
    pub fn key_padding(self, is_token: &Tensor) -> Self {
        Self { key_padding: Some(is_token.clone()), ..self }
    }

    /// Drops attention weights with this probability; pass 0 outside training.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// Limits the scaled scores smoothly to ±`cap`.
    pub fn softcap(self, cap: f64) -> Self {
        Self { softcap: Some(cap), ..self }
    }

    /// Attends from `q` of (batch, heads, queries, depth) to `k` and `v` of (batch, kv heads, keys,
    /// depth). The heads of `q` may be a multiple of theirs, and `v` may have another depth.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let sizes = sizes(q.dims(), k.dims(), v.dims())?;
        let bias = self.bias(sizes, widened(q.dtype()))?;
        let scale = self.scale.unwrap_or(1. / (sizes.depth as f64).sqrt());
        let dropout = DropMask::draw("attention", self.dropout)?;
        let attend = Attend { sizes, scale, causal: self.causal, softcap: self.softcap, dropout };
        driver::run("attention", attend, [q, k, v].into_iter().chain(&bias))
    }

    /// Both masks as one term to add to the scores, of rank 4 and with a column for every key.
    fn bias(&self, sizes: Sizes, dtype: DType) -> Result<Option<Tensor>> {
        let scores = [sizes.batch, sizes.heads, sizes.queries, sizes.keys];
        let mask = self.mask.as_ref().map(|mask| {
            let dims = mask.dims();
            if mask.broadcast_as(&scores).is_err() {
                bail!("attention: mask {dims:?} does not broadcast to the scores {scores:?}")
            }
            let dims = [&[1; 4][mask.rank()..], dims].concat();
            let for_every_key = (dims[0], dims[1], dims[2], sizes.keys);
            let mask = operand(mask).reshape(dims)?.broadcast_as(for_every_key)?;
            if mask.dtype().is_int() { hide_zeros(&mask, dtype) } else { mask.to_dtype(dtype) }
        });
        let padding = self.key_padding.as_ref().map(|padding| {
            if padding.dims() != [sizes.batch, sizes.keys] {
                bail!(
                    "attention: key padding {:?} is not (batch, keys) of the scores {scores:?}",
                    padding.dims()
                )
            }
            hide_zeros(&padding.reshape((sizes.batch, 1, 1, sizes.keys))?, dtype)
        });
        match (mask.transpose()?, padding.transpose()?) {
            (Some(mask), Some(padding)) => mask.broadcast_add(&padding).map(Some),
            (mask, padding) => Ok(mask.or(padding)),
        }
    }
}

/// [`Attention`] with the arguments of `candle_nn::ops::sdpa`; a `softcapping` of 1 means none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let softcap = (softcapping != 1.).then_some(softcapping.into());
    let plain = Attention::new().scale(scale.into()).causal(do_causal);
    Attention { mask: mask.cloned(), softcap, ..plain }.forward(q, k, v)
}

/// -∞ where `mask` is zero, and 0 elsewhere.
fn hide_zeros(mask: &Tensor, dtype: DType) -> Result<Tensor> {
    mask.ne(&mask.zeros_like()?)?.to_dtype(dtype)?.log()
}

fn sizes(q: &[usize], k: &[usize], v: &[usize]) -> Result<Sizes> {
    if let (&[batch, heads, queries, depth], &[_, kv_heads, keys, value_depth]) = (q, v)
        && !q[1..].contains(&0)
        && !v[1..].contains(&0)
        && v[0] == batch
        && k == [batch, kv_heads, keys, depth]
        && heads.is_multiple_of(kv_heads)
    {
        return Ok(Sizes { batch, heads, kv_heads, queries, keys, depth, value_depth });
    }
    bail!(
        "attention: queries {q:?}, keys {k:?} and values {v:?} do not fit; each must be \
         (batch, heads, tokens, depth), and the queries' heads a multiple of the others'"
    )
}

#[derive(Clone, Copy, Debug)]
struct Sizes {
    batch: usize,
    heads: usize,
    /// Heads of the keys and values; each serves `heads / kv_heads` heads of the queries.
    kv_heads: usize,
    queries: usize,
    keys: usize,
    depth: usize,
    value_depth: usize,
}

/// The position of the masks among the inputs, after the queries, keys and values.
const BIAS: usize = 3;

#[derive(Clone, Copy)]
struct Attend {
    sizes: Sizes,
    scale: f64,
    causal: bool,
    softcap: Option<f64>,
    dropout: Option<DropMask>,
}

impl Attend {
    /// The kernels have no cap, and no gradient for a learned bias.
    fn has_kernels(&self, wanted: &Wanted) -> bool {
        self.softcap.is_none() && !wanted.has(BIAS)
    }
}

/// The strides by batch, head and query of a contiguous `bias`, with 0 where it is broadcast.
fn bias_strides(bias: &Tensor) -> [usize; 3] {
    [0, 1, 2].map(|axis| if bias.dims()[axis] > 1 { bias.stride()[axis] } else { 0 })
}

impl Op for Attend {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let Sizes { batch, heads, kv_heads, queries, keys, depth, .. } = self.sizes;
        let (q, k, v) = (inputs[0], inputs[1], inputs[2]);
        // The queries of the heads that share keys are simply more queries.
        let rows = heads / kv_heads * queries;
        let scores = (matmul(&q.reshape((batch, kv_heads, rows, depth))?, &k.t()?)? * self.scale)?;
        let mut scores = scores.reshape((batch, heads, queries, keys))?;
        if let Some(cap) = self.softcap {
            scores = (tanh(&(scores / cap)?)? * cap)?;
        }
        if let Some(bias) = inputs.get(BIAS) {
            scores = scores.broadcast_add(bias)?;
        }
        if self.causal {
            let is_visible =
                (0..queries * keys).map(|i| u8::from(i % keys + queries <= i / keys + keys));
            let is_visible = Tensor::from_iter(is_visible, q.device())?.reshape((queries, keys))?;
            scores = scores.broadcast_add(&hide_zeros(&is_visible, q.dtype())?)?;
        }
        let highest = scores.detach().max_keepdim(D::Minus1)?;
        let is_blind = highest.eq(f64::NEG_INFINITY)?.broadcast_as(scores.shape())?;
        let zeros = scores.zeros_like()?;
        let mut weights = is_blind
            .where_cond(&zeros, &softmax_last_dim(&is_blind.where_cond(&zeros, &scores)?)?)?;
        if let Some(mask) = self.dropout {
            weights = driver::run("attention", mask, [&weights])?;
        }
        matmul(&weights.reshape((batch, kv_heads, rows, keys))?, v)?.reshape(self.shape(inputs))
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        let Sizes { batch, heads, queries, value_depth, .. } = self.sizes;
        (batch, heads, queries, value_depth).into()
    }

    fn casting(&self) -> Casting {
        Casting::Product
    }
}
