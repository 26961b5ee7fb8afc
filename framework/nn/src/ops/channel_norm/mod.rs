//! Batch norm and group norm, which scale and shift each channel of an image.

mod channel_map;
mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use candle_core::{Error, Var};

use super::image::with_channels_first;
use super::max_pool::MaxPooling;
use super::relu;
use super::row_norm::standardise;
use crate::ops::prelude::*;

const X: usize = 0;
const GAIN: usize = 1;
const SHIFT: usize = 2;

/// A batch norm, with the ReLU and the max pooling that often follow it.
pub(crate) struct OverBatch {
    pub running_mean: Var,
    pub running_var: Var,
    /// Whether it goes by the batch's statistics, or else by the running ones.
    pub train: bool,
    /// The share that the batch is to have in the running statistics, if they are to move.
    pub momentum: Option<f64>,
    pub eps: f64,
    pub remove_mean: bool,
    /// Values per channel.
    pub count: usize,
    pub relu: bool,
    pub pool: Option<MaxPooling>,
}

/// The mean and the standard deviation of each channel.
type Given = [Tensor; 2];

/// Gives `factor` times a `batch`'s statistic the share `momentum` in the `running` one.
pub(crate) fn blend(running: &Var, batch: &Tensor, momentum: f64, factor: f64) -> Result<()> {
    let kept = (running.detach().to_dtype(batch.dtype())? * (1. - momentum))?;
    running.set(&(kept + (batch.detach() * (momentum * factor))?)?.to_dtype(running.dtype())?)
}

impl OverBatch {
    /// Moves the running statistics towards a batch's mean and biased variance.
    fn track(&self, mean: &Tensor, variance: &Tensor) -> Result<()> {
        let Some(momentum) = self.momentum else { return Ok(()) };
        if self.remove_mean {
            blend(&self.running_mean, mean, momentum, 1.)?;
        }
        blend(&self.running_var, variance, momentum, self.count as f64 / (self.count - 1) as f64)
    }

    /// The composed form, by the `given` statistics or else by the batch's, which are shown to `track`.
    fn normalise(
        &self,
        inputs: &[&Tensor],
        given: Option<Given>,
        track: impl FnOnce(&Tensor, &Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        let channels = self.running_mean.elem_count();
        let column = |vector: &Tensor| vector.to_dtype(inputs[X].dtype())?.reshape((channels, 1));
        let y = with_channels_first(inputs[X], |x| {
            let by_channel = x.transpose(0, 1)?;
            let rows = by_channel.reshape((channels, self.count))?;
            let mut y = if let Some([mean, std]) = given {
                rows.broadcast_sub(&column(&mean)?)?.broadcast_div(&column(&std)?)?
            } else {
                let mean = rows.mean_keepdim(1)?;
                let centred = if self.remove_mean { rows.broadcast_sub(&mean)? } else { rows };
                let variance = centred.sqr()?.mean_keepdim(1)?;
                track(&mean.flatten_all()?, &variance.flatten_all()?)?;
                centred.broadcast_div(&(variance + self.eps)?.sqrt()?)?
            };
            if let [_, gain, shift] = inputs {
                y = y.broadcast_mul(&column(gain)?)?.broadcast_add(&column(shift)?)?;
            }
            let y = y.reshape(by_channel.shape())?.transpose(0, 1)?.contiguous()?;
            if self.relu { relu(&y) } else { Ok(y) }
        })?;
        self.pool.as_ref().map_or(Ok(y.clone()), |pool| pool.composed(&[&y]))
    }

    /// By the statistics that the kernel `used`, since the running ones may have moved since.
    fn differentiate(&self, used: Given, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        back.differentiate(dy, |inputs| {
            self.normalise(inputs, (!self.train).then_some(used), |_, _| Ok(()))
        })
    }
}

impl Op for OverBatch {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let running = || {
            let variance = self.running_var.detach().to_dtype(inputs[X].dtype())?;
            Ok::<_, Error>([self.running_mean.detach().copy()?, (variance + self.eps)?.sqrt()?])
        };
        let given = (!self.train).then(running).transpose()?;
        self.normalise(inputs, given, |mean, variance| self.track(mean, variance))
    }

    fn shape(&self, inputs: &[&Tensor]) -> Shape {
        self.pool.as_ref().map_or_else(|| inputs[X].shape().clone(), |pool| pool.shape(inputs))
    }
}

/// A group norm, with or without its gain and shift.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OverGroups {
    pub channels: usize,
    /// Channels per group.
    pub size: usize,
    pub eps: f64,
}

impl Op for OverGroups {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        with_channels_first(inputs[X], |x| {
            let (batch, pixels) = (x.dim(0)?, x.dims()[2..].iter().product::<usize>());
            let by_group = x.reshape((batch, self.channels / self.size, self.size * pixels))?;
            let y =
                standardise(&by_group, true, self.eps)?.reshape((batch, self.channels, pixels))?;
            let [_, gain, shift] = inputs else { return y.reshape(x.shape()) };
            y.broadcast_mul(&gain.unsqueeze(1)?)?
                .broadcast_add(&shift.unsqueeze(1)?)?
                .reshape(x.shape())
        })
    }

    fn keeps(&self, input: usize, _: &Wanted) -> bool {
        input != SHIFT
    }
}
