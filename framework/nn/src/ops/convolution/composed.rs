//! Every convolution as Candle's `conv2d`, the only one of its four whose gradients are right.

use candle_core::{Result, Tensor};

use super::{Conv, Convolution};
use crate::ops::window::Window;

pub(super) fn convolve(
    convolution: &Convolution,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let sweep = convolution.conv.sweep;
    let groups = convolution.conv.groups;
    // A one-dimensional input is an image of one row, which any stride and dilation leave alone.
    let as_image = |t: &Tensor| if t.rank() == 3 { t.unsqueeze(2) } else { Ok(t.clone()) };
    let mut image = as_image(x)?;
    let mut weight = as_image(weight)?;
    let Window { mut stride, dilation, .. } = sweep.windows[1];
    for (axis, window) in sweep.windows.into_iter().enumerate() {
        let extent = (window.size - 1) * window.dilation + 1;
        image = if convolution.is_transposed {
            let spread = interleave_zeros(&image, axis + 2, window.stride)?;
            let len = sweep.input[axis] + extent - 1;
            reframe(&spread, axis + 2, extent as isize - 1 - window.padding as isize, len)?
        } else {
            // Candle's backward pass fails if the stride leaves a remainder.
            let len = (sweep.output[axis] - 1) * window.stride + extent;
            reframe(&image, axis + 2, window.padding as isize, len)?
        };
    }
    if convolution.is_transposed {
        let (inputs, outputs, rows, cols) = weight.dims4()?;
        let by_group = weight.reshape((groups, inputs / groups, outputs, rows * cols))?;
        let reversed = by_group.transpose(1, 2)?.contiguous()?.flip(&[3])?;
        weight = reversed.reshape((groups * outputs, inputs / groups, rows, cols))?;
        stride = 1;
    }
    let y = image.contiguous()?.conv2d(&weight.contiguous()?, 0, stride, dilation, groups)?;
    let y = match bias {
        Some(bias) => y.broadcast_add(&bias.reshape(((), 1, 1))?)?,
        None => y,
    };
    if x.rank() == 3 { y.squeeze(2) } else { Ok(y) }
}

/// `len` elements along `axis`, with `x` starting at `start` and zeros around it.
fn reframe(x: &Tensor, axis: usize, start: isize, len: usize) -> Result<Tensor> {
    let before = start.max(0).unsigned_abs();
    let skip = start.min(0).unsigned_abs();
    let after = (skip + len).saturating_sub(before + x.dim(axis)?);
    x.pad_with_zeros(axis, before, after)?.narrow(axis, skip, len)
}

/// Follows each element along `axis` with `stride - 1` zeros.
fn interleave_zeros(x: &Tensor, axis: usize, stride: usize) -> Result<Tensor> {
    x.unsqueeze(axis + 1)?.pad_with_zeros(axis + 1, 0, stride - 1)?.flatten(axis, axis + 1)
}

/// A convolution over the samples, with the gradient as its kernel. Both images have their channels last.
pub(super) fn weight_gradient(conv: Conv, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let [down, across] = conv.sweep.windows;
    let by_channel = |t: &Tensor| {
        let image = if t.rank() == 3 { t.unsqueeze(1)? } else { t.clone() };
        image.permute((3, 0, 1, 2))
    };
    let x = by_channel(x)?.pad_with_zeros(2, down.padding, down.padding)?;
    let x = x.pad_with_zeros(3, across.padding, across.padding)?;
    let dy = by_channel(dy)?;
    let of_group = |(x, dy): (&Tensor, &Tensor)| {
        let dw = x.contiguous()?.conv2d(&dy.contiguous()?, 0, across.dilation, across.stride, 1)?;
        dw.narrow(2, 0, down.size)?.narrow(3, 0, across.size)?.transpose(0, 1)
    };
    let inputs = x.chunk(conv.groups, 0)?;
    let gradients = dy.chunk(conv.groups, 0)?;
    let groups = inputs.iter().zip(&gradients).map(of_group).collect::<Result<Vec<_>>>()?;
    Tensor::cat(&groups, 0)
}
