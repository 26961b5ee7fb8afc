//! An activation times a second tensor, as in the MLPs of Llama.

use candle_core::{Result, Tensor, bail};

use super::pointwise;
use crate::context::is_tuned;
use crate::data::Data;
use crate::graph::{Operands, Recording, operand};
use crate::kernels::pointwise::Function;
use crate::kernels::simd::Real;
use crate::op::{self, Op};

pub(crate) fn gated(
    name: &'static str,
    function: Function,
    gate: &Tensor,
    x: &Tensor,
) -> Result<Tensor> {
    if gate.dims() != x.dims() {
        bail!("{name}: the gate {:?} and the input {:?} differ in shape", gate.dims(), x.dims())
    }
    if is_tuned(gate.device()) {
        op::run(name, &Gated(function), [gate, x])
    } else {
        pointwise::apply(name, function, gate)? * operand(x)
    }
}

#[derive(Clone, Copy)]
struct Gated(Function);

impl Op for Gated {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let op @ Self(function) = *self;
        let gate = Data::<T>::of(inputs[0])?;
        let x = Data::<T>::of(inputs[1])?;
        let y = function.gate(&gate.read(), &x.read());
        let kept = vec![gate.tensor().clone(), x.tensor().clone()];
        let recording = Recording::of(inputs).second_order_through(kept, move |x| op.composed(x));
        recording.finish(y, inputs[0].shape(), move |mut dy, back| {
            let dx = function.gate_backward(&gate.read(), &x.read(), &mut dy);
            back.give(0, || dy);
            back.give(1, || dx);
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        self.0.composed(&inputs[..1])? * inputs[1]
    }
}
