//! Reshaping and transposing.

use candle_core::shape::{Dim, ShapeWithOneHole};
use candle_core::{Result, Tensor, bail};

use crate::cuda::copy;
use crate::data::with_strided;
use crate::graph::{CudaCall, Operands, Recording, operand, record_rule, traced};
use crate::kernels::simd::Real;
use crate::kernels::strided;
use crate::op::{self, Op};

/// `x.reshape(shape)`.
pub fn reshape(x: &Tensor, shape: impl ShapeWithOneHole) -> Result<Tensor> {
    traced(operand(x).reshape(shape)?)
}

/// `x.flatten_from(dim)`.
pub fn flatten_from(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (kept, merged) = x.dims().split_at(dim.to_index(x.shape(), "flatten_from")?);
    reshape(x, [kept, &[merged.iter().product()]].concat())
}

/// Swaps the last two axes, and makes the result contiguous.
pub fn transpose(x: &Tensor) -> Result<Tensor> {
    if x.rank() < 2 {
        bail!("transpose: input {:?} has fewer than two dimensions", x.dims())
    }
    let mut order: Vec<_> = (0..x.rank()).collect();
    order.swap(x.rank() - 2, x.rank() - 1);
    permute("transpose", x, order)
}

/// A contiguous tensor with the axes of `x` in this `order`, for `layer`.
pub(crate) fn permute(layer: &str, x: &Tensor, order: Vec<usize>) -> Result<Tensor> {
    op::check_float(layer, x)?;
    op::run("transpose", &Permute(order), [x])
}

struct Permute(Vec<usize>);

impl Permute {
    /// For an order that moves only axes of length 1. The reshape gives those their usual strides.
    fn without_copy(&self, x: &Tensor) -> Result<Tensor> {
        let view = operand(x).permute(&self.0[..])?;
        view.reshape(view.shape())
    }
}

impl Op for Permute {
    const ONLY_MOVES: bool = true;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let view = inputs[0].detach().permute(&self.0[..])?;
        if view.is_contiguous() {
            return self.without_copy(inputs[0]);
        }
        let y = with_strided(&view, strided::to_vec::<T>)?;
        let back = strided::inverse(&self.0);
        // The gradient stays a view, since the next rule may well want its layout.
        record_rule(inputs, y, view.shape(), move |dy, inputs| {
            let dx = dy.view(|dy| dy.permute(&back[..]))?;
            drop(dy);
            inputs.give(0, || Ok(dx))
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let view = call.operands[0].detach().permute(&self.0[..])?;
        if view.is_contiguous() {
            return self.without_copy(call.operands[0]).map(Some);
        }
        let y = copy::dense(&view, call.compute)?;
        let back_order = strided::inverse(&self.0);
        let order = back_order.clone();
        let recording = Recording::of(call.operands)
            .second_order(move |dy, again| again.give(0, |_| dy.permute(&order[..])));
        recording.finish_on_cuda(call, y, view.shape(), move |dy, back| {
            let dx = dy.view(|dy| dy.permute(&back_order[..]))?;
            drop(dy);
            back.pass_on(0, dx)
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].permute(&self.0[..])?.contiguous()
    }
}
