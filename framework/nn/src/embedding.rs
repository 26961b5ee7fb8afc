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

use crate::cuda::{self, copy, embedding};
use crate::data::{Data, to_indices};
use crate::graph::{CudaCall, Operands, Recording, record};
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::scatter::{self, Lanes};
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::narrow;
use crate::op::{self, Casting, Op};
use crate::params::Request;
use crate::ties;

/// Looks up a row for each id. Ids have any shape and any integer type.
#[derive(Clone, Debug)]
pub struct Embedding {
    embeddings: Tensor,
    hidden_size: usize,
    padding_idx: Option<usize>,
    /// The type of the result, if the table is frozen in a narrower one.
    widened_to: Option<DType>,
}

impl Embedding {
    /// A layer with a table of (ids, `hidden_size`).
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        let widened_to = narrow::is_quantized(&embeddings).then_some(DType::F32);
        Self { embeddings, hidden_size, padding_idx: None, widened_to }
    }

    /// Gives this id's row no gradient. [`embedding_with_padding`] also starts it at zero.
    pub fn padding_idx(self, id: Option<usize>) -> Self {
        Self { padding_idx: id, ..self }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        ties::note_handle(&self.embeddings);
        &self.embeddings
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let table = narrow::shape_of(&self.embeddings);
        let table = table.dims();
        let width = self.hidden_size;
        if table.len() != 2 || table[1] != width {
            bail!("embedding: the table {table:?} for ids {:?} is not (ids, {width})", ids.dims())
        }
        crate::memory::check_result(
            "embedding",
            &[ids.dims(), &[width]].concat(),
            &self.embeddings,
        )?;
        let padding_idx = self.padding_idx;
        if padding_idx.is_some_and(|id| id >= table[0]) {
            bail!("embedding: the padding id {padding_idx:?} is outside the table {table:?}")
        }
        let lookup = Lookup { ids, padding_idx, shape: [ids.dims(), &[width]].concat() };
        match self.widened_to {
            Some(dtype) => lookup.widened(&self.embeddings, dtype),
            None => op::run("embedding", &lookup, [&self.embeddings]),
        }
    }
}

/// An embedding of `in_size` ids, drawn from the standard normal distribution.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    embedding_with(in_size, out_size, Init::Randn { mean: 0., stdev: 1. }, vb)
}

/// PyTorch's `Embedding(padding_idx=...)`: that id's row gets no gradient, and is zeros unless it is loaded.
pub fn embedding_with_padding(
    in_size: usize,
    out_size: usize,
    padding_idx: usize,
    vb: VarBuilder,
) -> Result<Embedding> {
    if padding_idx >= in_size {
        bail!("embedding: the padding id {padding_idx} is outside the {in_size} ids")
    }
    let is_loaded = vb.contains_tensor("weight");
    let layer = embedding(in_size, out_size, vb)?;
    if !is_loaded {
        layer.embeddings.detach().narrow(0, padding_idx, 1)?.zero_set()?;
    }
    Ok(layer.padding_idx(Some(padding_idx)))
}

/// [`embedding`] with other initial values.
pub fn embedding_with(
    in_size: usize,
    out_size: usize,
    init: Init,
    vb: VarBuilder,
) -> Result<Embedding> {
    let get = || vb.get_with_hints((in_size, out_size), "weight", init);
    let table = Request::EmbeddingTable.make(get)?;
    let widened_to = Some(vb.dtype()).filter(|&dtype| dtype != table.dtype());
    Ok(Embedding { widened_to, ..Embedding::new(table, out_size) })
}

struct Lookup<'a> {
    ids: &'a Tensor,
    padding_idx: Option<usize>,
    shape: Vec<usize>,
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
    fn widened(&self, table: &Tensor, dtype: DType) -> Result<Tensor> {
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
            let is_padding = ids.eq(padding as u32)?.unsqueeze(1)?.broadcast_as(rows.shape())?;
            rows = is_padding.where_cond(&rows.detach(), &rows)?;
        }
        rows.reshape(&self.shape[..])
    }
}
