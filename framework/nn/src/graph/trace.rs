//! The histories that constants get in a [traced](crate::runtime::context::tracing) step.

use candle_core::{DType, Result, Tensor, Var};
use rustc_hash::FxHashMap;

use super::link::NoGradient;
use super::{Edge, Graph, record};
use crate::backend;
use crate::runtime::context::{Moment, Observer};

/// The name of the op that such a history starts with.
pub(crate) const TRACED: &str = "a traced constant";

/// In a traced step, a copy of a constant on which Candle records its ops. Otherwise `x` itself.
pub(crate) fn traced(x: Tensor) -> Result<Tensor> {
    let is_tracing = |observer: &Observer| {
        !observer.is_in_rule && observer.trace.as_ref().is_some_and(|trace| !trace.is_full())
    };
    // The copy of a strided tensor would lack the very layout that Candle may misread.
    if x.track_op() || !Observer::read(is_tracing) || !x.is_contiguous() || x.elem_count() == 0 {
        return Ok(x);
    }
    // Being no float, it takes no gradient.
    let anchor = Var::zeros((), DType::U8, x.device())?.into_inner();
    let inputs = vec![Some(Edge::Candle(anchor))];
    Ok(record(TRACED, inputs, vec![backend::copy(&x)?], Box::new(NoGradient))?.remove(0))
}

/// Whether `x` would have a history without any tracing. `known` has the answers for earlier ops.
pub(crate) fn leads_to_variable(x: &Tensor, known: &mut FxHashMap<Moment, bool>) -> bool {
    let graph = Graph::explore(&[x], |edge| !known.contains_key(&edge.moment()));
    for vertex in graph.vertices.iter().rev() {
        let own = vertex.edge.in_candle();
        let mut inputs = vertex.inputs.iter().flatten();
        let leads = (own.is_variable() && own.dtype().is_float())
            || inputs.any(|port| known[&graph.vertices[port.vertex].edge.moment()]);
        known.entry(vertex.edge.moment()).or_insert(leads);
    }
    known[&graph.vertices[0].edge.moment()]
}
