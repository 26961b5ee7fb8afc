//! How far a backward pass reaches, and what becomes of a graph that it may not take apart.

use candle_core::{Result, Tensor, bail};
use rustc_hash::FxHashMap;

use crate::graph::{self, Edge, Graph, TRACED, leads_to_variable, op_of};
use crate::inspect::names::method_name;
use crate::inspect::traps;
use crate::runtime::context::{Context, Mode};

/// More than dropping one op takes of the stack, in an unoptimised build too.
const DROP_FRAME_BYTES: usize = 2048;

/// The part of the graph that gradients can flow through. What lies behind that is checked for traps.
pub(super) fn explore(roots: &[&Tensor], stops_at: &dyn Fn(&Edge) -> bool) -> Result<Graph> {
    graph::require_readable()?;
    let timeline = Context::read(|context| context.step.timeline.clone());
    let mut unclear = None;
    let mut cut = Vec::new();
    let mut known = FxHashMap::default();
    let graph = Graph::explore(roots, |edge| {
        if stops_at(edge) {
            return false;
        }
        let Edge::Candle(tensor) = edge else { return true };
        let Some(op) = op_of(tensor) else { return false };
        match timeline.mode_at(edge.moment()) {
            Mode::Enabled if tensor.dtype().is_float() => return true,
            Mode::Unknown if tensor.dtype().is_float() && leads_to_variable(tensor, &mut known) => {
                unclear = Some(format!("{} of {:?}", method_name(op), tensor.dims()));
            }
            _ => cut.push(tensor.clone()),
        }
        false
    });
    if !cut.is_empty() {
        // Our ops record nothing under `no_grad`, so one from that time shows another thread at work.
        let is_cut = |edge: &Edge| timeline.mode_at(edge.moment()) == Mode::Disabled;
        let behind = Graph::explore(&cut.iter().collect::<Vec<_>>(), is_cut);
        for vertex in graph.vertices.iter().chain(&behind.vertices) {
            if let Edge::Ours(origin) = &vertex.edge
                && origin.node.name != TRACED
                && is_cut(&vertex.edge)
            {
                unclear = Some(format!("{} of {:?}", origin.node.name, vertex.edge.shape().dims()));
            }
        }
    }
    if let Some(unclear) = unclear {
        bail!(
            "the loss uses the result of {unclear}, which was made while some threads were inside no_grad and \
             others were not, or too many calls of no_grad ago to tell. Run a step's tasks with parallel::map, and \
             `detach` what is kept for later, or compute it anew"
        )
    }
    traps::check_histories(&cut)?;
    Ok(graph)
}

/// Candle drops a graph recursively, which the caller is about to ask of it.
pub(super) fn guard_against_deep_drop(graph: &Graph) {
    let room = stacker::remaining_stack().unwrap_or(1 << 20) / DROP_FRAME_BYTES;
    if graph.vertices.len() > room && graph.depth() > room {
        let ops: Vec<Edge> = graph.vertices.iter().map(|vertex| vertex.edge.clone()).collect();
        // The earlier graph is dropped outside the context, which its ops may use as they go.
        drop(Context::write(|context| context.own.deep_graph.replace(Box::new(ops))));
    }
}
