//! Trading time for memory: a block as one node of the graph, whose backward rule runs it again.

use candle_core::{Result, Tensor};
use rustc_hash::FxHashSet;

use super::Forward;
use crate::context::{self, Moment, Scope};
use crate::graph::{
    self, Edge, Gradient, Graph, Inputs, Origin, Rule, Seed, attach_copies, needs_gradient,
};
use crate::precision::{self, Precision};
use crate::random::Rng;

/// Whether this is a block's second run, in which a layer must leave its buffers alone.
pub fn is_recomputing() -> bool {
    Scope::read(|scope| scope.is_recomputing)
}

/// What it takes to run a block again.
struct Replay {
    forward: Forward,
    inputs: Vec<Tensor>,
    rng: Rng,
    precision: Option<Precision>,
    /// The positions of the outputs that take gradients, which are the node's results.
    tracked: Vec<usize>,
}

/// Runs a block, and replaces its graph with one node that keeps only the inputs.
pub(super) fn run(inputs: &[Tensor], forward: Forward) -> Result<Vec<Tensor>> {
    let rng = context::current_rng();
    let precision = precision::current();
    let start = Moment::now();
    // The graph of this run says what the block depends on, and is dropped on return.
    let mut outputs = forward(inputs)?;
    let takes_gradient = |y: &Tensor| y.dtype().is_float() && needs_gradient(y);
    let tracked: Vec<_> = (0..outputs.len()).filter(|&at| takes_gradient(&outputs[at])).collect();
    let results: Vec<_> = tracked.iter().map(|&at| outputs[at].clone()).collect();
    let sources = sources(&results, start);
    if sources.is_empty() || !graph::is_readable() {
        return Ok(outputs);
    }
    let replay =
        Replay { forward, inputs: inputs.to_vec(), rng, precision, tracked: tracked.clone() };
    let copies = attach_copies("recomputed block", sources, &results, replay)?;
    for (position, copy) in tracked.into_iter().zip(copies) {
        outputs[position] = copy;
    }
    Ok(outputs)
}

/// What `results` use from before `start`: inputs, parameters, and tensors that the block captured.
fn sources(results: &[Tensor], start: Moment) -> Vec<Option<Edge>> {
    let graph = Graph::explore(&results.iter().collect::<Vec<_>>(), |edge| edge.moment() > start);
    let inner_ports = graph.vertices.iter().flat_map(|vertex| vertex.inputs.iter().flatten());
    let mut seen = FxHashSet::default();
    let mut sources = Vec::new();
    for port in inner_ports.chain(&graph.roots) {
        let edge = &graph.vertices[port.vertex].edge;
        if edge.moment() < start && seen.insert((port.vertex, port.result)) {
            sources.push(Some(match edge {
                Edge::Candle(_) => edge.clone(),
                Edge::Ours(origin) => Edge::Ours(Origin { result: port.result, ..origin.clone() }),
            }));
        }
    }
    sources
}

impl Rule for Replay {
    fn backward(
        &self,
        _: &Origin,
        gradients: &mut [Option<Gradient>],
        inputs: &mut dyn Inputs,
    ) -> Result<()> {
        let start = Moment::now();
        let forward = || precision::set(self.precision, || (self.forward)(&self.inputs));
        let seeded = || context::with_rng(self.rng.clone(), || context::enable_grad(forward));
        let outputs = Scope { is_recomputing: true, ..Scope::current() }.run(seeded)?;
        let mut seeds = Vec::new();
        for (&position, gradient) in self.tracked.iter().zip(gradients) {
            if let Some(gradient) = gradient.take() {
                seeds.push(Seed { tensor: outputs[position].clone(), gradient });
            }
        }
        drop(outputs);
        inputs.pull_back(start, seeds)
    }
}
