//! Ops of the user's own.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::rules;
use crate::backend;
use crate::graph::{Incoming, Inputs, Origin, Rule, UserOp, edges_of, record, revive};
use crate::runtime::context::{Observer, lease};
use crate::runtime::precision;

/// An op with a forward pass and a backward rule of your own, on any number of inputs and on any
/// device. Run it with [`apply`].
///
/// ```
/// use candle_lightning_nn::{autograd, candle::*};
///
/// /// Rounds, and passes the gradient straight through.
/// struct Quantize;
///
/// impl autograd::Function for Quantize {
///     fn forward(&self, inputs: &[Tensor]) -> Result<Tensor> {
///         inputs[0].round()
///     }
///
///     fn backward(&self, _: &[Tensor], _: &Tensor, gradient: &Tensor) -> Result<Vec<Option<Tensor>>> {
///         Ok(vec![Some(gradient.clone())])
///     }
/// }
///
/// let x = Var::new(&[1.8f32], &Device::Cpu)?;
/// let loss = autograd::apply(Quantize, &[&x])?.sqr()?;
/// assert_eq!(autograd::grad(&loss, [&x])?[0].to_vec1::<f32>()?, [4.]);
/// # Ok::<(), Error>(())
/// ```
pub trait Function: Send + Sync + 'static {
    /// What messages and the profiler call it.
    fn name(&self) -> &'static str {
        std::any::type_name::<Self>()
    }

    /// The result. No gradient flows through what is done here.
    fn forward(&self, inputs: &[Tensor]) -> Result<Tensor>;

    /// From the `gradient` of the `output`, one for each input with its shape and type, or `None`.
    fn backward(
        &self,
        inputs: &[Tensor],
        output: &Tensor,
        gradient: &Tensor,
    ) -> Result<Vec<Option<Tensor>>>;

    /// Return true if `backward` is made of tensor ops on its arguments alone. Otherwise a second
    /// derivative through this op is an error.
    fn is_twice_differentiable(&self) -> bool {
        false
    }
}

/// Runs `function`, and records its backward rule if any input needs a gradient.
pub fn apply(function: impl Function, inputs: &[&Tensor]) -> Result<Tensor> {
    apply_shared(Arc::new(function), inputs)
}

fn apply_shared(function: Arc<dyn Function>, inputs: &[&Tensor]) -> Result<Tensor> {
    lease::need(inputs.iter().copied())?;
    let constants: Vec<_> = inputs.iter().map(|input| input.detach()).collect();
    let output =
        Observer::timed(function.name(), || precision::full(|| function.forward(&constants)))?
            .detach();
    let edges = edges_of(inputs);
    if edges.iter().all(Option::is_none) || !output.dtype().is_float() {
        return Ok(output);
    }
    let name = function.name();
    let inputs = inputs.iter().copied().cloned().collect();
    let call = Call { function, inputs, output: output.clone() };
    Ok(record(name, edges, vec![backend::copy(&output)?], Box::new(call))?.remove(0))
}

struct Call {
    function: Arc<dyn Function>,
    inputs: Vec<Tensor>,
    output: Tensor,
}

impl Rule for Call {
    fn backward(&self, own: &Origin, gradients: Incoming, inputs: &mut dyn Inputs) -> Result<()> {
        let name = self.function.name();
        lease::need(&self.inputs)?;
        let gradient = gradients[0].take().expect("the only result has a gradient");
        let gradient = gradient.contiguous()?.into_tensor();
        let found = if !inputs.creates_graph() {
            let constants: Vec<_> = self.inputs.iter().map(Tensor::detach).collect();
            self.function.backward(&constants, &self.output, &gradient)?
        } else if self.function.is_twice_differentiable() {
            self.function.backward(&self.inputs, &revive(own, &self.output)?, &gradient)?
        } else {
            bail!("{name} has no second derivative, unless its is_twice_differentiable says so")
        };
        rules::give_from_user(name, &self.inputs.iter().collect::<Vec<_>>(), found, inputs)
    }

    fn as_user_op(&self) -> Option<&dyn UserOp> {
        Some(self)
    }
}

impl UserOp for Call {
    fn operands(&self) -> &[Tensor] {
        &self.inputs
    }

    fn run_on(&self, operands: &[Tensor]) -> Result<Tensor> {
        apply_shared(self.function.clone(), &operands.iter().collect::<Vec<_>>())
    }
}
