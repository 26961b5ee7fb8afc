//! Training a few rows of a weight that is otherwise frozen: those of some tokens.

use std::collections::BTreeSet;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::backend::host::to_f64;
use crate::params::frozen::{self, shape_of, values_of};
use crate::params::{Request, buffer, init, starting_from};
use crate::runtime::context;

pub(crate) const ROWS: &str = "lora_R";
pub(crate) const IDS: &str = "lora_ids";

/// The `values` that take the place of the rows with these `ids`.
#[derive(Clone, Debug)]
pub(crate) struct TrainedRows {
    /// Of the parameter.
    name: String,
    pub ids: Tensor,
    pub values: Tensor,
}

impl TrainedRows {
    /// They start as those of `weight`, which was made from `vb`.
    pub fn new(weight: &Tensor, ids: &[u32], vb: &VarBuilder) -> Result<Self> {
        let layer = vb.prefix();
        let (rows, width) = shape_of(weight).dims2()?;
        let distinct = BTreeSet::from_iter(ids);
        if distinct.len() != ids.len() || distinct.last().is_none_or(|&&id| id as usize >= rows) {
            bail!(
                "lora: the trainable_token_indices of {layer} must be one or more different ids below {rows}, got {ids:?}"
            )
        }
        // They are saved with the rows, which mean nothing without them.
        let as_floats = Tensor::new(ids, &Device::Cpu)?.to_dtype(DType::F32)?;
        let saved = starting_from(as_floats, || buffer(vb, ids.len(), IDS, init::ZERO))?;
        let saved = ids_in(&saved)?;
        if saved != ids {
            bail!("lora: the rows of {layer} were trained for the tokens {saved:?}, not {ids:?}")
        }
        let ids = Tensor::new(ids, weight.device())?;
        let start = values_of(&weight.detach().index_select(&ids, 0)?, vb.dtype())?;
        let get = || vb.get_with_hints((ids.elem_count(), width), ROWS, init::ZERO);
        let values = frozen::except(|| starting_from(start, || Request::LinearPart.make(get)))?;
        Ok(Self { name: vb.pp(ROWS).prefix(), ids, values })
    }

    /// These, unless the model [runs with others](crate::lora::with_adapters) or with none.
    pub fn in_effect(&self) -> Result<Option<Self>> {
        let Some(others) = context::other_adapters() else { return Ok(Some(self.clone())) };
        let replaced = |values: &Tensor| {
            Ok(Self { values: values.to_dtype(self.values.dtype())?, ..self.clone() })
        };
        others.get(&self.name).map(replaced).transpose()
    }

    /// What must be added to those rows of `weight`.
    pub fn difference(&self, weight: &Tensor) -> Result<Tensor> {
        let rows = weight.index_select(&self.ids, 0)?;
        let dtype = self.values.dtype();
        &self.values - if rows.dtype() == dtype { rows } else { values_of(&rows, dtype)? }
    }
}

/// The ids that a `buffer` holds. An average of weights may have left them a little off.
pub fn ids_in(buffer: &Tensor) -> Result<Vec<u32>> {
    Ok(to_f64(&buffer.detach())?.into_iter().map(|id| id.round() as u32).collect())
}
