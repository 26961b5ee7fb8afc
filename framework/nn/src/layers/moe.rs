//! candle-nn's fused products for a mixture of experts. They run only on CUDA and have no gradients, so
//! here they refuse to be trained through.

use candle_core::quantized::QTensor;
use candle_core::{DType, Result, Tensor, bail};
use candle_nn::moe as stock;

use crate::graph::needs_gradient;

fn refuse_training<'a>(name: &str, operands: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    if operands.into_iter().any(needs_gradient) {
        bail!(
            "{name} has no gradient; to train, run each expert as an nn::Linear on its tokens, with index_select \
             and index_add, or else call it inside no_grad"
        )
    }
    Ok(())
}

/// Multiplies each token by the weights of its experts.
pub fn moe_gemm(
    input: &Tensor,
    weights: &Tensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
) -> Result<Tensor> {
    refuse_training("moe_gemm", [input, weights].into_iter().chain(topk_weights))?;
    stock::moe_gemm(input, weights, topk_weights, sorted_token_ids, experts_ids, topk, is_prefill)
}

/// [`moe_gemm`] for quantized weights.
#[allow(clippy::too_many_arguments, reason = "candle-nn's signature")]
pub fn moe_gemm_gguf(
    input: &Tensor,
    weights: &QTensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
    dtype: DType,
) -> Result<Tensor> {
    refuse_training("moe_gemm_gguf", std::iter::once(input).chain(topk_weights))?;
    stock::moe_gemm_gguf(
        input,
        weights,
        topk_weights,
        sorted_token_ids,
        experts_ids,
        topk,
        is_prefill,
        dtype,
    )
}
