//! Finding the results that Candle's forward pass gets wrong. Each rule here follows the source of
//! the pinned release, so that only what is really wrong is refused.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{DType, Error, Result, Tensor, utils};

use super::costs::method_name;
use super::replay::replay;
use crate::graph::{Graph, op_of, operands_of};

fn refusal(op: &Op, what: &str, remedy: &str) -> Error {
    let shapes: Vec<_> = operands_of(op).iter().map(|x| format!("{:?}", x.dims())).collect();
    Error::Msg(format!(
        "{} of {} {what}; {remedy}. To go on regardless, set trainer.check_forward=false, or outside a \
         Trainer use context::with_checks",
        method_name(op),
        shapes.join(" and ")
    ))
}

/// Refuses operands that `op` misreads.
pub(super) fn check_layout(result: &Tensor, op: &Op) -> Result<()> {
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
            Err(refusal(
                op,
                "skips the u8 index 255",
                "convert the indices with to_dtype(DType::U32)",
            ))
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

/// Refuses wrong layouts, and the results that are wrong for the values that they had.
pub(super) fn check_values(graph: &Graph) -> Result<()> {
    let visited = graph.vertices.iter().filter(|vertex| !vertex.inputs.is_empty());
    for (result, op) in visited.filter_map(|vertex| vertex.candle_op()) {
        if result.elem_count() > 0 {
            check_layout(result, op)?;
            check_result(&result.detach(), op)?;
        }
    }
    Ok(())
}

fn check_result(result: &Tensor, op: &Op) -> Result<()> {
    if !result.dtype().is_float() {
        return Ok(());
    }
    let keeps_nan = match op {
        Op::Unary(_, UnaryOp::Relu) => "nn::ops::relu passes it on",
        Op::Reduce(_, ReduceOp::Max | ReduceOp::Min, _) => "nn::ops::max and min pass it on",
        Op::MaxPool2D { .. } => "nn::ops::max_pool2d passes it on",
        Op::Binary(_, _, BinaryOp::Maximum | BinaryOp::Minimum) => "find out where it comes from",
        Op::Reduce(x, ReduceOp::Sum, _) => return check_sum(&x.detach(), result, op),
        Op::Unary(exponent, UnaryOp::Exp) => return check_power(exponent, op),
        _ => return Ok(()),
    };
    for operand in operands_of(op) {
        if has_nan(operand)? && !has_nan(result)? {
            return Err(refusal(op, "hides a NaN in its input", keeps_nan));
        }
    }
    Ok(())
}

/// Candle adds term by term in the tensor's own type, which stalls once the sum is large.
fn check_sum(x: &Tensor, sum: &Tensor, op: &Op) -> Result<()> {
    // Shorter sums cannot be off by the tolerance, which is a share of the terms' magnitudes.
    let (safe_terms, tolerance) = match x.dtype() {
        DType::BF16 => (16, 1. / 16.),
        DType::F16 => (32, 1. / 64.),
        DType::F32 => (16_384, 1e-3),
        _ => return Ok(()),
    };
    if x.elem_count() / sum.elem_count() <= safe_terms {
        return Ok(());
    }
    let axes: Vec<_> = (0..x.rank()).filter(|&axis| sum.dims()[axis] != x.dims()[axis]).collect();
    let terms = in_f64(x)?;
    let error = (in_f64(sum)? - terms.sum_keepdim(&axes[..])?)?.abs()?;
    if any(&error.gt(&(terms.abs()?.sum_keepdim(&axes[..])? * tolerance)?)?)? {
        let what = format!("loses its precision in {:?}", x.dtype());
        return Err(refusal(op, &what, "call nn::ops::sum or nn::ops::mean"));
    }
    Ok(())
}

/// `Tensor::pow` is exp(exponent · ln base), which is NaN for a negative base.
fn check_power(product: &Tensor, op: &Op) -> Result<()> {
    let Some(Op::Binary(exponent, logarithm, BinaryOp::Mul)) = op_of(product) else {
        return Ok(());
    };
    let Some(Op::Unary(base, UnaryOp::Log)) = op_of(logarithm) else { return Ok(()) };
    let exponent = exponent.detach();
    if any(&(base.detach().lt(0.)? * exponent.eq(&exponent.round()?)?)?)? {
        let remedy = "call powf or sqr";
        return Err(refusal(
            op,
            "is part of a Tensor::pow that is NaN for a negative base",
            remedy,
        ));
    }
    Ok(())
}

/// Refuses an op whose rule would read other values than the op did.
pub(super) fn check_unchanged(result: &Tensor, op: &Op) -> Result<()> {
    let reads_values = match op {
        Op::Binary(_, _, kind) => !matches!(kind, BinaryOp::Add | BinaryOp::Sub),
        Op::Unary(_, kind) => *kind != UnaryOp::Neg,
        Op::Reduce(_, kind, _) => *kind != ReduceOp::Sum,
        Op::Matmul(..)
        | Op::Conv1D { .. }
        | Op::Conv2D { .. }
        | Op::ConvTranspose1D { .. }
        | Op::ConvTranspose2D { .. }
        | Op::MaxPool2D { .. }
        | Op::Elu(..)
        | Op::Powf(..) => true,
        _ => false,
    };
    if !reads_values || result.elem_count() == 0 {
        return Ok(());
    }
    let Some(again) = replay(result, op)? else { return Ok(()) };
    if differ(&again, result)? {
        return Err(refusal(op, "had a tensor changed in place since it ran", CHANGED_IN_PLACE));
    }
    Ok(())
}

pub(super) const CHANGED_IN_PLACE: &str = "its gradient would use the new values. `detach()` shares its \
    memory with a Var, so read state that the step goes on to `set` with nn::snapshot";

/// Whether two runs of one op differ by more than the order of their sums explains.
pub(super) fn differ(a: &Tensor, b: &Tensor) -> Result<bool> {
    let tolerance = if matches!(a.dtype(), DType::F16 | DType::BF16) { 1e-2 } else { 1e-5 };
    let a = crate::op::widen(&a.detach())?;
    let b = crate::op::widen(&b.detach())?;
    let bound = (a.abs()?.max_all()? * tolerance)?;
    any(&(a - b)?.abs()?.broadcast_gt(&bound)?)
}

fn in_f64(x: &Tensor) -> Result<Tensor> {
    x.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F64)
}

fn has_nan(x: &Tensor) -> Result<bool> {
    let x = x.detach();
    any(&x.ne(&x)?)
}

pub(super) fn any(mask: &Tensor) -> Result<bool> {
    Ok(mask.elem_count() > 0 && mask.max_all()?.to_scalar::<u8>()? != 0)
}
