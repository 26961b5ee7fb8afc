//! The operands that Candle's ops misread.

use candle_core::op::Op;
use candle_core::{DType, Result, Tensor, utils};

use super::{any, refusal};

/// Refuses operands that `op` misreads.
pub(super) fn check(result: &Tensor, op: &Op) -> Result<()> {
    let is_cpu = result.device().is_cpu();
    let wrong = |remedy| Err(refusal(op, "has wrong values in Candle for this layout", remedy));
    match op {
        Op::Matmul(left, right) if is_cpu && merges_batches_wrongly(left, batch_step(right)) => {
            wrong("call nn::ops::matmul, or contiguous() on the left operand")
        }
        Op::ConvTranspose1D { arg, kernel, padding: 0, output_padding: 0, dilation: 1, .. }
            if is_cpu
                && kernel.is_contiguous()
                && merges_batches_wrongly(&arg.detach().t()?, Some(0)) =>
        {
            wrong("call nn::ConvTranspose1d")
        }
        Op::Conv1D { kernel, .. } if !kernel.is_contiguous() => {
            wrong("call nn::Conv1d, or contiguous() on the kernel")
        }
        Op::Conv2D { kernel, .. } if !is_cpu && !kernel.is_contiguous() => {
            wrong("call nn::Conv2d, or contiguous() on the kernel")
        }
        Op::Conv2D { arg, kernel, padding, dilation, .. }
            if (2..4).any(|axis| {
                dilation * kernel.dims()[axis].saturating_sub(1) >= arg.dims()[axis] + 2 * padding
            }) =>
        {
            Err(refusal(op, "has a kernel larger than the padded input", "pad it more"))
        }
        Op::UpsampleBilinear2D { arg, .. }
            if is_cpu
                && arg.dims() == result.dims()
                && !(arg.is_contiguous() && arg.layout().start_offset() == 0) =>
        {
            wrong("call nn::ops::upsample_bilinear2d")
        }
        Op::Gather(x, indices, dim) if gathers_from_wrong_rows(x.dims(), indices.dims(), *dim) => {
            wrong(
                "narrow the input to the indices' size along the other axes, and make it contiguous",
            )
        }
        Op::Gather(x, indices, dim)
        | Op::IndexSelect(x, indices, dim)
        | Op::Scatter(x, indices, _, dim)
        | Op::ScatterAdd(x, indices, _, dim)
        | Op::IndexAdd(x, indices, _, dim)
            if indices.dtype() == DType::U8
                && x.dims()[*dim] > usize::from(u8::MAX)
                && any(&indices.detach().eq(u8::MAX)?)? =>
        {
            let remedy = "convert the indices with to_dtype(DType::U32)";
            Err(refusal(op, "skips the u8 index 255", remedy))
        }
        _ => Ok(()),
    }
}

/// The distance between the matrices of a batch, as Candle's CPU product finds it.
fn batch_step(x: &Tensor) -> Option<usize> {
    match x.stride()[..x.rank() - 2] {
        [step] => Some(step),
        [outer, inner] if outer == inner * x.dims()[1] || x.dims()[0] == 1 => Some(inner),
        [outer, _] => Some(outer),
        _ => None,
    }
}

/// Against one right matrix, Candle takes a batch for one tall matrix without checking its rows.
fn merges_batches_wrongly(left: &Tensor, right_step: Option<usize>) -> bool {
    let [ref batch @ .., rows, depth] = *left.dims() else { return false };
    !(utils::has_mkl() || utils::has_accelerate())
        && batch.iter().product::<usize>() > 1
        && left.elem_count() > 0
        && right_step == Some(0)
        && batch_step(left) == Some(rows * depth)
        && left.stride()[left.rank() - 2] != depth
}

/// Candle numbers the positions before `dim`, and those after it, as if both tensors had the same.
fn gathers_from_wrong_rows(input: &[usize], indices: &[usize], dim: usize) -> bool {
    let differs = |input: &[usize], indices: &[usize]| {
        let axes = indices.iter().zip(input).skip_while(|&(&len, _)| len == 1);
        axes.skip(1).any(|(len, input_len)| len != input_len)
    };
    !indices.contains(&0)
        && (differs(&input[..dim], &indices[..dim])
            || differs(&input[dim + 1..], &indices[dim + 1..]))
}
