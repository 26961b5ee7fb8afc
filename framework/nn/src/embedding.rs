//! The embedding layer.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::embedding(100, 8, vb))?;
//! let ids = Tensor::new(&[[7u32, 0, 42]], &Device::Cpu)?;
//! assert_eq!(ids.apply(&layer)?.dims(), [1, 3, 8]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{DType, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use crate::cuda::{copy, embedding};
use crate::data::{Data, to_indices};
use crate::graph::{CudaCall, Operands, Recording, record};
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::scatter::{self, Lanes};
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::op::{self, Casting, Op};

/// Looks up a row for each id. Ids have any shape and any integer type.
#[derive(Clone, Debug)]
pub struct Embedding {
    embeddings: Tensor,
    hidden_size: usize,
}

impl Embedding {
    /// A layer with a table of (ids, `hidden_size`).
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self { embeddings, hidden_size }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        &self.embeddings
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let table = self.embeddings.dims();
        let width = self.hidden_size;
        if table.len() != 2 || table[1] != width {
            bail!("embedding: the table {table:?} for ids {:?} is not (ids, {width})", ids.dims())
        }
        crate::memory::check_result(
            "embedding",
            &[ids.dims(), &[width]].concat(),
            &self.embeddings,
        )?;
        let lookup = Lookup { ids, shape: [ids.dims(), &[width]].concat() };
        op::run("embedding", &lookup, [&self.embeddings])
    }
}

/// An embedding of `in_size` ids, drawn from the standard normal distribution.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let table =
        vb.get_with_hints((in_size, out_size), "weight", Init::Randn { mean: 0., stdev: 1. })?;
    Ok(Embedding::new(table, out_size))
}

struct Lookup<'a> {
    ids: &'a Tensor,
    shape: Vec<usize>,
}

impl Lookup<'_> {
    /// The ids on the host, each a row of the `table`.
    fn rows(&self, table: &Tensor) -> Result<Vec<usize>> {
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
        record(inputs, y, &self.shape[..], move |dy, back| {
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
        Recording::of(call.operands).finish_on_cuda(call, y, &self.shape[..], move |dy, back| {
            back.give(0, || embedding::table_gradient(dy.peek(), &ids, rows, width))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let rows = self.rows(inputs[0])?.into_iter().map(|row| row as u32);
        let rows = Tensor::from_iter(rows, inputs[0].device())?;
        inputs[0].contiguous()?.index_select(&rows, 0)?.reshape(&self.shape[..])
    }
}
