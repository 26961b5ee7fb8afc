//! Ops that pick or place elements by index.

use candle_core::{DType, Result, Tensor};

use super::{Flow, try_kernel};
use crate::backend::cpu::scatter::{self, Lanes};
use crate::backend::cuda::{self, Indices};
use crate::backend::host::{self, elements, with_slice};
use crate::backend::rows::RowSums;
use crate::backend::{widen, widened};
use crate::graph::Gradient;
use crate::ops::embedding;
use crate::ops::extremum::first_equal;

/// The positions that `indices` name. Candle skips the largest value of their type, so that becomes
/// a position that no axis has.
fn positions(indices: &Tensor) -> Result<Vec<usize>> {
    let skipped = match indices.dtype() {
        DType::U8 => i64::from(u8::MAX),
        DType::U32 => i64::from(u32::MAX),
        _ => i64::MAX,
    };
    let position = |index: i64| if index == skipped { usize::MAX } else { index as usize };
    Ok(host::to_indices("backward", &indices.detach())?.into_iter().map(position).collect())
}

fn lanes(x: &Tensor, dim: usize, picked: usize) -> Lanes {
    Lanes { len: x.dims()[dim], picked, inner: x.dims()[dim + 1..].iter().product() }
}

/// Sums are made in at least f32.
fn wide_zeros(dims: &[usize], like: &Tensor) -> Result<Tensor> {
    Tensor::zeros(dims, widened(like.dtype()), like.device())
}

pub fn select(x: &Tensor, indices: &Tensor, dim: usize, Flow { dy, inputs }: Flow) -> Result<()> {
    let mut add_rows = |sums: &mut RowSums, factor| {
        let rows = positions(indices)?.into_iter().map(|row| (row != usize::MAX).then_some(row));
        sums.add_all(rows, dy.peek(), factor)
    };
    if dim == 0 && inputs.wants(0) && inputs.write_rows(0, &mut add_rows)? {
        return Ok(());
    }
    try_kernel!(inputs, x, |T| {
        let positions = positions(indices)?;
        let dy = dy.contiguous()?;
        let dy = elements::<T>(dy.peek())?;
        inputs.write(0, |dx, accumulate| {
            let lanes = lanes(x, dim, positions.len());
            scatter::add_rows(dx, lanes, &positions, &dy, accumulate);
        })
    });
    // Candle's `index_add` takes the indices one after another. A skipped u8 index may name a row.
    if dim == 0 && indices.dtype() != DType::U8 && cuda::takes(x) && !inputs.creates_graph() {
        let Lanes { len, inner, .. } = lanes(x, dim, 0);
        let ids = Indices::new("backward", indices, x)?;
        let dx = wide_zeros(&[len, inner], x)?;
        embedding::cuda::add_rows(&dx, dy.contiguous()?.peek(), &ids, None)?;
        return inputs.add(0, Gradient::fresh(dx.reshape(x.shape())?));
    }
    let dy = widen(&dy.into_tensor())?.contiguous()?;
    let dx = wide_zeros(x.dims(), x)?.index_add(&indices.detach().contiguous()?, &dy, dim)?;
    inputs.give_tensor(0, || dx.to_dtype(x.dtype()))
}

pub fn gather(x: &Tensor, indices: &Tensor, dim: usize, Flow { dy, inputs }: Flow) -> Result<()> {
    // The indices may cover only a corner of the other axes.
    let mut corner = indices.dims().to_vec();
    corner[dim] = x.dims()[dim];
    if corner == x.dims() {
        try_kernel!(inputs, x, |T| {
            let positions = positions(indices)?;
            let dy = dy.contiguous()?;
            let dy = elements::<T>(dy.peek())?;
            inputs.write(0, |dx, accumulate| {
                let lanes = lanes(x, dim, indices.dims()[dim]);
                scatter::add_elements(dx, lanes, &positions, &dy, accumulate);
            })
        });
    }
    let dy = widen(&dy.into_tensor())?.contiguous()?;
    let mut dx = wide_zeros(&corner, x)?.scatter_add(&indices.detach().contiguous()?, &dy, dim)?;
    for (axis, (&len, &covered)) in x.dims().iter().zip(&corner).enumerate() {
        dx = dx.pad_with_zeros(axis, 0, len - covered)?;
    }
    inputs.give_tensor(0, || dx.to_dtype(x.dtype()))
}

/// `max` and `min` along an axis. The first of equals gets the gradient.
pub fn extremum(x: &Tensor, y: &Tensor, Flow { dy, inputs }: Flow) -> Result<()> {
    let Some(dim) = (0..x.rank()).find(|&axis| x.dims()[axis] != y.dims()[axis]) else {
        return inputs.add(0, dy);
    };
    try_kernel!(inputs, x, |T| {
        let lanes = lanes(x, dim, 1);
        let winners = with_slice(x, |x: &[T]| with_slice(y, |y| scatter::find(x, lanes, y)))??;
        let dy = dy.contiguous()?;
        let dy = elements::<T>(dy.peek())?;
        inputs.write(0, |dx, accumulate| {
            scatter::add_elements(dx, lanes, &winners, &dy, accumulate);
        })
    });
    gather(x, &first_equal(x, y, dim)?, dim, Flow { dy, inputs })
}

/// Its inputs are the base, the indices and the source. Of several writes to one place, only the last
/// has a gradient.
pub fn scatter(indices: &Tensor, dim: usize, Flow { dy, inputs }: Flow) -> Result<()> {
    let indices = indices.detach().contiguous()?;
    let dy = dy.contiguous()?.into_tensor();
    let count = indices.elem_count() as u32;
    let numbers = Tensor::arange(1, count + 1, dy.device())?.reshape(indices.shape())?;
    let writers =
        Tensor::zeros(dy.shape(), DType::U32, dy.device())?.scatter(&indices, &numbers, dim)?;
    inputs.give_tensor(0, || writers.where_cond(&dy.zeros_like()?, &dy))?;
    inputs.give_tensor(2, || {
        let picked = dy.gather(&indices, dim)?;
        writers.gather(&indices, dim)?.eq(&numbers)?.where_cond(&picked, &picked.zeros_like()?)
    })
}

/// `scatter_add` and `index_add`, whose source gets what `pick` takes from the gradient.
pub fn add_into(flow: Flow, pick: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
    let dy = flow.dy.contiguous()?;
    flow.inputs.give(2, || pick(dy.peek()).map(Gradient::fresh))?;
    flow.inputs.give(0, || Ok(dy))
}
