//! Adding tensors without keeping them.

use candle_core::{Result, Tensor, bail};

use crate::axes::{sum_gradient_to, sum_to};
use crate::cuda::{channels, pointwise};
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording, record_rule};
use crate::kernels::elementwise;
use crate::kernels::simd::Real;
use crate::op::{self, Op};

/// `a + b` for a residual connection, a bias or a position embedding: `b` has the shape of `a` or
/// of its trailing axes. Unlike `+`, it keeps neither for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if !a.dims().ends_with(b.dims()) {
        bail!(
            "add: {:?} is neither the shape {:?} nor its end; use broadcast_add",
            b.dims(),
            a.dims()
        )
    }
    op::run("add", &Add, [a, b])
}

struct Add;

impl Op for Add {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let sum = elementwise::sum_of(
            &Data::<T>::of(inputs[0])?.read(),
            &Data::<T>::of(inputs[1])?.read(),
        );
        let a_shape = inputs[0].shape();
        let repeated = Some(inputs[1].shape()).filter(|&b_shape| b_shape != a_shape).cloned();
        record_rule(inputs, sum, a_shape, move |dy, inputs| {
            inputs.give(1, || match &repeated {
                Some(shape) => sum_gradient_to(dy.clone(), shape),
                None => Ok(dy.clone()),
            })?;
            inputs.give(0, || Ok(dy))
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let sum = pointwise::add(&call.input(0)?, &call.input(1)?)?;
        let a_shape = call.operands[0].shape();
        let b_shape = call.operands[1].shape().clone();
        let repeated_len = Some(b_shape.elem_count()).filter(|_| b_shape != *a_shape);
        let recording = Recording::of(call.operands).second_order(move |dy, again| {
            again.give(1, |_| sum_to(dy, &b_shape))?;
            again.give(0, |_| Ok(dy.clone()))
        });
        recording.finish_on_cuda(call, sum, a_shape, move |dy, back| {
            match repeated_len {
                Some(len) => back.give(1, || channels::bias_gradient(dy.peek(), len))?,
                None => back.pass_on(1, dy.clone())?,
            }
            back.pass_on(0, dy)
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].broadcast_add(inputs[1])
    }
}
