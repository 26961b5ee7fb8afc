//! Listing a graph in order, without recursion.

use candle_core::Tensor;
use candle_core::op::Op;
use rustc_hash::FxHashMap;

use super::{Edge, edge_of, op_of};

/// The ops behind some tensors.
pub(crate) struct Graph {
    /// Each comes before those that it was computed from. The order depends on the structure alone,
    /// and not on which thread ran an op when. Dropped in this order, none frees another.
    pub vertices: Vec<Vertex>,
    pub roots: Vec<Port>,
}

pub(crate) struct Vertex {
    /// One of the op's results.
    pub edge: Edge,
    /// By the positions of the op's inputs, with `None` for a constant. Empty where the walk stopped.
    pub inputs: Vec<Option<Port>>,
}

/// One result of a vertex.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub vertex: usize,
    pub result: usize,
}

/// A vertex whose inputs are being visited.
struct Visit {
    vertex: Vertex,
    remaining: std::vec::IntoIter<Option<Edge>>,
}

impl Graph {
    /// Walks from `roots` to the inputs of each op for which `descends` holds.
    pub fn explore(roots: &[&Tensor], mut descends: impl FnMut(&Edge) -> bool) -> Self {
        let mut finished: Vec<Vertex> = Vec::new();
        let mut positions = FxHashMap::default();
        let mut stack: Vec<Visit> = Vec::new();
        let mut root_ports = Vec::with_capacity(roots.len());
        let mut roots = roots.iter().map(|root| Some(edge_of(root)));
        loop {
            let next = match stack.last_mut() {
                Some(visit) => visit.remaining.next(),
                None => roots.next(),
            };
            let port = match next {
                Some(None) => None,
                Some(Some(edge)) => match positions.get(&edge.moment()) {
                    Some(&vertex) => Some(Port { vertex, result: edge.result() }),
                    None => {
                        let remaining = if descends(&edge) { inputs_of(&edge) } else { Vec::new() };
                        let vertex = Vertex { edge, inputs: Vec::with_capacity(remaining.len()) };
                        stack.push(Visit { vertex, remaining: remaining.into_iter() });
                        continue;
                    }
                },
                None => {
                    let Some(Visit { vertex, .. }) = stack.pop() else { break };
                    let port = Port { vertex: finished.len(), result: vertex.edge.result() };
                    positions.insert(vertex.edge.moment(), port.vertex);
                    finished.push(vertex);
                    Some(port)
                }
            };
            match stack.last_mut() {
                Some(visit) => visit.vertex.inputs.push(port),
                None => root_ports.extend(port),
            }
        }
        Self::reversed(finished, root_ports)
    }

    fn reversed(mut vertices: Vec<Vertex>, mut roots: Vec<Port>) -> Self {
        vertices.reverse();
        let count = vertices.len();
        let inputs = vertices.iter_mut().flat_map(|vertex| vertex.inputs.iter_mut().flatten());
        for port in inputs.chain(&mut roots) {
            port.vertex = count - 1 - port.vertex;
        }
        Self { vertices, roots }
    }

    /// The most ops on one path.
    pub fn depth(&self) -> usize {
        let mut depths = vec![0; self.vertices.len()];
        for (position, vertex) in self.vertices.iter().enumerate() {
            for port in vertex.inputs.iter().flatten() {
                depths[port.vertex] = depths[port.vertex].max(depths[position] + 1);
            }
        }
        depths.into_iter().max().unwrap_or(0)
    }
}

impl Vertex {
    /// Its result and its op, if that is one of Candle's.
    pub fn candle_op(&self) -> Option<(&Tensor, &Op)> {
        let Edge::Candle(tensor) = &self.edge else { return None };
        Some((tensor, op_of(tensor)?))
    }
}

fn inputs_of(edge: &Edge) -> Vec<Option<Edge>> {
    match edge {
        Edge::Ours(origin) => origin.node.inputs.clone(),
        Edge::Candle(tensor) => {
            let operands = op_of(tensor).map(operands_of).unwrap_or_default();
            operands.into_iter().map(|x| x.track_op().then(|| edge_of(x))).collect()
        }
    }
}

/// The tensors that one of Candle's ops read, in the order of its fields.
pub(crate) fn operands_of(op: &Op) -> Vec<&Tensor> {
    match op {
        Op::Unary(x, _)
        | Op::Cmp(x, _)
        | Op::Reduce(x, ..)
        | Op::AvgPool2D { arg: x, .. }
        | Op::MaxPool2D { arg: x, .. }
        | Op::UpsampleNearest1D { arg: x, .. }
        | Op::UpsampleNearest2D { arg: x, .. }
        | Op::UpsampleBilinear2D { arg: x, .. }
        | Op::Affine { arg: x, .. }
        | Op::ToDType(x)
        | Op::Copy(x)
        | Op::Broadcast(x)
        | Op::Narrow(x, ..)
        | Op::Reshape(x)
        | Op::ToDevice(x)
        | Op::Transpose(x, ..)
        | Op::Permute(x, _)
        | Op::Elu(x, _)
        | Op::Powf(x, _)
        | Op::CustomOp1(x, _) => vec![x],
        Op::Binary(a, b, _)
        | Op::Matmul(a, b)
        | Op::Gather(a, b, _)
        | Op::IndexSelect(a, b, _)
        | Op::Conv1D { arg: a, kernel: b, .. }
        | Op::ConvTranspose1D { arg: a, kernel: b, .. }
        | Op::Conv2D { arg: a, kernel: b, .. }
        | Op::ConvTranspose2D { arg: a, kernel: b, .. }
        | Op::SliceScatter0(a, b, _)
        | Op::CustomOp2(a, b, _) => vec![a, b],
        Op::Scatter(a, b, c, _)
        | Op::ScatterAdd(a, b, c, _)
        | Op::IndexAdd(a, b, c, _)
        | Op::WhereCond(a, b, c)
        | Op::CustomOp3(a, b, c, _) => vec![a, b, c],
        Op::Cat(parts, _) => parts.iter().collect(),
    }
}
