//! Ops that only rearrange, repeat or cut. Their gradients are views wherever they can be.

use candle_core::{Result, Tensor, bail};

use super::{has_cuda_kernels, index, try_kernel};
use crate::data;
use crate::graph::{Gradient, Inputs, add_to_part};
use crate::kernels::elementwise::transform;
use crate::kernels::strided;
use crate::storage::share_storage;

pub(super) fn view(
    gradient: Gradient,
    inputs: &mut dyn Inputs,
    view: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let dx = gradient.view(view)?;
    drop(gradient);
    inputs.add(0, dx)
}

/// Candle records `squeeze`, `unsqueeze` and `unfold` as reshapes too.
pub(super) fn reshape(
    x: &Tensor,
    y: &Tensor,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    let long_axes = |t: &Tensor| -> Vec<(usize, usize)> {
        t.dims()
            .iter()
            .copied()
            .zip(t.stride().iter().copied())
            .filter(|&(len, _)| len != 1)
            .collect()
    };
    let keeps_order = x.elem_count() == y.elem_count()
        && (x.is_contiguous() && y.is_contiguous()
            || long_axes(x) == long_axes(y)
            || !share_storage(x, y));
    if keeps_order {
        return inputs.add(0, gradient.reshape(x.shape())?);
    }
    unfold(x, y, gradient, inputs)
}

/// The op keeps none of its arguments, but the layout of its result tells them.
fn unfold(x: &Tensor, y: &Tensor, gradient: Gradient, inputs: &mut dyn Inputs) -> Result<()> {
    let last = x.rank();
    let size = y.dims()[last];
    let step_along = |dim: usize| {
        let is_kept = |axis: usize| {
            axis == dim || x.dims()[axis] == y.dims()[axis] && x.stride()[axis] == y.stride()[axis]
        };
        let spare = x.dims()[dim].checked_sub(size)?;
        let gaps = y.dims()[dim] - 1;
        // Along a broadcast axis every step gives the same gradient further back.
        let step = y.stride()[dim].checked_div(x.stride()[dim]).unwrap_or(spare / gaps.max(1));
        let fits = (0..last).all(is_kept)
            && y.stride()[last] == x.stride()[dim]
            && y.stride()[dim] == step * x.stride()[dim]
            && gaps * step <= spare;
        fits.then_some((dim, step))
    };
    let Some((dim, step)) = (0..last).find_map(step_along) else {
        bail!("{:?} is neither a reshape nor an unfold of {:?}", y.layout(), x.layout())
    };
    let starts = (0..y.dims()[dim]).map(|window| window * step);
    let positions = starts.flat_map(|start| (start..start + size).map(|at| at as u32));
    let positions = Tensor::from_iter(positions, x.device())?;
    let mut order: Vec<_> = (0..last).collect();
    order.insert(dim + 1, last);
    let mut selected = x.dims().to_vec();
    selected[dim] = positions.elem_count();
    let gradient = gradient.view(|dy| dy.permute(order))?.reshape(&selected.into())?;
    index::select(x, &positions, dim, gradient, inputs)
}

pub(super) fn narrow(
    x: &Tensor,
    dim: usize,
    start: usize,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    try_kernel!(inputs, x, |T| {
        let strides = strided::dense_strides(x.dims());
        data::with_strided(gradient.peek(), |part| {
            inputs.write(0, |dx: &mut [T], accumulate| {
                if !accumulate {
                    transform(dx, |_| 0.);
                }
                strided::write(&mut dx[start * strides[dim]..], &strides, part, accumulate);
            })
        })?
    });
    let len = gradient.shape().dims()[dim];
    if has_cuda_kernels(inputs, x) {
        let part = |dx: &Tensor| dx.narrow(dim, start, len);
        return add_to_part(inputs, 0, x.shape(), x.dtype(), gradient.peek(), part);
    }
    let after = x.dims()[dim] - start - len;
    inputs.give_tensor(0, || gradient.into_tensor().pad_with_zeros(dim, start, after))
}

pub(super) fn cat(
    parts: &[Tensor],
    dim: usize,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    let mut start = 0;
    for (input, part) in parts.iter().enumerate() {
        let len = part.dims()[dim];
        inputs.give(input, || gradient.view(|dy| dy.narrow(dim, start, len)))?;
        start += len;
    }
    Ok(())
}

/// `slice_scatter0`, whose inputs are the base and the `part` that replaces some of its rows.
pub(super) fn slice_scatter(
    part: &Tensor,
    start: usize,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    let dy = gradient.into_tensor();
    inputs.give_tensor(0, || dy.slice_scatter0(&part.zeros_like()?, start))?;
    inputs.give_tensor(1, || dy.narrow(0, start, part.dim(0)?))
}
