//! Reading the edges of Candle's graph.
//!
//! `candle_core::op::Op` is public, but the accessor `Tensor::op` is not. `sorted_nodes` hands out
//! references into that very field, so its offset can be measured. candle-core is pinned exactly,
//! the offset is checked once against known graphs, and without it no gradient is taken.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::LazyLock;

use candle_core::op::{BinaryOp, Op, UnaryOp};
use candle_core::{CustomOp1, Device, Result, Tensor, Var, bail};

use super::Edge;
use super::link::{Emit, OUTPUT};
use crate::runtime::context::Moment;

/// Where the body of a tensor keeps its `Option<Op>`.
static OP_OFFSET: LazyLock<Option<usize>> = LazyLock::new(find_offset);

fn op_offset() -> Option<usize> {
    #[cfg(test)]
    if crate::runtime::context::Context::read(|context| context.own.pretends_unreadable_graph) {
        return None;
    }
    *OP_OFFSET
}

/// Candle's own backward pass is no way out, since it is wrong for several ops.
pub(crate) fn require_readable() -> Result<()> {
    if op_offset().is_none() {
        bail!(
            "this build of Candle has a graph that cannot be read, so no gradient can be taken; use the \
             candle-core release that candle-lightning asks for, without a patch"
        )
    }
    Ok(())
}

/// The op that made `tensor`, if Candle recorded one.
pub(crate) fn op_of(tensor: &Tensor) -> Option<&Op> {
    // SAFETY: `find_offset` found the field there.
    unsafe { op_at(tensor, op_offset()?) }
}

/// Where the gradient of `tensor` goes.
pub(crate) fn edge_of(tensor: &Tensor) -> Edge {
    match op_of(tensor) {
        Some(Op::CustomOp1(_, op)) if ptr::eq(op.name(), OUTPUT.as_str()) => {
            let op: &(dyn CustomOp1 + Send + Sync) = &***op;
            // SAFETY: Candle's trait has no `Any`, so the address of the name stands in for a type
            // id. It is that of a private allocation, which only `Emit::name` returns.
            let emit = unsafe { &*ptr::from_ref(op).cast::<Emit>() };
            Edge::Ours(emit.origin.clone())
        }
        _ => Edge::Candle(tensor.clone()),
    }
}

/// # Safety
/// The body of a tensor has an `Option<Op>` at `offset`. Candle never changes it.
unsafe fn op_at(tensor: &Tensor, offset: usize) -> Option<&Op> {
    // SAFETY: as the caller promised.
    unsafe { &*ptr::from_ref(&**tensor).byte_add(offset).cast::<Option<Op>>() }.as_ref()
}

fn find_offset() -> Option<usize> {
    let leaf = Var::new(1f32, &Device::Cpu).ok()?.into_inner();
    let constant = leaf.detach();
    let negated = leaf.neg().ok()?;
    let product = constant.mul(&leaf).ok()?;

    // Two ops whose operands lie at different places must agree before anything is read.
    let offset = measure(&negated, Op::Unary(leaf.clone(), UnaryOp::Neg))?;
    let again = measure(&product, Op::Binary(constant.clone(), leaf.clone(), BinaryOp::Mul))?;
    let fits = offset + size_of::<Option<Op>>() <= size_of_val(&*leaf);
    if offset != again || !fits || !offset.is_multiple_of(align_of::<Option<Op>>()) {
        return None;
    }
    // SAFETY: both ops lie at that offset, as the references to their operands show.
    let read = |tensor| unsafe { op_at(tensor, offset) };
    let is_right = read(&leaf).is_none()
        && matches!(read(&negated), Some(Op::Unary(x, UnaryOp::Neg)) if x.id() == leaf.id())
        && matches!(read(&product), Some(Op::Binary(x, _, BinaryOp::Mul)) if x.id() == constant.id())
        && Moment::of(&negated) < Moment::of(&product);
    is_right.then_some(offset)
}

/// The offset of the op in `node`, whose last operand is a variable. `twin` is an equal op of our
/// own making, which shows how far into the field that operand lies.
fn measure(node: &Tensor, twin: Op) -> Option<usize> {
    let operand = *node.sorted_nodes().get(1)?;
    let in_body = ptr::from_ref(operand).addr().checked_sub(ptr::from_ref(&**node).addr())?;
    let field = Some(twin);
    let Some(Op::Unary(operand, _) | Op::Binary(_, operand, _)) = &field else { return None };
    in_body.checked_sub(ptr::from_ref(operand).addr() - ptr::from_ref(&field).addr())
}
