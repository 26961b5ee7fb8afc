//! The backward pass: which ops it visits, in which order, and where their gradients go.

use std::time::Instant;

use candle_core::{DType, Result, Shape};
use rustc_hash::{FxHashMap, FxHashSet};

use super::reach;
use super::rules::{self, Flow};
use crate::graph::{
    Edge, Gradient, Graph, Inputs, Port, Seed, Sink, WriteBytes, WriteRows, op_of, operands_of,
};
use crate::inspect::names::Label;
use crate::inspect::traps::values::check_unchanged;
use crate::inspect::{costs, traps};
use crate::runtime::context::schedule::Boundary;
use crate::runtime::context::{self, Checks, Context, Observer, lease};
use crate::runtime::precision;

/// Gives the index of an op's result among the *targets*, the tensors whose gradients are asked for.
pub(crate) type FindTarget<'a> = &'a mut dyn FnMut(&Edge, usize) -> Option<usize>;

/// One backward pass.
pub(crate) struct BackwardPass<'a> {
    pub find_target: FindTarget<'a>,
    /// Takes the targets' gradients as they arise, so no target may depend on another. Without a
    /// sink, the pass returns them.
    pub sink: Option<&'a mut dyn Sink>,
    /// True for an op that the pass need not go past.
    pub stops_at: &'a dyn Fn(&Edge) -> bool,
    pub creates_graph: bool,
    /// Those between a pipeline's stages, in the order of the forward pass.
    pub boundaries: Vec<Boundary>,
    /// Whether the caller keeps the seeds' tensors, and with them the whole graph.
    pub is_borrowed: bool,
}

/// The whole gradient of a target.
pub(crate) struct Arrival {
    pub target: usize,
    pub gradient: Gradient,
}

/// What is known about one result of an op.
#[derive(Default)]
struct Slot {
    sum: Option<Gradient>,
    target: Option<usize>,
    /// Whether it is a target, or leads to one.
    is_wanted: bool,
    /// Whether its gradients go straight to the sink.
    is_forwarded: bool,
}

/// The state of a pass.
struct Engine<'a> {
    /// `None` once the pass is done with the op.
    ops: Vec<Option<Edge>>,
    /// Each op has a slot for each of its results, from this one on.
    first_slots: Vec<usize>,
    slots: Vec<Slot>,
    sink: Option<&'a mut dyn Sink>,
    creates_graph: bool,
    checks: Checks,
}

impl<'a> BackwardPass<'a> {
    /// A pass of the first order through a whole graph.
    pub fn to(find_target: FindTarget<'a>) -> Self {
        Self {
            find_target,
            sink: None,
            stops_at: &|_| false,
            creates_graph: false,
            boundaries: Vec::new(),
            is_borrowed: false,
        }
    }

    /// Unless the graph is borrowed, each op is freed as soon as its rule has run.
    pub fn run(mut self, seeds: Vec<Seed>) -> Result<Vec<Arrival>> {
        let roots: Vec<_> = seeds.iter().map(|seed| &seed.tensor).collect();
        let graph = reach::explore(&roots, self.stops_at)?;
        if self.is_borrowed {
            reach::guard_against_deep_drop(&graph);
        }
        let gradients: Vec<_> = seeds.into_iter().map(|seed| seed.gradient).collect();
        let mut engine = self.prepare(&graph);
        let labels = Observer::is_profiling().then(|| costs::labels(&graph));
        let stages = stages_of(&graph, &self.boundaries);
        let mut order: Vec<_> = (0..graph.vertices.len()).collect();
        if !self.boundaries.is_empty() {
            order.sort_by_key(|&vertex| std::cmp::Reverse(stages[vertex]));
        }
        for (&root, gradient) in graph.roots.iter().zip(gradients) {
            if engine.slot(root).is_wanted {
                engine.add(root, gradient)?;
            }
        }
        let ports: Vec<_> = graph.vertices.into_iter().map(|vertex| vertex.inputs).collect();

        let mut arrivals = Vec::new();
        let visit_all = || {
            for vertex in order {
                self.return_to_stage(stages[vertex]);
                let label = labels.as_ref().map(|labels| labels[vertex]);
                engine.visit(vertex, &ports[vertex], label, &mut arrivals)?;
            }
            self.return_to_stage(0);
            Ok(arrivals)
        };
        // Candle's ops run in f32, and ours know their own precision.
        let visit_all = || precision::full(visit_all);
        Context::with(|context| &mut context.step.observer.is_in_rule, true, visit_all)
    }

