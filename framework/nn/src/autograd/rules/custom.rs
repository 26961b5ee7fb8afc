//! Ops whose rule someone else wrote.

use candle_core::op::Op;
use candle_core::{Result, Tensor, bail};

use super::{Flow, saved};
use crate::graph::{Gradient, Inputs, operands_of};
use crate::inspect::names::method_name;

/// Candle's `CustomOp1`, `CustomOp2` and `CustomOp3`.
pub fn backward(result: &Tensor, op: &Op, Flow { dy, inputs }: Flow) -> Result<()> {
    let name = method_name(op);
    // Nothing says whether a custom rule can be differentiated. That of candle-nn's sigmoid can.
    if inputs.creates_graph() && name != "sigmoid" {
        bail!(
            "the custom op {name} has no second derivative; make it an autograd::Function that is_twice_differentiable"
        )
    }
    let operands = operands_of(op);
    let x: Vec<_> = operands.iter().map(|operand| saved(inputs, operand)).collect();
    let y = saved(inputs, result);
    let dy = dy.contiguous()?.into_tensor();
    let found = match op {
        Op::CustomOp1(_, op) => vec![op.bwd(&x[0], &y, &dy)?],
        Op::CustomOp2(_, _, op) => <[_; 2]>::from(op.bwd(&x[0], &x[1], &y, &dy)?).into(),
        Op::CustomOp3(_, _, _, op) => <[_; 3]>::from(op.bwd(&x[0], &x[1], &x[2], &y, &dy)?).into(),
        _ => unreachable!("the op is a custom one"),
    };
    give_from_user(name, &operands, found, inputs)
}

/// Checks the gradients that a user's rule has `found`, and hands them over.
pub(crate) fn give_from_user(
    name: &str,
    operands: &[&Tensor],
    found: Vec<Option<Tensor>>,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    if found.len() != operands.len() {
        bail!("{name}: backward gave {} gradients for {} inputs", found.len(), operands.len())
    }
    for (input, (x, gradient)) in operands.iter().zip(found).enumerate() {
        let Some(gradient) = gradient.filter(|_| inputs.wants(input)) else { continue };
        let fits = gradient.dims() == x.dims()
            && gradient.dtype() == x.dtype()
            && gradient.device().same_device(x.device());
        if !fits {
            let (given, wanted) = (kind(&gradient), kind(x));
            bail!("{name}: backward gave {given} for input {input}, which is {wanted}")
        }
        let gradient = if inputs.creates_graph() { gradient } else { gradient.detach() };
        inputs.add(input, Gradient::shared(gradient))?;
    }
    Ok(())
}

fn kind(x: &Tensor) -> String {
    format!("{:?} of {:?} on {:?}", x.dims(), x.dtype(), x.device().location())
}
