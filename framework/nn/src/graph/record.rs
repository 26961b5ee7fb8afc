//! Recording one of our ops, and which tensors need that.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::link::{self, InTransit};
use super::node::{Description, Node};
use super::{Edge, Origin, Rule, edge_of, leads_to_variable};
use crate::backend;
use crate::runtime::context::{self, Context, Mode, Moment};

/// False for a constant, a frozen parameter, and what was computed under `no_grad`.
pub(crate) fn takes_gradient(x: &Tensor) -> bool {
    let is_live = |Context { step, .. }: &Context| {
        if x.is_variable() {
            return step.frozen.as_ref().is_none_or(|frozen| !frozen.is_frozen(x.id()));
        }
        let trace = step.observer.trace.as_ref();
        step.timeline.mode_at(Moment::of(x)) != Mode::Disabled
            && trace.is_none_or(|trace| leads_to_variable(x, &mut trace.leads_to_variable.lock()))
    };
    x.track_op() && Context::read(is_live)
}

/// Whether an op that runs now must record a way back to `input`. If not, its history ends here, and is
/// left for the checks.
pub(crate) fn needs_gradient(input: &Tensor) -> bool {
    let is_needed = context::is_grad_enabled() && takes_gradient(input);
    if !is_needed {
        context::leave_for_checks(input);
    }
    is_needed
}

/// `x` for Candle's ops: without its history, unless it needs a gradient.
pub(crate) fn operand(x: &Tensor) -> Tensor {
    if needs_gradient(x) { x.clone() } else { x.detach() }
}

/// Where the gradients of an op's `inputs` go: `None` for one that needs none.
pub(crate) fn edges_of(inputs: &[&Tensor]) -> Vec<Option<Edge>> {
    let edge = |x: &&Tensor| (x.dtype().is_float() && needs_gradient(x)).then(|| edge_of(x));
    inputs.iter().map(edge).collect()
}

/// Adds a node to the graph, and returns its `results` with their history. The `rule` takes their gradients to
/// the `inputs`, of which at least one wants that.
///
/// The results give up their memory, so each must be a kernel's output or from [`backend::copy`].
pub(crate) fn record(
    name: &'static str,
    inputs: Vec<Option<Edge>>,
    results: Vec<Tensor>,
    rule: Box<dyn Rule>,
) -> Result<Vec<Tensor>> {
    let describe = |result: &Tensor| Description {
        shape: result.shape().clone(),
        dtype: result.dtype(),
        device: result.device().clone(),
    };
    let node = Arc::new(Node {
        name,
        inputs,
        results: results.iter().map(describe).collect(),
        rule,
        in_transit: InTransit::default(),
    });
    let token = link::make_token(&node)?;
    let emit = |(result, values)| {
        let origin = Origin { token: token.clone(), node: node.clone(), result };
        link::emit(origin, backend::into_storage(values)?)
    };
    results.into_iter().enumerate().map(emit).collect()
}

/// The result at `origin` with its history, from the `values` that someone has kept of it.
pub(crate) fn revive(origin: &Origin, values: &Tensor) -> Result<Tensor> {
    let dtype = origin.description().dtype;
    let values = if values.dtype() == dtype {
        backend::copy(values)
    } else {
        backend::dense(values, dtype)
    }?;
    link::emit(origin.clone(), backend::into_storage(values)?)
}
