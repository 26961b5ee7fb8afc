//! Running one of Candle's ops again, to check or to time it.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{Result, Tensor};

use crate::graph::operands_of;
use crate::runtime::storage::share_storage;

/// `op` on the present values of its operands; `None` for one that only makes a view.
pub(crate) fn replay(result: &Tensor, op: &Op) -> Result<Option<Tensor>> {
    let operands: Vec<_> = operands_of(op).into_iter().map(Tensor::detach).collect();
    replay_on(result, op, &operands)
}

/// [`replay`] on other `operands`, of the same shapes.
pub(crate) fn replay_on(result: &Tensor, op: &Op, operands: &[Tensor]) -> Result<Option<Tensor>> {
    let x = &operands[0];
    let second = || &operands[1];
    let third = || &operands[2];
    let again = match *op {
        Op::Broadcast(_) | Op::Narrow(..) | Op::Transpose(..) | Op::Permute(..) => return Ok(None),
        Op::Reshape(_) if share_storage(x, result) => return Ok(None),
        Op::Reshape(_) | Op::Copy(_) => x.force_contiguous(),
        // The other side of a comparison is not recorded.
        Op::Cmp(..) | Op::Reduce(_, ReduceOp::ArgMax | ReduceOp::ArgMin, _) => return Ok(None),
        Op::Binary(_, _, kind) => binary(x, second(), kind),
        Op::Unary(_, kind) => unary(x, kind),
        Op::Reduce(_, kind, ref kept) => {
            let axes: Vec<_> = (0..x.rank()).filter(|&axis| kept[axis] != x.dims()[axis]).collect();
            match (kind, axes.first()) {
                (ReduceOp::Max, Some(&axis)) => x.max_keepdim(axis),
                (ReduceOp::Min, Some(&axis)) => x.min_keepdim(axis),
                _ => x.sum_keepdim(axes),
            }
        }
        Op::Matmul(..) => x.matmul(second()),
        Op::Gather(_, _, dim) => x.gather(second(), dim),
        Op::IndexSelect(_, _, dim) => x.index_select(second(), dim),
        Op::Scatter(_, _, _, dim) => x.scatter(second(), third(), dim),
        Op::ScatterAdd(_, _, _, dim) => x.scatter_add(second(), third(), dim),
        Op::IndexAdd(_, _, _, dim) => x.index_add(second(), third(), dim),
        Op::WhereCond(..) => x.where_cond(second(), third()),
        Op::Conv1D { padding, stride, dilation, .. } => {
            x.conv1d(second(), padding, stride, dilation, 1)
        }
        Op::Conv2D { padding, stride, dilation, .. } => {
            x.conv2d(second(), padding, stride, dilation, 1)
        }
        Op::ConvTranspose1D { padding, output_padding, stride, dilation, .. } => {
            x.conv_transpose1d(second(), padding, output_padding, stride, dilation, 1)
        }
        Op::ConvTranspose2D { padding, output_padding, stride, dilation, .. } => {
            x.conv_transpose2d(second(), padding, output_padding, stride, dilation)
        }
        Op::AvgPool2D { kernel_size, stride, .. } => x.avg_pool2d_with_stride(kernel_size, stride),
        Op::MaxPool2D { kernel_size, stride, .. } => x.max_pool2d_with_stride(kernel_size, stride),
        Op::UpsampleNearest1D { target_size, .. } => x.upsample_nearest1d(target_size),
        Op::UpsampleNearest2D { target_h, target_w, .. } => {
            x.upsample_nearest2d(target_h, target_w)
        }
        Op::UpsampleBilinear2D { target_h, target_w, align_corners, .. } => {
            x.upsample_bilinear2d(target_h, target_w, align_corners)
        }
        Op::Cat(_, dim) => Tensor::cat(operands, dim),
        Op::Affine { mul, add, .. } => x.affine(mul, add),
        Op::ToDType(_) => x.to_dtype(result.dtype()),
        Op::ToDevice(_) => x.to_device(result.device()),
        Op::SliceScatter0(_, _, start) => x.slice_scatter0(second(), start),
        Op::Elu(_, alpha) => x.elu(alpha),
        Op::Powf(_, exponent) => x.powf(exponent),
        Op::CustomOp1(_, ref op) => x.apply_op1_arc(op.clone()),
        Op::CustomOp2(_, _, ref op) => x.apply_op2_arc(second(), op.clone()),
        Op::CustomOp3(_, _, _, ref op) => x.apply_op3_arc(second(), third(), op.clone()),
    };
    again.map(Some)
}

pub(crate) fn is_custom(op: &Op) -> bool {
    matches!(op, Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..))
}

fn binary(a: &Tensor, b: &Tensor, kind: BinaryOp) -> Result<Tensor> {
    match kind {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        // `maximum` is generic, and would compile Candle's kernels for every dtype again.
        BinaryOp::Maximum => a.broadcast_maximum(b),
        BinaryOp::Minimum => a.broadcast_minimum(b),
    }
}

fn unary(x: &Tensor, kind: UnaryOp) -> Result<Tensor> {
    match kind {
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.log(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Abs => x.abs(),
        UnaryOp::Neg => x.neg(),
        UnaryOp::Recip => x.recip(),
        UnaryOp::Sqr => x.sqr(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Gelu => x.gelu(),
        UnaryOp::GeluErf => x.gelu_erf(),
        UnaryOp::Erf => x.erf(),
        UnaryOp::Relu => x.relu(),
        UnaryOp::Silu => x.silu(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round(),
        UnaryOp::Sign => x.sign(),
    }
}
