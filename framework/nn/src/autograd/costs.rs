//! Naming ops, and charging them with their time for the profiler.

use std::time::{Duration, Instant};

use candle_core::Result;
use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};

use super::replay::{is_custom, replay};
use crate::context::Observer;
use crate::graph::{Edge, Graph, op_of};

/// How many ops may lie between a softmax and either product of attention: scales, masks, casts.
const ATTENTION_REACH: usize = 8;

/// The row of the profile that an op counts towards.
#[derive(Clone, Copy)]
pub(super) struct Label {
    name: &'static str,
    faster: Option<&'static str>,
}

const ATTENTION: Label =
    Label { name: "attention from Tensor methods", faster: Some("ops::Attention") };

/// What a user would have called.
pub(super) fn method_name(op: &Op) -> &'static str {
    label_of(op).name
}

fn label_of(op: &Op) -> Label {
    let plain = |name| Label { name, faster: None };
    let slow = |name, faster| Label { name, faster: Some(faster) };
    match op {
        Op::Binary(_, _, kind) => match kind {
            BinaryOp::Add => slow("Tensor::add", "ops::add"),
            BinaryOp::Sub => plain("Tensor::sub"),
            BinaryOp::Mul => plain("Tensor::mul"),
            BinaryOp::Div => plain("Tensor::div"),
            BinaryOp::Maximum => plain("Tensor::maximum"),
            BinaryOp::Minimum => plain("Tensor::minimum"),
        },
        Op::Unary(_, kind) => match kind {
            UnaryOp::Abs => slow("Tensor::abs", "ops::abs"),
            UnaryOp::Gelu => slow("Tensor::gelu", "ops::gelu"),
            UnaryOp::GeluErf => slow("Tensor::gelu_erf", "ops::gelu_erf"),
            UnaryOp::Relu => slow("Tensor::relu", "ops::relu"),
            UnaryOp::Silu => slow("Tensor::silu", "ops::silu"),
            UnaryOp::Tanh => slow("Tensor::tanh", "ops::tanh"),
            UnaryOp::Exp => plain("Tensor::exp"),
            UnaryOp::Log => plain("Tensor::log"),
            UnaryOp::Sin => plain("Tensor::sin"),
            UnaryOp::Cos => plain("Tensor::cos"),
            UnaryOp::Neg => plain("Tensor::neg"),
            UnaryOp::Recip => plain("Tensor::recip"),
            UnaryOp::Sqr => plain("Tensor::sqr"),
            UnaryOp::Sqrt => plain("Tensor::sqrt"),
            UnaryOp::Erf => plain("Tensor::erf"),
            UnaryOp::Floor => plain("Tensor::floor"),
            UnaryOp::Ceil => plain("Tensor::ceil"),
            UnaryOp::Round => plain("Tensor::round"),
            UnaryOp::Sign => plain("Tensor::sign"),
        },
        Op::Reduce(_, kind, _) => match kind {
            ReduceOp::Sum => slow("Tensor::sum", "ops::sum"),
            ReduceOp::Max | ReduceOp::ArgMax => plain("Tensor::max"),
            ReduceOp::Min | ReduceOp::ArgMin => plain("Tensor::min"),
        },
        Op::Matmul(..) => slow("Tensor::matmul", "ops::matmul or nn::Linear"),
        Op::Conv1D { .. } => slow("Tensor::conv1d", "nn::Conv1d"),
        Op::Conv2D { .. } => slow("Tensor::conv2d", "nn::Conv2d"),
        Op::ConvTranspose1D { .. } => slow("Tensor::conv_transpose1d", "nn::ConvTranspose1d"),
        Op::ConvTranspose2D { .. } => slow("Tensor::conv_transpose2d", "nn::ConvTranspose2d"),
        Op::AvgPool2D { .. } => slow("Tensor::avg_pool2d", "ops::avg_pool2d"),
        Op::MaxPool2D { .. } => slow("Tensor::max_pool2d", "ops::max_pool2d"),
        Op::UpsampleNearest1D { .. } => {
            slow("Tensor::upsample_nearest1d", "ops::upsample_nearest1d")
        }
        Op::UpsampleNearest2D { .. } => {
            slow("Tensor::upsample_nearest2d", "ops::upsample_nearest2d")
        }
        Op::UpsampleBilinear2D { .. } => {
            slow("Tensor::upsample_bilinear2d", "ops::upsample_bilinear2d")
        }
        Op::Elu(..) => slow("Tensor::elu", "ops::elu"),
        Op::Cmp(..) => plain("Tensor::cmp"),
        Op::Gather(..) => plain("Tensor::gather"),
        Op::Scatter(..) => plain("Tensor::scatter"),
        Op::ScatterAdd(..) => plain("Tensor::scatter_add"),
        Op::IndexSelect(..) => plain("Tensor::index_select"),
        Op::IndexAdd(..) => plain("Tensor::index_add"),
        Op::WhereCond(..) => plain("Tensor::where_cond"),
        Op::Cat(..) => plain("Tensor::cat"),
        Op::Affine { .. } => plain("Tensor::affine"),
        Op::ToDType(_) => plain("Tensor::to_dtype"),
        Op::Copy(_) => plain("Tensor::contiguous"),
        Op::Broadcast(_) => plain("Tensor::broadcast_as"),
        Op::Narrow(..) => plain("Tensor::narrow"),
        Op::SliceScatter0(..) => plain("Tensor::slice_scatter"),
        Op::Reshape(_) => plain("Tensor::reshape"),
        Op::ToDevice(_) => plain("Tensor::to_device"),
        Op::Transpose(..) => plain("Tensor::transpose"),
        Op::Permute(..) => plain("Tensor::permute"),
        Op::Powf(..) => plain("Tensor::powf"),
        Op::CustomOp1(_, op) => plain(op.name()),
        Op::CustomOp2(_, _, op) => plain(op.name()),
        Op::CustomOp3(_, _, _, op) => plain(op.name()),
    }
}

/// A label for each vertex.
pub(super) fn labels(graph: &Graph) -> Vec<Label> {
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
pub(super) fn charge(
    profiler: &Observer,
    label: Label,
    op: &Edge,
    backward: Duration,
) -> Result<()> {
    let mut forward = Duration::ZERO;
    if let Edge::Candle(result) = op
        && let Some(op) = op_of(result).filter(|op| !is_custom(op))
    {
        let started = Instant::now();
        replay(result, op)?;
        forward = started.elapsed();
    }
    let is_candles = matches!(op, Edge::Candle(_));
    profiler.charge(label.name, |cost| {
        cost.calls += usize::from(is_candles);
        cost.forward += forward;
        cost.backward += backward;
        cost.is_replayed = is_candles;
        cost.faster = label.faster;
    });
    Ok(())
}
