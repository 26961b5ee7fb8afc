//! Asking for gradients.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var, bail};

use super::engine::BackwardPass;
use crate::graph::{Edge, Gradient, Graph, Seed, edge_of, takes_gradient};
use crate::runtime::context;

/// The gradients of the sum of `loss` with respect to every variable that it depends on, in the
/// store that candle-nn's optimizers take. They keep no graph alive.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    let mut variables = Vec::new();
    let mut find_variable = |edge: &Edge, _| {
        let tensor = edge.in_candle();
        if !(tensor.is_variable() && tensor.dtype().is_float() && takes_gradient(tensor)) {
            return None;
        }
        variables.push(tensor.id());
        Some(variables.len() - 1)
    };
    let seed = Seed { tensor: loss.clone(), gradient: Gradient::fresh(loss.ones_like()?) };
    let arrivals = BackwardPass { is_borrowed: true, ..BackwardPass::to(&mut find_variable) }
        .run(vec![seed])?;
    let mut store = GradStore::default();
    for arrival in arrivals {
        store.insert_id(variables[arrival.target], arrival.gradient.into_writable()?.into_tensor());
    }
    Ok(store)
}

/// The gradients of the sum of `output` with respect to `inputs`, as constants. The graph stays as
/// it is, and no parameter's sum changes. [`Grad`] has more options.
pub fn grad<const N: usize>(output: &Tensor, inputs: [&Tensor; N]) -> Result<[Tensor; N]> {
    Grad::of(output).wrt(inputs)
}

/// `x` as a tensor that gradients can be taken with respect to. Compute from the result, not from
/// `x`. A history that `x` has stays.
pub fn requires_grad(x: &Tensor) -> Result<Tensor> {
    if !x.dtype().is_float() {
        bail!("requires_grad: {:?} is {:?}, and only floats have gradients", x.dims(), x.dtype())
    }
    if takes_gradient(x) {
        return Ok(x.clone());
    }
    Ok(Var::from_tensor(&x.detach())?.into_inner())
}

/// Drops `tensor` and the graph behind it op by op. Candle drops a graph recursively, which an
/// ordinary thread's stack allows for some thousands of chained ops.
pub fn free(tensor: Tensor) {
    let graph = Graph::explore(&[&tensor], |_| true);
    drop(tensor);
    drop(graph);
}

/// PyTorch's `torch.autograd.grad`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Grad {
    output: Tensor,
    weights: Option<Tensor>,
    create_graph: bool,
    allow_unused: bool,
}

impl Grad {
    /// Differentiates the sum of `output`.
    pub fn of(output: &Tensor) -> Self {
        Self { output: output.clone(), weights: None, create_graph: false, allow_unused: false }
    }

    /// Weights each element of the output in that sum, as `grad_outputs` does in PyTorch.
    pub fn weights(self, weights: &Tensor) -> Self {
        Self { weights: Some(weights.clone()), ..self }
    }

    /// Gives the gradients a history, so that they can be part of a loss or be differentiated again.
    /// A [`Function`](super::Function) that is not twice differentiable is then an error.
    pub fn create_graph(self, create_graph: bool) -> Self {
        Self { create_graph, ..self }
    }

    /// Gives zeros for an input that the output does not depend on, instead of an error.
    pub fn allow_unused(self, allow_unused: bool) -> Self {
        Self { allow_unused, ..self }
    }

    /// The gradients with respect to `inputs`: variables, results of [`requires_grad`], or anything
    /// computed from those.
    pub fn wrt<const N: usize>(&self, inputs: [&Tensor; N]) -> Result<[Tensor; N]> {
        let gradients = self.wrt_all(&inputs)?;
        Ok(std::array::from_fn(|input| gradients[input].clone()))
    }

    /// [`Self::wrt`] for any number of inputs.
    pub fn wrt_all(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        for (position, input) in inputs.iter().enumerate() {
            if !(input.dtype().is_float() && takes_gradient(input)) {
                bail!(
                    "grad: input {position} of {:?} takes no gradient; compute the output from what \
                     autograd::requires_grad makes of it, outside no_grad",
                    input.dims()
                )
            }
        }
        let found = self.run(inputs)?;
        let or_zeros = |(position, gradient): (usize, Option<Tensor>)| match gradient {
            Some(gradient) => Ok(gradient),
            None if self.allow_unused => inputs[position].zeros_like(),
            None => bail!(
                "grad: the output does not depend on input {position} of {:?}. Inside no_grad or an evaluation \
                 step, compute it in context::enable_grad; if it is a gradient, take that with create_graph; to \
                 get zeros, set allow_unused",
                inputs[position].dims()
            ),
        };
        found.into_iter().enumerate().map(or_zeros).collect()
    }

    fn seed(&self) -> Result<Tensor> {
        let output = &self.output;
        let kind = |x: &Tensor| format!("{:?} of {:?}", x.dims(), x.dtype());
        match &self.weights {
            None => output.ones_like(),
            Some(weights) if kind(weights) != kind(output) => {
                bail!("grad: weights {} do not fit the output {}", kind(weights), kind(output))
            }
            Some(weights) if self.create_graph => Ok(weights.clone()),
            Some(weights) => Ok(weights.detach()),
        }
    }

    fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Option<Tensor>>> {
        let key = |edge: Edge| (edge.moment(), edge.result());
        let keys: Vec<_> = inputs.iter().map(|input| key(edge_of(input))).collect();
        // An input that is listed twice is one target.
        let targets: rustc_hash::FxHashMap<_, _> = keys.iter().copied().zip(0..).collect();
        let mut find_input = |edge: &Edge, result| targets.get(&(edge.moment(), result)).copied();
        let oldest = keys.iter().map(|&(moment, _)| moment).min().unwrap_or_default();
        let pass = BackwardPass {
            stops_at: &|edge| edge.moment() < oldest,
            creates_graph: self.create_graph,
            is_borrowed: true,
            ..BackwardPass::to(&mut find_input)
        };
        let seed = Seed { tensor: self.output.clone(), gradient: Gradient::shared(self.seed()?) };
        let differentiate = || {
            let mut gradients = vec![None; inputs.len()];
            for arrival in pass.run(vec![seed])? {
                gradients[arrival.target] = Some(arrival.gradient.into_writable()?.into_tensor());
            }
            Ok(keys.iter().map(|key| gradients[targets[key]].clone()).collect())
        };
        if self.create_graph { context::enable_grad(differentiate) } else { differentiate() }
    }
}
