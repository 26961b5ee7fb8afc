//! Finding the results that Candle's forward pass gets wrong. Each rule here follows the source of
//! the pinned release, so that only what is really wrong is refused.
//!
//! A backward pass checks each op that it visits. Where a history ends before that, as at a layer
//! under `no_grad`, it is [left](crate::runtime::context::leave_for_checks) with the step's observer.

mod layouts;
pub(crate) mod nan;
pub(crate) mod values;

use candle_core::op::Op;
use candle_core::{Error, Result, Tensor};
use rustc_hash::FxHashMap;

use super::names;
use crate::graph::{Edge, Graph, takes_gradient};
use crate::runtime::context::{self, CheckLog, Checks, Context, Mode, Moment, Observer};
use crate::runtime::storage::stored_bytes;

pub(crate) const OPT_OUT: &str = "To go on regardless, set trainer.check_forward=false, or outside a \
    Trainer use context::with_checks";

fn refusal(op: &Op, what: &str, remedy: &str) -> Error {
    Error::Msg(format!("{} {what}; {remedy}. {OPT_OUT}", names::describe(op)))
}

/// Checks one of Candle's ops for the backward pass.
pub(crate) fn check_once(result: &Tensor, op: &Op, checks: Checks) -> Result<()> {
    // The cheap checks cost less than asking.
    let is_done = || {
        CheckLog::current().is_some_and(|log| log.checked.lock().contains_key(&Moment::of(result)))
    };
    if checks == Checks::Values && is_done() { Ok(()) } else { check(result, op, checks) }
}

fn check(result: &Tensor, op: &Op, checks: Checks) -> Result<()> {
    if checks == Checks::None || result.elem_count() == 0 {
        return Ok(());
    }
    layouts::check(result, op)?;
    // Reading values on a GPU makes the host wait.
    if checks == Checks::Values || result.device().is_cpu() {
        nan::check_not_hidden(result, op)?;
    }
    if checks == Checks::Values { values::check(result, op) } else { Ok(()) }
}

/// Checks the histories that have been left with the observer, and lets go of them.
pub(crate) fn check_what_was_left() -> Result<()> {
    let left = Observer::read(|observer| {
        Some(std::mem::take(&mut *observer.checks.as_ref()?.left.lock()))
    });
    check_histories(&left.unwrap_or_default())
}

/// Checks the ops behind `roots`, but for those that a backward pass is going to have checked.
pub(crate) fn check_histories(roots: &[Tensor]) -> Result<()> {
    let checks = context::checks();
    if roots.is_empty() || checks == Checks::None {
        return Ok(());
    }
    let step = Context::read(|context| context.step.clone());
    let trusts_backward =
        checks != Checks::Values && (step.is_training_step || step.is_grad_enabled);
    let awaits_backward = |edge: &Edge| {
        trusts_backward
            && edge.dtype().is_float()
            && step.timeline.mode_at(edge.moment()) == Mode::Enabled
    };
    let mut unobserved = FxHashMap::default();
    let mut observed = step.observer.checks.as_ref().map(|log| log.checked.lock());
    let checked = observed.as_deref_mut().unwrap_or(&mut unobserved);
    let is_new = |edge: &Edge| !checked.contains_key(&edge.moment()) && !awaits_backward(edge);
    let graph = Graph::explore(&roots.iter().collect::<Vec<_>>(), is_new);
    let longest_chain = note_chains(&graph, step.observer.trace.is_some(), checked);
    drop(observed);
    let visited = graph.vertices.iter().filter(|vertex| !vertex.inputs.is_empty());
    for (result, op) in visited.filter_map(|vertex| vertex.candle_op()) {
        check(result, op, checks)?;
    }
    step.observer.trace.map_or(Ok(()), |trace| trace.bound(longest_chain))
}

/// Notes for each op how many bytes it keeps alive at least, and returns the most. What takes a
/// gradient would be kept anyway, and does not count.
fn note_chains(graph: &Graph, is_traced: bool, bytes: &mut FxHashMap<Moment, usize>) -> usize {
    let mut most = 0;
    for vertex in graph.vertices.iter().rev().filter(|vertex| !vertex.inputs.is_empty()) {
        let inputs = vertex.inputs.iter().flatten().map(|port| &graph.vertices[port.vertex].edge);
        let behind = inputs.filter_map(|input| bytes.get(&input.moment())).max();
        let own = match vertex.candle_op() {
            Some((x, op)) if is_traced && !is_view(op) && !takes_gradient(x) => stored_bytes(x),
            _ => 0,
        };
        let chain = behind.unwrap_or(&0) + own;
        bytes.insert(vertex.edge.moment(), chain);
        most = most.max(chain);
    }
    most
}

pub(crate) fn is_view(op: &Op) -> bool {
    matches!(
        op,
        Op::Broadcast(_) | Op::Narrow(..) | Op::Transpose(..) | Op::Permute(..) | Op::Reshape(_)
    )
}

pub(crate) fn any(mask: &Tensor) -> Result<bool> {
    Ok(mask.elem_count() > 0 && mask.max_all()?.to_scalar::<u8>()? != 0)
}
