//! The backward rule of each of Candle's ops, with PyTorch's conventions at kinks and ties.
//!
//! Each rule is written in tensor ops, which run on any device and can be differentiated again. Where
//! that would be slow on the CPU, a kernel does the same for first derivatives in f32 and f64.

mod custom;
mod elementwise;
mod image;
mod index;
mod product;
mod shape;

use candle_core::op::{Op, ReduceOp, UnaryOp};
use candle_core::{DType, Result, Tensor};

use crate::backend::cpu::{self, strided};
use crate::graph::{Edge, Gradient, Inputs, Part, operand, operands_of};
use crate::ops::activation::Pointwise;
use crate::ops::convolution::Settings;
use crate::ops::sum::sum_gradient_to;

pub(super) use custom::give_from_user;

/// Evaluates the body and returns its value, with `$real` as the type of `$like`, if a kernel can
/// serve. Otherwise the rule goes on.
macro_rules! try_kernel {
    ($inputs:expr, $like:expr, |$real:ident| $body:expr) => {
        match $crate::autograd::rules::kernel_dtype($inputs, $like) {
            Some(candle_core::DType::F32) => {
                type $real = f32;
                return $body;
            }
            Some(_) => {
                type $real = f64;
                return $body;
            }
            None => {}
        }
    };
}

use try_kernel;

fn kernel_dtype(inputs: &dyn Inputs, like: &Tensor) -> Option<DType> {
    let has_kernels = !inputs.creates_graph() && cpu::has_kernels(like.device());
    Some(like.dtype()).filter(|dtype| has_kernels && matches!(dtype, DType::F32 | DType::F64))
}

/// A tensor of the forward pass for a rule to compute with: with its history only if that is wanted.
fn saved(inputs: &dyn Inputs, tensor: &Tensor) -> Tensor {
    if inputs.creates_graph() { operand(tensor) } else { tensor.detach() }
}

/// The gradient of an op's result, and the inputs that it goes on to.
pub(super) struct Flow<'a> {
    pub dy: Gradient,
    pub inputs: &'a mut dyn Inputs,
}

/// Sends the gradient of `result` to the operands of its `op`.
pub(super) fn backward(result: &Tensor, op: &Op, flow: Flow) -> Result<()> {
    if result.elem_count() == 0 {
        return give_zeros(op, flow.inputs);
    }
    match *op {
        Op::Binary(ref a, ref b, kind) => elementwise::binary(a, b, kind, flow),
        Op::Unary(ref x, UnaryOp::Sqrt) if elementwise::is_sum_of_squares(x) => {
            elementwise::norm(result, flow)
        }
        Op::Unary(ref x, kind) => match elementwise::function_of(kind) {
            Some(function) => elementwise::unary(x, result, function, flow),
            None => give_zeros(op, flow.inputs),
        },
        Op::Elu(ref x, alpha) => {
            elementwise::unary(x, result, Pointwise::Elu { alpha, scale: 1. }, flow)
        }
        Op::Powf(ref x, exponent) => {
            elementwise::unary(x, result, Pointwise::Power(exponent), flow)
        }
        Op::Affine { mul, .. } => elementwise::scale(0, mul, flow.dy, flow.inputs),
        Op::WhereCond(ref condition, ..) => elementwise::select(condition, flow),
        // Their results are integers, which the pass never reaches.
        Op::Cmp(..) | Op::Reduce(_, ReduceOp::ArgMin | ReduceOp::ArgMax, _) => Ok(()),

        Op::Copy(_) => flow.inputs.add(0, flow.dy),
        Op::ToDType(ref x) => {
            flow.inputs.give_tensor(0, || flow.dy.into_tensor().to_dtype(x.dtype()))
        }
        Op::ToDevice(ref x) => {
            flow.inputs.give_tensor(0, || flow.dy.contiguous()?.into_tensor().to_device(x.device()))
        }
        Op::Transpose(_, first, second) => shape::view(flow, |dy| dy.transpose(first, second)),
        Op::Permute(_, ref order) => shape::view(flow, |dy| dy.permute(strided::inverse(order))),
        Op::Reduce(ref x, ReduceOp::Sum, _) => shape::view(flow, |dy| dy.broadcast_as(x.shape())),
        Op::Reshape(ref x) => shape::reshape(x, result, flow),
        Op::Broadcast(ref x) => flow.inputs.add(0, sum_gradient_to(flow.dy, x.shape())?),
        Op::Narrow(ref x, axis, start, len) => Part { dims: x.dims().to_vec(), axis, start, len }
            .add(flow.dy, 0, &Edge::Candle(x.clone()), flow.inputs),
        Op::Cat(ref parts, dim) => shape::cat(parts, dim, flow),
        Op::SliceScatter0(_, ref part, start) => shape::slice_scatter(part, start, flow),

        Op::Reduce(ref x, ReduceOp::Max | ReduceOp::Min, _) => index::extremum(x, result, flow),
        Op::Gather(ref x, ref indices, dim) => index::gather(x, indices, dim, flow),
        Op::IndexSelect(ref x, ref indices, dim) => index::select(x, indices, dim, flow),
        Op::Scatter(_, ref indices, _, dim) => index::scatter(indices, dim, flow),
        Op::ScatterAdd(_, ref indices, _, dim) => {
            index::add_into(flow, |dy| dy.gather(&indices.detach().contiguous()?, dim))
        }
        Op::IndexAdd(_, ref indices, _, dim) => {
            index::add_into(flow, |dy| dy.index_select(&indices.detach().contiguous()?, dim))
        }

        Op::Matmul(ref a, ref b) => product::matmul(a, b, flow),
        Op::Conv1D { ref arg, ref kernel, padding, stride, dilation }
        | Op::Conv2D { ref arg, ref kernel, padding, stride, dilation } => {
            let settings = Settings::uniform(arg.rank() - 2, [padding, stride, dilation], 1);
            product::convolution(arg, kernel, settings, flow)
        }
        Op::ConvTranspose1D { ref arg, ref kernel, padding, output_padding, stride, dilation }
        | Op::ConvTranspose2D { ref arg, ref kernel, padding, output_padding, stride, dilation } => {
            let plain = Settings::uniform(arg.rank() - 2, [padding, stride, dilation], 1);
            product::convolution(arg, kernel, plain.transposed(&[output_padding]), flow)
        }
        Op::MaxPool2D { ref arg, kernel_size, stride } => {
            image::max_pool(arg, kernel_size, stride, flow)
        }
        Op::AvgPool2D { ref arg, kernel_size, stride } => {
            image::average_pool(arg, kernel_size, stride, flow)
        }
        Op::UpsampleNearest1D { ref arg, .. } | Op::UpsampleNearest2D { ref arg, .. } => {
            image::nearest(arg, flow)
        }
        Op::UpsampleBilinear2D { ref arg, align_corners, .. } => {
            image::bilinear(arg, result, align_corners, flow)
        }

        Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..) => {
            custom::backward(result, op, flow)
        }
    }
}

/// Zeros and not nothing, as in PyTorch, so that weight decay and momentum still act.
fn give_zeros(op: &Op, inputs: &mut dyn Inputs) -> Result<()> {
    for (input, x) in operands_of(op).into_iter().enumerate() {
        inputs.give(input, || x.zeros_like().map(Gradient::fresh))?;
    }
    Ok(())
}
