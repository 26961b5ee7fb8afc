//! The results that are wrong for the values that an op had. Finding them takes about a forward pass.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{DType, Result, Tensor};

use super::{any, refusal};
use crate::backend::widen;
use crate::graph::op_of;
use crate::inspect::replay::replay;
use crate::runtime::context::lease;

pub(super) fn check(result: &Tensor, op: &Op) -> Result<()> {
    match op {
        Op::Reduce(x, ReduceOp::Sum, _) => check_sum(&x.detach(), &result.detach(), op),
        Op::Unary(exponent, UnaryOp::Exp) => check_power(exponent, op),
        _ => Ok(()),
    }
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
    lease::need([x])?;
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
    lease::need([exponent, base])?;
    let exponent = exponent.detach();
    if any(&(base.detach().lt(0.)? * exponent.eq(&exponent.round()?)?)?)? {
        let what = "is part of a Tensor::pow that is NaN for a negative base";
        return Err(refusal(op, what, "call powf or sqr"));
    }
    Ok(())
}

/// Refuses an op whose rule would read other values than the op did.
pub(crate) fn check_unchanged(result: &Tensor, op: &Op) -> Result<()> {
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

pub(crate) const CHANGED_IN_PLACE: &str = "its gradient would use the new values. `detach()` shares its \
    memory with a Var, so read state that the step goes on to `set` with nn::snapshot";

/// Whether two runs of one op differ by more than the order of their sums explains.
pub(crate) fn differ(a: &Tensor, b: &Tensor) -> Result<bool> {
    let tolerance = if matches!(a.dtype(), DType::F16 | DType::BF16) { 1e-2 } else { 1e-5 };
    let a = widen(&a.detach())?;
    let b = widen(&b.detach())?;
    let bound = (a.abs()?.max_all()? * tolerance)?;
    any(&(a - b)?.abs()?.broadcast_gt(&bound)?)
}

fn in_f64(x: &Tensor) -> Result<Tensor> {
    x.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::F64)
}
