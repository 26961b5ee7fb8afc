//! candle-nn's attention for inference, with gradients where they are needed.
//!
//! This is here so that models written against candle-nn compile. New code wants
//! [`ops::Attention`](crate::ops::Attention).

use candle_core::{DType, Result, Tensor, WithDType, bail};
use candle_nn::attention as stock;

use crate::graph::{needs_gradient, operand};
use crate::ops::Attention;

pub use candle_nn::attention::{AttnMask, flash_attn_varlen_unfused};

/// The kernels behind [`flash_attn`].
pub mod cpu_flash {
    /// Causal attention.
    pub mod causal {
        // It takes slices, which have no gradients to lose.
        pub use candle_nn::attention::cpu_flash::causal::causal_decode_f32_interleaved;
    }
}

/// Attends from `q` of (batch, queries, heads, depth) to `k` and `v` of (batch, keys, kv heads, depth),
/// and gives (batch, heads, queries, depth). ALiBi's `max_bias` has no gradient, and is an error where
/// one is needed.
pub fn flash_attn<T: WithDType + num_traits::Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    attn_mask: AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let learns_mask = matches!(&attn_mask, AttnMask::Mask(mask) if needs_gradient(mask));
    if !([q, k, v].into_iter().any(needs_gradient) || learns_mask) {
        return stock::flash_attn::<T>(q, k, v, softmax_scale, attn_mask, max_bias, softcap);
    }
    if max_bias.is_some_and(|bias| bias != 0.) {
        bail!(
            "flash_attn has no gradient with a max_bias; give ALiBi's terms to ops::Attention as a mask"
        )
    }
    let (batch, queries, _, _) = q.dims4()?;
    let keys = k.dim(1)?;
    let mut attention = Attention::new().scale(softmax_scale.into());
    if let Some(cap) = softcap.filter(|&cap| cap != 0.) {
        attention = attention.softcap(cap.into());
    }
    attention = match attn_mask {
        AttnMask::None => attention,
        AttnMask::Mask(mask) => attention.mask(&mask),
        // For a batch, candle-nn lines the last query up with the last key whatever the offset.
        AttnMask::Causal { kv_offset } if batch > 1 || kv_offset + queries == keys => {
            attention.causal(true)
        }
        AttnMask::Causal { kv_offset } => {
            let is_visible =
                (0..queries * keys).map(|at| u8::from(at % keys <= at / keys + kv_offset));
            attention.mask(&Tensor::from_iter(is_visible, q.device())?.reshape((queries, keys))?)
        }
    };
    let by_head = |x: &Tensor| operand(x).transpose(1, 2);
    let attended = attention.forward(&by_head(q)?, &by_head(k)?, &by_head(v)?)?;
    // candle-nn gives f32 for one sample, and the inputs' type for more.
    if batch == 1 { attended.to_dtype(DType::F32) } else { Ok(attended) }
}
