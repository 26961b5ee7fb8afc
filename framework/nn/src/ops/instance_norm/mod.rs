//! Instance norm, by the kernel that suits the order of the axes.

#[cfg(test)]
mod tests;

use super::channel_norm::OverGroups;
use super::image::Image;
use super::row_norm::ScaledRows;
use super::{mean, reshape, var};
use crate::ops::prelude::*;
use crate::runtime::precision;

const NAME: &str = "instance_norm";

/// Normalises each channel of each sample of (batch, channels, ...), then scales and shifts each channel.
pub fn instance_norm(
    x: &Tensor,
    weight_and_bias: Option<(&Tensor, &Tensor)>,
    eps: f64,
) -> Result<Tensor> {
    normalise(x.into(), weight_and_bias, eps)?.into_channels_first()
}

pub(crate) fn normalise(
    x: Image,
    weight_and_bias: Option<(&Tensor, &Tensor)>,
    eps: f64,
) -> Result<Image> {
    let dims = x.dims();
    let pixels: usize = dims.iter().skip(2).product();
    if pixels < 2 || dims[1] == 0 {
        bail!(
            "{NAME}: input {dims:?} is not (batch, channels, ...) with at least two values in each channel of a \
             sample, which a variance needs; use a larger input, or a group norm"
        )
    }
    if !(0.0..).contains(&eps) {
        bail!("{NAME}: eps must be at least 0, got {eps}")
    }
    let channels = dims[1];
    let (weight, bias) = weight_and_bias.unzip();
    driver::check_vector(NAME, "weight", weight, channels, &dims)?;
    driver::check_vector(NAME, "bias", bias, channels, &dims)?;
    let parameters = weight.into_iter().chain(bias);
    match x {
        Image::ChannelsFirst(x) if !x.device().is_cuda() => {
            let op = ScaledRows::standardising(channels, pixels, eps);
            driver::run(NAME, op, [&x].into_iter().chain(parameters)).map(Image::ChannelsFirst)
        }
        x => x.run(NAME, OverGroups { channels, size: 1, eps }, parameters),
    }
}

/// For each channel, the mean and the unbiased variance of a sample, both averaged over the batch.
pub(crate) fn mean_statistics(x: &Image) -> Result<[Tensor; 2]> {
    let (dims, values) = (x.dims(), widen(&x.tensor().detach())?);
    let (values, axis) = match x {
        Image::ChannelsFirst(_) => (reshape(&values, (dims[0], dims[1], ()))?, 2),
        Image::ChannelsLast(_) => (reshape(&values, (dims[0], (), dims[1]))?, 1),
    };
    let over_batch = |statistic: Tensor| Ok::<_, candle_core::Error>(mean(&statistic, 0)?.detach());
    precision::full(|| Ok([over_batch(mean(&values, axis)?)?, over_batch(var(&values, axis)?)?]))
}