    /// Finds the targets, and what leads to them.
    fn prepare(&mut self, graph: &Graph) -> Engine<'a> {
        let mut first_slots = Vec::with_capacity(graph.vertices.len() + 1);
        let mut slots = Vec::with_capacity(graph.vertices.len());
        for vertex in &graph.vertices {
            first_slots.push(slots.len());
            let results = match &vertex.edge {
                Edge::Candle(_) => 1,
                Edge::Ours(origin) => origin.node.results.len(),
            };
            for result in 0..results {
                let target = (self.find_target)(&vertex.edge, result);
                let is_forwarded = target.is_some() && self.sink.is_some();
                slots.push(Slot { sum: None, target, is_wanted: target.is_some(), is_forwarded });
            }
        }
        first_slots.push(slots.len());
        let mut engine = Engine {
            ops: graph.vertices.iter().map(|vertex| Some(vertex.edge.clone())).collect(),
            first_slots,
            slots,
            sink: self.sink.take(),
            creates_graph: self.creates_graph,
            checks: context::checks(),
        };
        for (position, vertex) in graph.vertices.iter().enumerate().rev() {
            if engine.wants_any(&vertex.inputs) {
                for slot in engine.slots_of(position) {
                    slot.is_wanted = true;
                }
            }
            // A strategy keeps a weight that our layers share on one device, but does not see every
            // use by Candle's ops. Such a gradient waits, so that one stage alone adds it to its sum.
            if !self.boundaries.is_empty() && matches!(vertex.edge, Edge::Candle(_)) {
                for &port in vertex.inputs.iter().flatten() {
                    engine.slot_mut(port).is_forwarded = false;
                }
            }
        }
        engine
    }

    fn return_to_stage(&mut self, stage: usize) {
        for boundary in self.boundaries.drain(stage..).rev() {
            (boundary.on_return)();
        }
    }
}

/// How many boundaries the forward pass had passed at each op.
fn stages_of(graph: &Graph, boundaries: &[Boundary]) -> Vec<usize> {
    let stage = |moment| boundaries.partition_point(|boundary| boundary.moment < moment);
    graph.vertices.iter().map(|vertex| stage(vertex.edge.moment())).collect()
}

impl Engine<'_> {
    fn slot(&self, port: Port) -> &Slot {
        &self.slots[self.first_slots[port.vertex] + port.result]
    }

    fn slot_mut(&mut self, port: Port) -> &mut Slot {
        &mut self.slots[self.first_slots[port.vertex] + port.result]
    }

    fn slots_of(&mut self, vertex: usize) -> &mut [Slot] {
        &mut self.slots[self.first_slots[vertex]..self.first_slots[vertex + 1]]
    }

    fn wants_any(&self, ports: &[Option<Port>]) -> bool {
        ports.iter().flatten().any(|&port| self.slot(port).is_wanted)
    }

    fn op(&self, port: Port) -> &Edge {
        self.ops[port.vertex].as_ref().expect("an op is visited after all that use it")
    }

    fn shape_and_dtype(&self, port: Port) -> (&Shape, DType) {
        match self.op(port) {
            Edge::Candle(tensor) => (tensor.shape(), tensor.dtype()),
            Edge::Ours(origin) => {
                let result = &origin.node.results[port.result];
                (&result.shape, result.dtype)
            }
        }
    }

    /// The sink and the number that it knows `port` by, if gradients go straight there.
    fn sink_of(&mut self, port: Port) -> Option<(&mut dyn Sink, usize)> {
        let slot = self.slot(port);
        let target = slot.target.filter(|_| slot.is_forwarded)?;
        Some((&mut **self.sink.as_mut()?, target))
    }

    fn add(&mut self, port: Port, gradient: Gradient) -> Result<()> {
        let (shape, dtype) = self.shape_and_dtype(port);
        debug_assert_eq!(shape, gradient.shape());
        let gradient = gradient.into_dtype(dtype)?;
        match self.sink_of(port) {
            Some((sink, target)) => sink.add(target, gradient),
            None => Gradient::accumulate(&mut self.slot_mut(port).sum, gradient),
        }
    }

    /// Runs the rule of one op, whose results have their whole gradients by now, and lets go of it.
    fn visit(
        &mut self,
        vertex: usize,
        ports: &[Option<Port>],
        label: Option<Label>,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<()> {
        let op = self.ops[vertex].take().expect("an op is visited once");
        // Here the check shares with the rule the cost of fetching the operands from memory.
        if let Edge::Candle(result) = &op
            && !ports.is_empty()
        {
            let op = op_of(result).expect("it has inputs");
            if !traps::is_view(op) {
                lease::need(operands_of(op))?;
            }
            traps::check_once(result, op, self.checks)?;
        }
        let goes_on = self.wants_any(ports);
        let mut gradients = Vec::new();
        for slot in self.slots_of(vertex) {
            let sum = slot.sum.take();
            if let (Some(target), Some(gradient)) = (slot.target, &sum) {
                arrivals.push(Arrival { target, gradient: gradient.clone() });
            }
            if goes_on {
                gradients.push(sum);
            }
        }
        if gradients.iter().all(Option::is_none) {
            return Ok(());
        }
        if let (Checks::Values, Edge::Candle(result)) = (self.checks, &op) {
            check_unchanged(result, op_of(result).expect("it has inputs"))?;
        }
        let started = label.map(|_| Instant::now());
        let inputs = &mut Wiring { engine: self, ports };
        match &op {
            Edge::Ours(origin) => origin.node.rule.backward(origin, &mut gradients, inputs)?,
            Edge::Candle(result) => {
                let op = op_of(result).expect("it has inputs");
                let dy = gradients[0].take().expect("the only result has a gradient");
                rules::backward(result, op, Flow { dy, inputs })?;
            }
        }
        if let Some((label, started)) = label.zip(started) {
            costs::charge(label, &op, started.elapsed())?;
        }
        Ok(())
    }
}

