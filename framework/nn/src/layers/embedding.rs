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

use std::sync::Arc;

use candle_core::{D, DType, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use super::linear::Linear;
use super::linear::adapter::Adapter;
use super::linear::rows::TrainedRows;
use crate::backend::formats;
use crate::ops::embedding::{Lookup, without_gradient_at};
use crate::ops::{self, driver};
use crate::params::adapters::{self, Additions};
use crate::params::{Layout, Request, ties};

/// Looks up a row for each id. Ids have any shape and any integer type.
#[derive(Clone, Debug)]
pub struct Embedding {
    embeddings: Tensor,
    hidden_size: usize,
    padding_idx: Option<usize>,
    /// The type of the result, if the table is frozen in a narrower one.
    widened_to: Option<DType>,
    adapter: Option<Arc<Adapter>>,
    /// Whether a tied head has the adapter too.
    is_adapter_tied: bool,
    trained_rows: Option<Arc<TrainedRows>>,
}

impl Embedding {
    /// A layer with a table of (ids, `hidden_size`).
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        ties::note_table(&embeddings);
        let widened_to = formats::is_quantized(&embeddings).then_some(DType::F32);
        Self {
            embeddings,
            hidden_size,
            padding_idx: None,
            widened_to,
            adapter: None,
            is_adapter_tied: false,
            trained_rows: None,
        }
    }

    /// Gives this id's row no gradient. [`embedding_with_padding`] also starts it at zero.
    pub fn padding_idx(self, id: Option<usize>) -> Self {
        Self { padding_idx: id, ..self }
    }

    /// The table, without any adapter or trained rows. Asking for it while the model is built counts as tying it to
    /// something else, so those are then never merged.
    pub fn embeddings(&self) -> &Tensor {
        ties::note_handle(&self.embeddings);
        &self.embeddings
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// The output layer that is tied to it. As in PEFT, that shares any trained rows, and the adapter only with
    /// [`ensure_weight_tying`](crate::lora::Adapters::ensure_weight_tying).
    pub fn tied_head(&self, bias: Option<Tensor>) -> Linear {
        if self.adapter.is_some() && !self.is_adapter_tied {
            ties::note_handle(&self.embeddings);
        }
        let adapter = self.adapter.as_deref().filter(|_| self.is_adapter_tied);
        Linear::tied(self.embeddings.clone(), bias, adapter, self.trained_rows.clone())
    }

    /// What the trained `rows` add to those that the table has for these `ids`.
    fn change_by(&self, rows: &TrainedRows, ids: &Tensor) -> Result<Tensor> {
        let mut difference = rows.difference(&self.embeddings)?;
        if let Some(padding) = self.padding_idx {
            difference = without_gradient_at(padding, &rows.ids, &difference)?;
        }
        let ids = ids.to_device(rows.ids.device())?.to_dtype(DType::U32)?;
        let one_hot = ids.unsqueeze(D::Minus1)?.broadcast_eq(&rows.ids)?;
        one_hot.to_dtype(difference.dtype())?.apply(&Linear::transposed(difference, None))
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let table = formats::shape_of(&self.embeddings);
        let table = table.dims();
        let width = self.hidden_size;
        if table.len() != 2 || table[1] != width {
            bail!("embedding: the table {table:?} for ids {:?} is not (ids, {width})", ids.dims())
        }
        let padding_idx = self.padding_idx;
        if padding_idx.is_some_and(|id| id >= table[0]) {
            bail!("embedding: the padding id {padding_idx:?} is outside the table {table:?}")
        }
        let lookup = Lookup { ids: ids.clone(), padding_idx };
        let mut y = match self.widened_to {
            Some(dtype) => lookup.widened(&self.embeddings, dtype)?,
            None => driver::run("embedding", lookup, [&self.embeddings])?,
        };
        if let Some(rows) = self.trained_rows.as_deref().map_or(Ok(None), TrainedRows::in_effect)? {
            y = ops::add(&y, &self.change_by(&rows, ids)?)?;
        }
        let Some(adapter) = self.adapter.as_deref().map_or(Ok(None), Adapter::in_effect)? else {
            return Ok(y);
        };
        let down = adapter.down_weight();
        let down = Self::new(down.clone(), down.dim(1)?).padding_idx(padding_idx);
        adapter.add_lifted(&y, ids.apply(&down)?)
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
    let Additions { adapter, trained_rows, is_adapter_tied } = adapters::additions_for(vb.prefix());
    let adapter = adapter
        .map(|config| Adapter::with_layout(Layout::Embedding, (in_size, out_size), config, &vb));
    let trained_rows = trained_rows.map(|ids| TrainedRows::new(&table, &ids, &vb));
    Ok(Embedding {
        widened_to,
        adapter: adapter.transpose()?.map(Arc::new),
        is_adapter_tied,
        trained_rows: trained_rows.transpose()?.map(Arc::new),
        ..Embedding::new(table, out_size)
    })
}
