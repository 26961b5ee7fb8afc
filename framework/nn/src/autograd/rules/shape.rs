//! Ops that only rearrange, repeat or cut. Their gradients are views wherever they can be.

use candle_core::{Result, Tensor, bail};

use super::{Flow, index};
use crate::graph::{Gradient, Inputs};
use crate::runtime::storage::share_storage;

pub fn view(Flow { dy, inputs }: Flow, view: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
    let dx = dy.view(view)?;
    drop(dy);
    inputs.add(0, dx)
}

/// Candle records `squeeze`, `unsqueeze` and `unfold` as reshapes too.
pub fn reshape(x: &Tensor, y: &Tensor, Flow { dy, inputs }: Flow) -> Result<()> {
    let long_axes = |t: &Tensor| -> Vec<(usize, usize)> {
        let axes = t.dims().iter().copied().zip(t.stride().iter().copied());
        axes.filter(|&(len, _)| len != 1).collect()
    };
    let keeps_order = x.elem_count() == y.elem_count()
        && (x.is_contiguous() && y.is_contiguous()
            || long_axes(x) == long_axes(y)
            || !share_storage(x, y));
    if keeps_order {
        return inputs.add(0, dy.reshape(x.shape())?);
    }
    unfold(x, y, dy, inputs)
}

/// The op keeps none of its arguments, but the layout of its result tells them.
fn unfold(x: &Tensor, y: &Tensor, dy: Gradient, inputs: &mut dyn Inputs) -> Result<()> {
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
    let dy = dy.view(|dy| dy.permute(order))?.reshape(&selected.into())?;
    index::select(x, &positions, dim, Flow { dy, inputs })
}

pub fn cat(parts: &[Tensor], dim: usize, Flow { dy, inputs }: Flow) -> Result<()> {
    let mut start = 0;
    for (input, part) in parts.iter().enumerate() {
        let len = part.dims()[dim];
        inputs.give(input, || dy.view(|dy| dy.narrow(dim, start, len)))?;
        start += len;
    }
    Ok(())
}

/// `slice_scatter0`, whose inputs are the base and the `part` that replaces some of its rows.
pub fn slice_scatter(part: &Tensor, start: usize, Flow { dy, inputs }: Flow) -> Result<()> {
    let dy = dy.into_tensor();
    inputs.give_tensor(0, || dy.slice_scatter0(&part.zeros_like()?, start))?;
    inputs.give_tensor(1, || dy.narrow(0, start, part.dim(0)?))
}
