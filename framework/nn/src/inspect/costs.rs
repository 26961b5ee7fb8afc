//! Charging ops with their time for the profiler.

use std::time::{Duration, Instant};

use candle_core::Result;

use super::names::{Label, label_of};
use super::replay::{is_custom, replay};
use crate::graph::{Edge, Graph, op_of};
use crate::runtime::context::Observer;

/// How many ops may lie between a softmax and either product of attention: scales, masks, casts.
const ATTENTION_REACH: usize = 8;

const ATTENTION: Label =
    Label { name: "attention from Tensor methods", faster: Some("ops::Attention") };

/// A label for each vertex.
pub(crate) fn labels(graph: &Graph) -> Vec<Label> {
    let own_label = |edge: &Edge| match edge {
        Edge::Ours(origin) => Label { name: origin.node.name, faster: None },
        Edge::Candle(tensor) => op_of(tensor).map_or(Label { name: "", faster: None }, label_of),
    };
    let mut labels: Vec<_> = graph.vertices.iter().map(|vertex| own_label(&vertex.edge)).collect();
    let names: Vec<_> = labels.iter().map(|label| label.name).collect();
    let is_product = |vertex: usize| matches!(names[vertex], "Tensor::matmul" | "matmul");
    let is_softmax = |vertex: usize| matches!(names[vertex], "softmax" | "Tensor::exp");
    for product in (0..names.len()).filter(|&vertex| is_product(vertex)) {
        let Some(mut path) = path_to(graph, product, &is_softmax) else { continue };
        let Some(scores) = path_to(graph, path[0], &is_product) else { continue };
        path.extend(scores);
        for vertex in path.into_iter().filter(|&vertex| names[vertex].starts_with("Tensor::")) {
            labels[vertex] = ATTENTION;
        }
    }
    labels
}

/// The vertices from a nearby one that `is_goal` up to `start`, along each op's first input that has
/// a history.
fn path_to(graph: &Graph, start: usize, is_goal: &dyn Fn(usize) -> bool) -> Option<Vec<usize>> {
    let mut path = vec![start];
    while path.len() <= ATTENTION_REACH {
        let next = graph.vertices[path[0]].inputs.iter().flatten().next()?.vertex;
        path.insert(0, next);
        if is_goal(next) {
            return Some(path);
        }
    }
    None
}

/// Our ops count and time their own forward passes. Candle's cannot, so they are run again.
pub(crate) fn charge(label: Label, op: &Edge, backward: Duration) -> Result<()> {
    let mut forward = Duration::ZERO;
    if let Edge::Candle(result) = op
        && let Some(op) = op_of(result).filter(|op| !is_custom(op))
    {
        let started = Instant::now();
        replay(result, op)?;
        forward = started.elapsed();
    }
    let is_candles = matches!(op, Edge::Candle(_));
    Observer::charge(label.name, |cost| {
        cost.calls += usize::from(is_candles);
        cost.forward += forward;
        cost.backward += backward;
        cost.is_replayed = is_candles;
        cost.faster = cost.faster.or(label.faster);
    });
    Ok(())
}
