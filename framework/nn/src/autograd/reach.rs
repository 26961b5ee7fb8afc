//! How far a backward pass reaches, and what becomes of a graph that it may not take apart.

use candle_core::{Result, Tensor, bail};

use super::{costs, traps};
use crate::context::{self, Checks, DEEP_GRAPH, Mode, Scope};
use crate::graph::{Edge, Graph, op_of};

/// More than dropping one op takes of the stack, in an unoptimised build too.
const DROP_FRAME_BYTES: usize = 2048;

/// The part of the graph that gradients can flow through, with its layouts checked.
pub(super) fn explore(roots: &[&Tensor], stops_at: &dyn Fn(&Edge) -> bool) -> Result<Graph> {
    let timeline = Scope::read(|scope| scope.timeline.clone());
    let mut unclear = None;
    let mut cut = Vec::new();
    let graph = Graph::explore(roots, |edge| {
        if stops_at(edge) || !edge.dtype().is_float() {
            return false;
        }
        let Edge::Candle(tensor) = edge else { return true };
        let Some(op) = op_of(tensor) else { return false };
        let mode = timeline.mode_at(edge.moment());
        match mode {
            Mode::Enabled => {}
            Mode::Disabled => cut.push(tensor.clone()),
            Mode::Unknown => {
                unclear = Some(format!("{} of {:?}", costs::method_name(op), tensor.dims()))
            }
        }
        mode == Mode::Enabled
    });
    if !cut.is_empty() {
        // Our ops record nothing under `no_grad`, so one from that time shows another thread at work.
        let is_cut = |edge: &Edge| timeline.mode_at(edge.moment()) == Mode::Disabled;
        let behind = Graph::explore(&cut.iter().collect::<Vec<_>>(), is_cut);
        for vertex in graph.vertices.iter().chain(&behind.vertices) {
            if let Edge::Ours(origin) = &vertex.edge
                && is_cut(&vertex.edge)
            {
                unclear = Some(format!("{} of {:?}", origin.node.name, vertex.edge.shape().dims()));
            }
        }
    }
    if let Some(unclear) = unclear {
        bail!(
            "the loss uses the result of {unclear}, which was made while some threads were inside no_grad and \
             others were not. Run a step's tasks with parallel::map, and `detach` what it keeps for a later step"
        )
    }
    if context::checks() != Checks::None {
        let visited = graph.vertices.iter().filter(|vertex| !vertex.inputs.is_empty());
        for (result, op) in visited.filter_map(|vertex| vertex.candle_op()) {
            traps::check_layout(result, op)?;
        }
    }
    Ok(graph)
}

/// Candle drops a graph recursively, which the caller is about to ask of it.
pub(super) fn guard_against_deep_drop(graph: &Graph) {
    let room = stacker::remaining_stack().unwrap_or(1 << 20) / DROP_FRAME_BYTES;
    if graph.vertices.len() > room && graph.depth() > room {
        let ops: Vec<Edge> = graph.vertices.iter().map(|vertex| vertex.edge.clone()).collect();
        DEEP_GRAPH.set(Some(Box::new(ops)));
    }
}
