//! Scaled dot-product attention.

mod cpu;
mod cuda;
mod layout;
#[cfg(test)]
mod tests;
mod visibility;

pub use visibility::Starts;

use self::layout::{Layout, Sizes};
use self::visibility::Visibility;
use super::activation::functions::tanh;
use super::dropout::DropMask;
use super::matmul::matmul;
use super::permute::{heads_of, merge_heads, split_heads};
use super::softmax::softmax_last_dim;
use crate::backend;
use crate::ops::prelude::*;

/// Scaled dot-product attention: softmax(q · kᵀ · scale + masks) · v.
///
/// A query that may attend to no key gives zeros.
///
/// ```
/// use candle_lightning_nn::{Rng, candle::*, ops};
///
/// let qkv = Rng::new(0).randn((2, 5, 3 * 16), &Device::Cpu)?;
/// let attended = ops::Attention::new().causal(true).forward_qkv(&qkv, 4)?;
/// assert_eq!(attended.dims(), [2, 5, 16]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Attention {
    scale: Option<f64>,
    causal: bool,
    window: Option<usize>,
    starts: Option<Starts>,
    mask: Option<Tensor>,
    key_padding: Option<Tensor>,
    /// Whether that is zero at tokens, and not at padding.
    is_padding_marked: bool,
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

    /// Lets each query see only the keys that are less than `window` tokens from its own place. The others cost nothing.
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// Keeps apart the samples that are packed into a row of keys, which then cost what they do alone.
    pub fn starts(self, starts: &Starts) -> Self {
        Self { starts: Some(starts.clone()), ..self }
    }

    /// A mask that broadcasts to (batch, heads, queries, keys). Floats are added to the scores;
    /// integers are nonzero where a query may attend.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// A (batch, keys) mask that is zero at padding, as a tokenizer's attention mask is.
    pub fn key_padding(self, is_token: &Tensor) -> Self {
        Self { key_padding: Some(is_token.clone()), is_padding_marked: false, ..self }
    }

    /// PyTorch's `key_padding_mask`, which is the opposite of [`Self::key_padding`]: it is zero at the keys that count.
    pub fn key_padding_mask(self, is_padding: &Tensor) -> Self {
        Self { is_padding_marked: true, ..self.key_padding(is_padding) }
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
        self.run(Layout::ByHead, Sizes::by_head(q.dims(), k.dims(), v.dims())?, &[q, k, v])
    }

    /// [`Self::forward`] between [`split_heads`] and [`merge_heads`], which on a GPU copies nothing. The inputs are
    /// (batch, tokens, heads · depth) or (batch, tokens, heads, depth), and `q` has these `heads`.
    pub fn forward_merged(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        heads: usize,
    ) -> Result<Tensor> {
        let sizes = Sizes::merged(q.dims(), k.dims(), v.dims(), heads)?;
        if backend::cuda::takes(q) {
            return self.run(Layout::Merged, sizes, &[q, k, v]);
        }
        let [k, v] = [k, v].map(|x| heads_of(x, sizes.kv_heads));
        merge_heads(&self.forward(&heads_of(q, heads)?, &k?, &v?)?)
    }

    /// [`Self::forward_merged`] for one projection of (batch, tokens, 3 · heads · depth).
    pub fn forward_qkv(&self, qkv: &Tensor, heads: usize) -> Result<Tensor> {
        if let &[batch, tokens, width] = qkv.dims()
            && width.is_multiple_of(3)
            && backend::cuda::takes(qkv)
        {
            let part = [batch, tokens, width / 3];
            return self.run(Layout::Qkv, Sizes::merged(&part, &part, &part, heads)?, &[qkv]);
        }
        let [q, k, v] = split_heads(qkv, heads)?;
        merge_heads(&self.forward(&q, &k, &v)?)
    }

    fn run(&self, layout: Layout, sizes: Sizes, inputs: &[&Tensor]) -> Result<Tensor> {
        let bias = self.bias(sizes, widened(inputs[0].dtype()))?;
        let attend = Attend {
            layout,
            sizes,
            visibility: self.visibility(sizes, inputs[0].device())?,
            scale: self.scale.unwrap_or(1. / (sizes.depth as f64).sqrt()),
            softcap: self.softcap,
            dropout: DropMask::draw("attention", self.dropout)?,
        };
        driver::run("attention", attend, inputs.iter().copied().chain(&bias))
    }

    fn visibility(
        &self,
        Sizes { batch, queries, keys, .. }: Sizes,
        device: &Device,
    ) -> Result<Visibility> {
        if self.window == Some(0) {
            bail!("attention: a window must have at least one token")
        }
        if let Some(Starts { dims, on_device, .. }) = &self.starts {
            if *dims != [batch, keys] || queries > keys {
                bail!(
                    "attention: starts {dims:?} do not fit {batch} rows of {queries} queries and {keys} keys"
                )
            }
            if !on_device.device().same_device(device) {
                bail!("attention: the starts and the queries are on different devices")
            }
        }
        Ok(Visibility::new([queries, keys], self.causal, self.window, self.starts.clone()))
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
            let is_token = if self.is_padding_marked { &padding.eq(0u8)? } else { padding };
            hide_zeros(&is_token.reshape((sizes.batch, 1, 1, sizes.keys))?, dtype)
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

struct Attend {
    layout: Layout,
    sizes: Sizes,
    visibility: Visibility,
    scale: f64,
    softcap: Option<f64>,
    dropout: Option<DropMask>,
}

impl Attend {
    /// The position of the masks among the inputs.
    fn bias(&self) -> usize {
        self.layout.inputs()
    }

    /// The kernels have no cap, and no gradient for a learned bias.
    fn has_kernels(&self, wanted: &Wanted) -> bool {
        self.softcap.is_none() && !wanted.has(self.bias())
    }
}

/// The strides by batch, head and query of a contiguous `bias`, with 0 where it is broadcast.
fn bias_strides(bias: &Tensor) -> [usize; 3] {
    [0, 1, 2].map(|axis| if bias.dims()[axis] > 1 { bias.stride()[axis] } else { 0 })
}

impl Op for Attend {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let Sizes { batch, heads, kv_heads, queries, keys, depth, value_depth } = self.sizes;
        let [q, k, v] = &self.layout.heads_in(inputs, self.sizes)?;
        // The queries of the heads that share keys are simply more queries.
        let rows = heads / kv_heads * queries;
        let scores = (matmul(&q.reshape((batch, kv_heads, rows, depth))?, &k.t()?)? * self.scale)?;
        let mut scores = scores.reshape((batch, heads, queries, keys))?;
        if let Some(cap) = self.softcap {
            scores = (tanh(&(scores / cap)?)? * cap)?;
        }
        if let Some(bias) = inputs.get(self.bias()) {
            scores = scores.broadcast_add(bias)?;
        }
        if !self.visibility.hides_nothing() {
            let is_visible = self.visibility.to_mask(q.device())?;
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
        let y = matmul(&weights.reshape((batch, kv_heads, rows, keys))?, v)?;
        let y = y.reshape((batch, heads, queries, value_depth))?;
        if self.layout == Layout::ByHead {
            Ok(y)
        } else {
            y.transpose(1, 2)?.reshape(self.shape(inputs))
        }
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.layout.result_shape(self.sizes)
    }

    fn casting(&self) -> Casting {
        Casting::Product
    }
}
