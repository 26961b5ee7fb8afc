//! Picking the rows of a table by their ids.

mod cpu;
pub(crate) mod cuda;
#[cfg(test)]
mod tests;

use candle_core::shape::Dim;

use super::permute::reshape;
use crate::backend::cuda::{Indices, copy};
use crate::backend::host::to_indices;
use crate::backend::{self, formats};
use crate::ops::prelude::*;
use crate::runtime::{memory, precision};

/// From (batch, tokens, width), the tokens that (batch, count) `indices` name for each sample.
pub fn pick_tokens(x: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let (&[batch, tokens, width], &[samples, count]) = (x.dims(), indices.dims()) else {
        bail!(
            "pick_tokens: input {:?} and indices {:?} are not (batch, tokens, width) and (batch, count)",
            x.dims(),
            indices.dims()
        )
    };
    let chosen = to_indices("pick_tokens", indices)?;
    if samples != batch || chosen.iter().any(|&token| !(0..tokens as i64).contains(&token)) {
        bail!("pick_tokens: indices {:?} lie outside input {:?}", indices.dims(), x.dims())
    }
    let rows = chosen.iter().enumerate().map(|(at, token)| (at / count * tokens) as i64 + token);
    let rows = Tensor::from_iter(rows, &Device::Cpu)?.reshape((batch, count))?;
    let lookup = Lookup { ids: rows, padding_idx: None };
    driver::run("pick_tokens", lookup, [&reshape(x, (batch * tokens, width))?])
}

/// `Tensor::index_select` for floats, on all threads and with any strides. The `indices` are a vector of any integer type.
pub fn index_select(x: &Tensor, indices: &Tensor, dim: impl Dim) -> Result<Tensor> {
    select_along(x, indices, dim.to_index(x.shape(), "index_select")?)
}

fn select_along(x: &Tensor, indices: &Tensor, dim: usize) -> Result<Tensor> {
    let &[count] = indices.dims() else {
        bail!(
            "index_select: indices {:?} for input {:?} are not a vector",
            indices.dims(),
            x.dims()
        )
    };
    let rows = if dim == 0 { x.clone() } else { operand(x).transpose(0, dim)? };
    let (len, rest) = (rows.dims()[0], &rows.dims()[1..]);
    let table = reshape(&rows, (len, rest.iter().product::<usize>()))?;
    let lookup = Lookup { ids: indices.clone(), padding_idx: None };
    // Unlike an embedding, it keeps its input's type under mixed precision.
    let picked = precision::full(|| driver::run("index_select", lookup, [&table]))?;
    let picked = reshape(&picked, [&[count], rest].concat())?;
    if dim == 0 { Ok(picked) } else { picked.transpose(0, dim)?.contiguous() }
}

/// Its input is the table.
pub(crate) struct Lookup {
    pub ids: Tensor,
    /// The id whose row gets no gradient.
    pub padding_idx: Option<usize>,
}

impl Lookup {
    /// The ids on the host, each a row of a `table` of this shape.
    pub fn rows(&self, table: &[usize]) -> Result<Vec<usize>> {
        let ids = self.ids.dims();
        let row_of = |id: i64| match usize::try_from(id) {
            Ok(row) if row < table[0] => Ok(row),
            _ => bail!("embedding: id {id} among {ids:?} is outside the table {table:?}"),
        };
        to_indices("embedding", &self.ids)?.into_iter().map(row_of).collect()
    }

    /// From a frozen table in 16 bits or quantized.
    pub fn widened(&self, table: &Tensor, dtype: DType) -> Result<Tensor> {
        let shape = self.shape(&[table]);
        memory::check_result("embedding", shape.dims(), table)?;
        let rows = if backend::cuda::has_kernels(table.device()) {
            let dtype = precision::half_activations().unwrap_or(dtype);
            let stored = if formats::is_quantized(table) { dtype } else { table.dtype() };
            let ids = Indices::new("embedding", &self.ids, table)?;
            let rows = cuda::look_up(&formats::values_of(table, stored)?, &ids, stored)?;
            copy::dense(&rows, dtype)?
        } else {
            formats::values_of(&table.index_select(&self.row_tensor(table)?, 0)?, dtype)?
        };
        rows.reshape(shape)
    }

    fn row_tensor(&self, table: &Tensor) -> Result<Tensor> {
        let rows = self.rows(formats::shape_of(table).dims())?;
        Tensor::from_iter(rows.into_iter().map(|row| row as u32), table.device())
    }

    /// Those of these `rows` that get a gradient.
    fn but_padding(&self, rows: &[usize]) -> impl ExactSizeIterator<Item = Option<usize>> {
        rows.iter().map(|&row| Some(row).filter(|_| Some(row) != self.padding_idx))
    }
}

impl Op for Lookup {
    const ONLY_MOVES: bool = true;

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let ids = self.row_tensor(inputs[0])?;
        let mut rows = inputs[0].contiguous()?.index_select(&ids, 0)?;
        if let Some(padding) = self.padding_idx {
            rows = without_gradient_at(padding, &ids, &rows)?;
        }
        rows.reshape(self.shape(inputs))
    }

    fn shape(&self, inputs: &[&Tensor]) -> Shape {
        [self.ids.dims(), &formats::shape_of(inputs[0]).dims()[1..]].concat().into()
    }

    fn casting(&self) -> Casting {
        Casting::Lookup
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}

/// The `rows` of these `ids`, of which those of the `padding` are constants.
pub(crate) fn without_gradient_at(padding: usize, ids: &Tensor, rows: &Tensor) -> Result<Tensor> {
    let is_padding = ids.eq(padding as u32)?.unsqueeze(1)?.broadcast_as(rows.shape())?;
    is_padding.where_cond(&rows.detach(), rows)
}
