//! Every convolution as Candle's `conv2d`, the only one of its four whose gradients are right.

use candle_core::{Result, Tensor};

use super::{Conv, Convolution};
use crate::ops::window::{AXES, Window};

pub(super) fn convolve(
    convolution: &Convolution,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let conv @ Conv { sweep, groups, .. } = convolution.conv;
    let outermost = AXES + 2 - x.rank();
    let mut windows = sweep.windows[outermost..].to_vec();
    let y = if convolution.is_transposed {
        let mut image = x.clone();
        for (axis, (window, len)) in (2..).zip(windows.iter_mut().zip(&sweep.input[outermost..])) {
            let reach = (window.size - 1) * window.dilation;
            let spread = interleave_zeros(&image, axis, window.stride)?;
            image = reframe(&spread, axis, reach as isize - window.padding as isize, len + reach)?;
            window.stride = 1;
        }
        let (inputs, outputs) = (weight.dim(0)? / groups, weight.dim(1)?);
        let by_group = weight.reshape((groups, inputs, outputs, sweep.taps()))?;
        let reversed = by_group.transpose(1, 2)?.contiguous()?.flip(&[3])?;
        let dims = [&[groups * outputs, inputs], &weight.dims()[2..]].concat();
        slide(&image, &reversed.reshape(dims)?, &windows, groups)?
    } else {
        slide(&framed(conv, x)?, weight, &windows, groups)?
    };
    let Some(bias) = bias else { return Ok(y) };
    y.broadcast_add(&bias.reshape(&[bias.elem_count(), 1, 1, 1][..x.rank() - 1])?)
}

/// The input with its padding, and without what the stride leaves over, on which Candle's backward pass fails.
fn framed(conv: Conv, x: &Tensor) -> Result<Tensor> {
    let axes = conv.sweep.windows.into_iter().zip(conv.sweep.output).skip(AXES + 2 - x.rank());
    (2..).zip(axes).try_fold(x.clone(), |x, (axis, (window, places))| {
        let len = (places - 1) * window.stride + (window.size - 1) * window.dilation + 1;
        reframe(&x, axis, window.padding as isize, len)
    })
}

/// Convolves an `x` that has its padding already. The `windows` give the stride and the dilation of each axis.
fn slide(x: &Tensor, weight: &Tensor, windows: &[Window], groups: usize) -> Result<Tensor> {
    let conv2d = |x: &Tensor, weight: &Tensor, window: &Window| {
        x.contiguous()?.conv2d(&weight.contiguous()?, 0, window.stride, window.dilation, groups)
    };
    match windows {
        // An image of one row, which any stride and dilation leave alone.
        [across] => conv2d(&x.unsqueeze(2)?, &weight.unsqueeze(2)?, across)?.squeeze(2),
        [down, across] if (down.stride, down.dilation) == (across.stride, across.dilation) => {
            conv2d(x, weight, across)
        }
        // Candle has no room for this axis, so its taps become channels and its places samples.
        _ => {
            let Window { stride, dilation, .. } = windows[0];
            let (batch, channels, size) = (x.dim(0)?, x.dim(1)?, weight.dim(2)?);
            let places = (x.dim(2)? - (size - 1) * dilation - 1) / stride + 1;
            let of_tap =
                |tap| (0..places).map(move |place| (place * stride + tap * dilation) as u32);
            let positions = Tensor::from_iter((0..size).flat_map(of_tap), x.device())?;
            let taps = x.contiguous()?.index_select(&positions, 2)?;
            let taps =
                taps.reshape([&[batch, channels * size, places], &x.dims()[3..]].concat())?;
            let images = taps.transpose(1, 2)?.flatten(0, 1)?;
            let y = slide(&images, &weight.flatten(1, 2)?, &windows[1..], groups)?;
            y.reshape([&[batch, places], &y.dims()[1..]].concat())?.transpose(1, 2)
        }
    }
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
    let last = x.rank() - 1;
    let by_channel = |t: &Tensor| t.permute(Vec::from_iter([last].into_iter().chain(0..last)));
    let swapped =
        |window: Window| Window { stride: window.dilation, dilation: window.stride, ..window };
    let windows = &conv.sweep.windows.map(swapped)[AXES + 2 - x.rank()..];
    let inputs = framed(conv, &by_channel(x)?)?.chunk(conv.groups, 0)?;
    let gradients = by_channel(dy)?.chunk(conv.groups, 0)?;
    let of_group = |(x, dy)| slide(x, dy, windows, 1)?.transpose(0, 1);
    let groups = inputs.iter().zip(&gradients).map(of_group).collect::<Result<Vec<_>>>()?;
    Tensor::cat(&groups, 0)
}
