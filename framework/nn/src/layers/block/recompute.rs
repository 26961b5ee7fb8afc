//! Trading time for memory: a block as one node of the graph, whose backward rule runs it again.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use rustc_hash::FxHashSet;

use super::Forward;
use crate::backend;
use crate::graph::{Edge, Graph, Incoming, Inputs, Origin, Rule, Seed, needs_gradient, record};
use crate::inspect::traps::OPT_OUT;
use crate::runtime::context::{self, Checks, Context, Moment};
use crate::runtime::{Precision, Rng, precision};

/// How many elements of each output the two runs of a block are compared at.
const SAMPLE_LEN: usize = 128;

/// What it takes to run a block again.
struct Replay {
    name: Arc<str>,
    forward: Forward,
    inputs: Vec<Tensor>,
    rng: Rng,
    precision: Option<Precision>,
    /// The positions of the outputs that take gradients, which are the node's results.
    tracked: Vec<usize>,
    /// Of those outputs, from the first run.
    samples: Vec<Sample>,
}

/// Runs a block, and replaces its graph with one node that keeps only the inputs.
pub(in crate::layers) fn run(
    name: &Arc<str>,
    inputs: &[Tensor],
    forward: Forward,
) -> Result<Vec<Tensor>> {
    let rng = context::current_rng();
    let precision = precision::current();
    let adapters = context::other_adapters();
    let forward: Forward =
        Box::new(move |inputs| context::with_other_adapters(adapters.clone(), || forward(inputs)));
    let start = Moment::now();
    // The graph of this run says what the block depends on, and is dropped on return.
    let mut outputs = forward(inputs)?;
    let takes_gradient = |y: &Tensor| y.dtype().is_float() && needs_gradient(y);
    let tracked: Vec<_> = (0..outputs.len()).filter(|&at| takes_gradient(&outputs[at])).collect();
    let results: Vec<_> = tracked.iter().map(|&at| outputs[at].clone()).collect();
    let sources = sources(&results, start);
    if sources.is_empty() {
        return Ok(outputs);
    }
    let replay = Replay {
        name: name.clone(),
        forward,
        inputs: inputs.to_vec(),
        rng,
        precision,
        tracked: tracked.clone(),
        samples: results.iter().map(Sample::of).collect::<Result<_>>()?,
    };
    let copies = results.iter().map(backend::copy).collect::<Result<_>>()?;
    let copies = record("recomputed block", sources, copies, Box::new(replay))?;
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
    fn backward(&self, _: &Origin, gradients: Incoming, inputs: &mut dyn Inputs) -> Result<()> {
        let forward = || precision::set(self.precision, || (self.forward)(&self.inputs));
        let seeded = || context::with_rng(self.rng.clone(), || context::enable_grad(forward));
        let outputs = Context::with(|context| &mut context.step.is_recomputing, true, seeded)?;
        for (&position, first) in self.tracked.iter().zip(&self.samples) {
            if first.differs_from(&Sample::of(&outputs[position])?) {
                bail!(
                    "block {:?} gave other values when it was recomputed, so its gradient would be wrong. It draws \
                     unseeded random numbers, or changes state that it reads; use nn::context::fork_rng() and \
                     nn::Dropout, and leave state alone while nn::block::is_recomputing(). {OPT_OUT}",
                    self.name
                )
            }
        }
        let mut seeds = Vec::new();
        for (&position, gradient) in self.tracked.iter().zip(gradients) {
            if let Some(gradient) = gradient.take() {
                seeds.push(Seed { tensor: outputs[position].clone(), gradient });
            }
        }
        drop(outputs);
        inputs.pull_back(seeds)
    }
}

/// Evenly spread elements of a tensor, or none if it is not to be checked.
#[derive(Default)]
struct Sample {
    values: Vec<f32>,
    /// What another order of the sums explains, as a share of the largest value.
    tolerance: f32,
}

impl Sample {
    fn of(x: &Tensor) -> Result<Self> {
        let is_checked = match context::checks() {
            Checks::None => false,
            // Reading values on a GPU makes the host wait.
            Checks::Layouts => x.device().is_cpu(),
            Checks::Values => true,
        };
        if !is_checked || x.elem_count() == 0 {
            return Ok(Self::default());
        }
        // An even distance would often meet the same few channels.
        let distance = (x.elem_count() / SAMPLE_LEN) | 1;
        let len = x.elem_count() / distance;
        let rows =
            x.detach().flatten_all()?.narrow(0, 0, len * distance)?.reshape((len, distance))?;
        let values = rows.narrow(1, 0, 1)?.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?;
        Ok(Self { values, tolerance: if x.device().is_cpu() { 1e-5 } else { 1e-2 } })
    }

    fn differs_from(&self, other: &Self) -> bool {
        let finite = self.values.iter().filter(|value| value.is_finite());
        let bound = self.tolerance * finite.fold(0., |largest, value| value.abs().max(largest));
        self.values.len() != other.values.len()
            || self.values.iter().zip(&other.values).any(|(a, b)| (a - b).abs() > bound)
    }
}
