//! Picking the rows of a table by their ids.

use candle_core::{DType, Result, Tensor, bail};

use crate::cuda::{self, copy, embedding};
use crate::data::{Data, to_indices};
use crate::graph::{CudaCall, Operands, Recording, record};
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::scatter::{self, Lanes};
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::narrow;
use crate::op::{self, Casting, Op};

pub(crate) struct Lookup<'a> {
    pub ids: &'a Tensor,
    pub padding_idx: Option<usize>,
    /// Of the result.
    pub shape: Vec<usize>,
}

impl Lookup<'_> {
    /// The ids on the host, each a row of the `table`.
    fn rows(&self, table: &Tensor) -> Result<Vec<usize>> {
        let table = narrow::shape_of(table);
        let table = table.dims();
        let row_of = |id: i64| match usize::try_from(id) {
            Ok(row) if row < table[0] => Ok(row),
            _ => bail!(
                "embedding: id {id} among {:?} is outside the table {table:?}",
                self.ids.dims()
            ),
        };
        to_indices("embedding", self.ids)?.into_iter().map(row_of).collect()
    }

    /// From a frozen table in 16 bits or quantized.
    pub fn widened(&self, table: &Tensor, dtype: DType) -> Result<Tensor> {
        let rows = if cuda::drives(table.device()) {
            let dtype = op::half_activations().unwrap_or(dtype);
            let stored = if narrow::is_quantized(table) { dtype } else { table.dtype() };
            let ids = embedding::Indices::new("embedding", self.ids, table)?;
            let rows = embedding::look_up(&narrow::values_of(table, stored)?, &ids, stored)?;
            copy::dense(&rows, dtype)?
        } else {
            narrow::values_of(&table.index_select(&self.row_tensor(table)?, 0)?, dtype)?
        };
        rows.reshape(&self.shape[..])
    }

    fn row_tensor(&self, table: &Tensor) -> Result<Tensor> {
        Tensor::from_iter(self.rows(table)?.into_iter().map(|row| row as u32), table.device())
    }
}

impl Op for Lookup<'_> {
    const ONLY_MOVES: bool = true;
    const CASTING: Casting = Casting::Lookup;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let table = Data::<T>::of(inputs[0])?;
        let width = inputs[0].dim(1)?;
        let rows = self.rows(inputs[0])?;
        let table = &*table.read();
        let mut y = unfilled(rows.len() * width);
        for_row_runs(&mut y, (width, 1), |first, run| {
            for (y, &row) in run.chunks_exact_mut(width).zip(&rows[first..]) {
                y.copy_from_slice(&table[row * width..][..width]);
            }
        });
        let lanes = Lanes { len: inputs[0].dim(0)?, picked: rows.len(), inner: width };
        let padding_idx = self.padding_idx;
        record(inputs, y, &self.shape[..], move |mut dy, back| {
            for (dy, &row) in dy.chunks_exact_mut(width.max(1)).zip(&rows) {
                if Some(row) == padding_idx {
                    dy.fill(T::zero());
                }
            }
            back.write(0, |table, accumulate| {
                scatter::add_rows(table, lanes, &rows, &dy, accumulate)
            });
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let table = call.operands[0];
        let (rows, width) = table.dims2()?;
        let stored = if table.dtype() == DType::F32 { DType::F32 } else { call.compute };
        let ids = embedding::Indices::new("embedding", self.ids, table)?;
        let y = embedding::look_up(&copy::dense(table, stored)?, &ids, call.compute)?;
        let padding_idx = self.padding_idx;
        Recording::of(call.operands).finish_on_cuda(call, y, &self.shape[..], move |dy, back| {
            back.give(0, || {
                let gradient = embedding::table_gradient(dy.peek(), &ids, rows, width)?;
                if let Some(row) = padding_idx {
                    gradient.narrow(0, row, 1)?.zero_set()?;
                }
                Ok(gradient)
            })
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let ids = self.row_tensor(inputs[0])?;
        let mut rows = inputs[0].contiguous()?.index_select(&ids, 0)?;
        if let Some(padding) = self.padding_idx {
            rows = without_gradient_at(padding, &ids, &rows)?;
        }
        rows.reshape(&self.shape[..])
    }
}

/// The `rows` of these `ids`, of which those of the `padding` are constants.
pub(crate) fn without_gradient_at(padding: usize, ids: &Tensor, rows: &Tensor) -> Result<Tensor> {
    let is_padding = ids.eq(padding as u32)?.unsqueeze(1)?.broadcast_as(rows.shape())?;
    is_padding.where_cond(&rows.detach(), rows)
}
