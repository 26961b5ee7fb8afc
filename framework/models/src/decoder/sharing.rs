//! Computing only once what the documents of a batch begin with alike, such as the prompt of several answers.
//!
//! A token's hidden state depends on nothing but the tokens up to it. So all layers run on the distinct beginnings, in one row
//! without padding, and only attention spreads them out to the batch's rows.

use std::collections::HashMap;

use candle_lightning::candle::{DType, Device, Result, Tensor};
use candle_lightning::nn::device;

use super::layout::Layout;
use crate::tokens::rows_at;

pub(super) struct Sharing {
    /// The last token of each distinct beginning, as (1, distinct) on the host.
    pub ids: Tensor,
    /// Their positions, as (distinct) on the host.
    pub positions: Tensor,
    /// For each token of the batch, which of those it is. Padding is any.
    of_tokens: Tensor,
    /// For each of those, where in the batch it first occurs.
    firsts: Tensor,
}

impl Sharing {
    /// For a batch of these `ids` and a model on `device`.
    pub fn new(ids: &Tensor, layout: &Layout, device: &Device) -> Result<Self> {
        let all_ids =
            ids.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.flatten_all()?.to_vec1::<i64>()?;
        let (mut distinct, mut positions, mut firsts) = (Vec::new(), Vec::new(), Vec::new());
        let mut of_tokens = vec![0u32; all_ids.len()];
        let (mut known, mut latest) = (HashMap::new(), 0);
        for (index, position) in layout.rows.iter().flatten().enumerate() {
            let Some(position) = *position else { continue };
            let before = (position > 0).then_some(latest);
            latest = *known.entry((before, all_ids[index])).or_insert_with(|| {
                distinct.push(all_ids[index]);
                positions.push(position as u32);
                firsts.push(index as u32);
                distinct.len() as u32 - 1
            });
            of_tokens[index] = latest;
        }
        let host = &Device::Cpu;
        Ok(Self {
            ids: Tensor::new(vec![distinct], host)?,
            positions: Tensor::new(positions, host)?,
            of_tokens: device::moved(&Tensor::from_vec(of_tokens, ids.shape(), host)?, device)?,
            firsts: device::moved(&Tensor::new(vec![firsts], host)?, device)?,
        })
    }

    /// From (1, distinct, width) to (rows, tokens, width).
    pub fn spread(&self, distinct: &Tensor) -> Result<Tensor> {
        rows_at(distinct, &self.of_tokens)
    }

    /// The way back.
    pub fn gather(&self, of_tokens: &Tensor) -> Result<Tensor> {
        rows_at(of_tokens, &self.firsts)
    }
}
