//! Ops that hide a NaN, and ops that make one.

use std::cmp::Reverse;

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{DType, Result, Tensor};

use super::{any, refusal};
use crate::backend::cpu::elementwise;
use crate::backend::host::with_slice;
use crate::graph::{Edge, Graph, op_of, operands_of};
use crate::inspect::names::describe;
use crate::runtime::context::{CheckLog, Context, lease};

/// In PyTorch the NaN would reach the loss. So in a training step it is noted, for the Trainer to treat
/// the loss as NaN, and elsewhere it is an error.
pub(super) fn check_not_hidden(result: &Tensor, op: &Op) -> Result<()> {
    let remedy = match op {
        Op::Unary(_, UnaryOp::Relu) => "nn::ops::relu passes it on",
        Op::Reduce(_, ReduceOp::Max | ReduceOp::Min, _) => "nn::ops::max and min pass it on",
        Op::MaxPool2D { .. } => "nn::ops::max_pool2d passes it on",
        Op::Binary(_, _, BinaryOp::Maximum | BinaryOp::Minimum) => "find out where it comes from",
        _ => return Ok(()),
    };
    if !reads_nan(op)? || has_nan(result)? {
        return Ok(());
    }
    let error = refusal(op, "hides a NaN in its input", remedy);
    match CheckLog::current().filter(|_| Context::read(|context| context.step.is_training_step)) {
        Some(log) => {
            log.hidden_nan.get_or_init(|| error.to_string());
            Ok(())
        }
        None => Err(error),
    }
}

/// Which of Candle's ops made the first NaN on the way to `loss`, and what to do about it. `None` if it
/// came with the data or from one of our layers.
pub(crate) fn origin(loss: &Tensor) -> Result<Option<String>> {
    // Our ops keep no results to look at, but all of them pass a NaN on.
    let may_carry_nan = |edge: &Edge| match edge {
        Edge::Ours(_) => true,
        Edge::Candle(tensor) => has_nan(tensor).unwrap_or(false),
    };
    let graph = Graph::explore(&[loss], may_carry_nan);
    let carriers = graph.vertices.iter().rev().filter(|vertex| !vertex.inputs.is_empty());
    for (_, op) in carriers.filter_map(|vertex| vertex.candle_op()) {
        if !reads_nan(op)? {
            return explain(op).map(Some);
        }
    }
    Ok(None)
}

fn explain(op: &Op) -> Result<String> {
    let remedy = match op {
        Op::Matmul(_, right) if is_triangle_of_ones(right)? => {
            "Tensor::cumsum is such a product, and multiplies an infinite term by zero. Call nn::ops::cumsum"
        }
        Op::Binary(_, shift, BinaryOp::Sub) if is_broadcast_maximum(shift) => {
            "Tensor::log_sum_exp subtracts a maximum in this way, though that is infinite. Call \
             nn::ops::log_sum_exp"
        }
        Op::Unary(_, UnaryOp::Log) => {
            "its input is negative. If it is the base of a Tensor::pow, call powf or sqr"
        }
        Op::Unary(_, UnaryOp::Sqrt) | Op::Powf(..) => "its input is negative. Clamp that at zero",
        Op::Binary(_, _, BinaryOp::Div) => {
            "it divides zero by zero, or infinity by infinity. Keep the divisor above zero, or lower the rate"
        }
        _ => "an operand is infinite or too large. Mask that with where_cond, or lower the rate",
    };
    Ok(format!("The first NaN comes from {}: {remedy}", describe(op)))
}

/// Whether `x` is the right operand of the product that `Tensor::cumsum` makes.
fn is_triangle_of_ones(x: &Tensor) -> Result<bool> {
    let [.., rows, columns] = *x.dims() else { return Ok(false) };
    if x.track_op() || rows != columns {
        return Ok(false);
    }
    Ok(!any(&x.broadcast_ne(&Tensor::triu2(rows, x.dtype(), x.device())?)?)?)
}

fn is_broadcast_maximum(x: &Tensor) -> bool {
    match op_of(x) {
        Some(Op::Broadcast(inner)) => is_broadcast_maximum(inner),
        op => matches!(op, Some(Op::Reduce(_, ReduceOp::Max, _))),
    }
}

fn reads_nan(op: &Op) -> Result<bool> {
    for operand in operands_of(op) {
        if has_nan(operand)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn has_nan(x: &Tensor) -> Result<bool> {
    if !x.dtype().is_float() || x.elem_count() == 0 {
        return Ok(false);
    }
    lease::need([x])?;
    let x = in_memory_order(x)?;
    match x.dtype() {
        DType::F32 if x.device().is_cpu() => with_slice(&x, elementwise::has_nan::<f32>),
        _ => any(&x.ne(&x)?),
    }
}

/// Each element of `x` once, in an order that spares a broadcast or transposed view its copy.
fn in_memory_order(x: &Tensor) -> Result<Tensor> {
    let mut x = x.detach();
    if x.is_contiguous() {
        return Ok(x);
    }
    let mut axes: Vec<_> = (0..x.rank()).collect();
    for &axis in &axes {
        if x.stride()[axis] == 0 {
            x = x.narrow(axis, 0, 1)?;
        }
    }
    axes.sort_by_key(|&axis| Reverse(x.stride()[axis]));
    x.permute(axes)
}
