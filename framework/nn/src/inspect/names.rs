//! What users know Candle's ops by.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};

use crate::backend::cpu;
use crate::graph::operands_of;

/// The name of an op in messages and in the profile.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub name: &'static str,
    /// The call of this crate that does the same in less time.
    pub faster: Option<&'static str>,
}

// Our calls cost a microsecond or two more than Candle's, and gain by vectors and threads. `cargo bench --bench ops`
// shows from how many elements that repays itself.

/// For work that Candle does one element at a time.
const SCALAR_WORK: usize = 1 << 12;

/// For work that it does on vectors, but less well.
const VECTOR_WORK: usize = 1 << 16;

/// The op with the shapes of its operands.
pub(crate) fn describe(op: &Op) -> String {
    let shapes: Vec<_> = operands_of(op).iter().map(|x| format!("{:?}", x.dims())).collect();
    format!("{} of {}", method_name(op), shapes.join(" and "))
}

/// What a user would have called.
pub(crate) fn method_name(op: &Op) -> &'static str {
    label_of(op).name
}

pub(crate) fn label_of(op: &Op) -> Label {
    let plain = |name| Label { name, faster: None };
    let operands = operands_of(op);
    // On other devices most of our calls run Candle's own kernels, and none has been timed.
    let on_cpu = operands.iter().filter(|x| cpu::has_kernels(x.device()));
    let elements = on_cpu.map(|x| x.elem_count()).max().unwrap_or(0);
    let from = |least, name, faster| Label { name, faster: (elements >= least).then_some(faster) };
    let slow = |name, faster| from(SCALAR_WORK, name, faster);
    // Candle's arithmetic is as fast as ours, unless an operand is broadcast.
    let is_broadcast = operands.iter().any(|x| x.stride().contains(&0));
    let arithmetic =
        |name, faster| if is_broadcast { from(VECTOR_WORK, name, faster) } else { plain(name) };
    match op {
        Op::Binary(_, _, kind) => match kind {
            BinaryOp::Add => arithmetic("Tensor::add", "ops::add"),
            BinaryOp::Sub => arithmetic("Tensor::sub", "ops::sub"),
            BinaryOp::Mul => arithmetic("Tensor::mul", "ops::mul"),
            BinaryOp::Div => arithmetic("Tensor::div", "ops::div"),
            BinaryOp::Maximum => plain("Tensor::maximum"),
            BinaryOp::Minimum => plain("Tensor::minimum"),
        },
        Op::Unary(_, kind) => match kind {
            UnaryOp::Abs => plain("Tensor::abs"),
            UnaryOp::Gelu => slow("Tensor::gelu", "ops::gelu"),
            UnaryOp::GeluErf => slow("Tensor::gelu_erf", "ops::gelu_erf"),
            UnaryOp::Relu => plain("Tensor::relu"),
            UnaryOp::Silu => slow("Tensor::silu", "ops::silu"),
            UnaryOp::Tanh => slow("Tensor::tanh", "ops::tanh"),
            UnaryOp::Exp => slow("Tensor::exp", "ops::exp"),
            UnaryOp::Log => slow("Tensor::log", "ops::log"),
            UnaryOp::Sin => slow("Tensor::sin", "ops::sin"),
            UnaryOp::Cos => slow("Tensor::cos", "ops::cos"),
            UnaryOp::Neg => plain("Tensor::neg"),
            UnaryOp::Recip => plain("Tensor::recip"),
            UnaryOp::Sqr => plain("Tensor::sqr"),
            UnaryOp::Sqrt => from(VECTOR_WORK, "Tensor::sqrt", "ops::sqrt"),
            UnaryOp::Erf => slow("Tensor::erf", "ops::erf"),
            UnaryOp::Floor => plain("Tensor::floor"),
            UnaryOp::Ceil => plain("Tensor::ceil"),
            UnaryOp::Round => plain("Tensor::round"),
            UnaryOp::Sign => plain("Tensor::sign"),
        },
        Op::Reduce(x, kind, kept) => match kind {
            ReduceOp::Sum if kept.last() != x.dims().last() => plain("Tensor::sum"),
            ReduceOp::Sum => slow("Tensor::sum", "ops::sum"),
            ReduceOp::Max | ReduceOp::ArgMax => from(VECTOR_WORK, "Tensor::max", "ops::max"),
            ReduceOp::Min | ReduceOp::ArgMin => from(VECTOR_WORK, "Tensor::min", "ops::min"),
        },
        Op::Matmul(..) => from(VECTOR_WORK, "Tensor::matmul", "ops::matmul or nn::Linear"),
        Op::Conv1D { .. } => slow("Tensor::conv1d", "nn::Conv1d"),
        Op::Conv2D { .. } => slow("Tensor::conv2d", "nn::Conv2d"),
        Op::ConvTranspose1D { .. } => slow("Tensor::conv_transpose1d", "nn::ConvTranspose1d"),
        Op::ConvTranspose2D { .. } => slow("Tensor::conv_transpose2d", "nn::ConvTranspose2d"),
        Op::AvgPool2D { .. } => from(VECTOR_WORK, "Tensor::avg_pool2d", "ops::avg_pool2d"),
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
        Op::Elu(..) => from(VECTOR_WORK, "Tensor::elu", "ops::elu"),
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
        Op::Powf(..) => slow("Tensor::powf", "ops::powf"),
        Op::CustomOp1(_, op) => plain(op.name()),
        Op::CustomOp2(_, _, op) => plain(op.name()),
        Op::CustomOp3(_, _, _, op) => plain(op.name()),
    }
}