/// The inputs of the op whose rule is running.
struct Wiring<'a, 'b> {
    engine: &'a mut Engine<'b>,
    ports: &'a [Option<Port>],
}

impl Wiring<'_, '_> {
    fn port(&self, input: usize) -> Port {
        self.ports[input].expect("only wanted gradients are given")
    }
}

impl Sink for Wiring<'_, '_> {
    fn add(&mut self, input: usize, gradient: Gradient) -> Result<()> {
        self.engine.add(self.port(input), gradient)
    }

    fn write_bytes(&mut self, input: usize, write: WriteBytes) -> Result<()> {
        let port = self.port(input);
        if let Some((sink, target)) = self.engine.sink_of(port) {
            return sink.write_bytes(target, write);
        }
        let sum = self.engine.slot_mut(port).sum.take();
        let sum = Gradient::write_bytes(sum, self.engine.shape_and_dtype(port), write)?;
        self.engine.slot_mut(port).sum = Some(sum);
        Ok(())
    }

    fn write_rows(&mut self, input: usize, write: WriteRows) -> Result<bool> {
        let sink = self.engine.sink_of(self.port(input));
        sink.map_or(Ok(false), |(sink, target)| sink.write_rows(target, write))
    }

    fn take_sum(&mut self, input: usize) -> Option<Gradient> {
        let port = self.port(input);
        match self.engine.sink_of(port) {
            Some((sink, target)) => sink.take_sum(target),
            None => self.engine.slot_mut(port).sum.take(),
        }
    }
}

impl Inputs for Wiring<'_, '_> {
    fn wants(&self, input: usize) -> bool {
        matches!(self.ports.get(input), Some(&Some(port)) if self.engine.slot(port).is_wanted)
    }

    fn creates_graph(&self) -> bool {
        self.engine.creates_graph
    }

    fn pull_back(&mut self, seeds: Vec<Seed>) -> Result<()> {
        let mut positions = FxHashMap::default();
        let mut input_ops = FxHashSet::default();
        for (input, port) in self.ports.iter().enumerate() {
            let Some(port) = *port else { continue };
            let op = self.engine.op(port).moment();
            input_ops.insert(op);
            if self.wants(input) {
                positions.insert((op, port.result), input);
            }
        }
        let mut find_input = |edge: &Edge, result| positions.get(&(edge.moment(), result)).copied();
        // Older ops are followed too, since the first run may have left a result in a cache.
        let stops_at = &|edge: &Edge| input_ops.contains(&edge.moment());
        let creates_graph = self.creates_graph();
        let pass = BackwardPass {
            sink: Some(self),
            stops_at,
            creates_graph,
            ..BackwardPass::to(&mut find_input)
        };
        pass.run(seeds).map(drop)
    }
}
