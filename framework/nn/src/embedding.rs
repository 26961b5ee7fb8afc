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

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use crate::data::{Data, to_indices};
use crate::graph::{Operands, record};
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::scatter::{self, Lanes};
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::op::{self, Op};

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
        let row_of = |id: i64| match usize::try_from(id) {
            Ok(row) if row < table[0] => Ok(row),
            _ => bail!("embedding: id {id} among {:?} is outside the table {table:?}", ids.dims()),
        };
        crate::memory::check_result(
            "embedding",
            &[ids.dims(), &[width]].concat(),
            &self.embeddings,
        )?;
        let rows = to_indices("embedding", ids)?.into_iter().map(row_of).collect::<Result<_>>()?;
        op::run(
            "embedding",
            &Lookup { rows, shape: [ids.dims(), &[width]].concat() },
            [&self.embeddings],
        )
    }
}

/// An embedding of `in_size` ids, drawn from the standard normal distribution.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let table =
        vb.get_with_hints((in_size, out_size), "weight", Init::Randn { mean: 0., stdev: 1. })?;
    Ok(Embedding::new(table, out_size))
}

struct Lookup {
    rows: Vec<usize>,
    shape: Vec<usize>,
}

impl Op for Lookup {
    const ONLY_MOVES: bool = true;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let table = Data::<T>::of(inputs[0])?;
        let width = inputs[0].dim(1)?;
        let rows = self.rows.clone();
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

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let rows = Tensor::from_iter(self.rows.iter().map(|&row| row as u32), inputs[0].device())?;
        inputs[0].contiguous()?.index_select(&rows, 0)?.reshape(&self.shape[..])
    }
}
