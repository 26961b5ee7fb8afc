//! Choosing tokens from a batch of sequences.

use candle_core::{Device, Result, Tensor, bail};

use crate::axes::reshape;
use crate::data::to_indices;
use crate::lookup::Lookup;
use crate::{memory, op};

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
    let lookup = Lookup { ids: &rows, padding_idx: None, shape: vec![batch, count, width] };
    memory::check_result("pick_tokens", &lookup.shape, x)?;
    op::run("embedding", &lookup, [&reshape(x, (batch * tokens, width))?])
}
