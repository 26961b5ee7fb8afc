//! Group normalisation.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::group_norm(1, 2, 0., vb))?;
//! let x = Tensor::new(&[[[1f32], [3.]]], &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.to_vec3::<f32>()?, [[[-1.], [1.]]]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::batch_norm::give_norm_gradients;
use crate::cuda::channels::{ChannelNorm, Statistics};
use crate::data::{Data, to_f64};
use crate::graph::{CudaCall, Operands, Recording, record};
use crate::image::Image;
use crate::kernels::batch_norm::{ChannelMap, per_channel, statistics};
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::op::{Op, check_vector};
use crate::{init, layer_norm, parallel};

/// Normalises groups of channels within each sample of (batch, channels, ...), then scales and
/// shifts each channel.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    groups: Groups,
}

#[derive(Clone, Copy, Debug)]
struct Groups {
    channels: usize,
    /// Channels per group.
    size: usize,
    eps: f64,
}

impl GroupNorm {
    /// A layer with the given scale and shift.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        if num_channels == 0 || !num_channels.is_multiple_of(num_groups) {
            bail!("group_norm: {num_channels} channels do not divide into {num_groups} groups")
        }
        Ok(Self {
            weight,
            bias,
            groups: Groups { channels: num_channels, size: num_channels / num_groups, eps },
        })
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let dims = x.dims();
        let channels = self.groups.channels;
        if dims.get(1) != Some(&channels) || dims[1..].contains(&0) {
            bail!(
                "group_norm: input {dims:?} is not (batch, channels, ...) for a weight of [{channels}]"
            )
        }
        check_vector("group_norm", "weight", Some(&self.weight), channels, &dims)?;
        check_vector("group_norm", "bias", Some(&self.bias), channels, &dims)?;
        x.run("group_norm", &self.groups, [&self.weight, &self.bias])
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x.into())?.into_channels_first()
    }
}

/// A group norm.
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let (weight, bias) = init::gain_and_shift(&vb, num_channels)?;
    GroupNorm::new(weight, bias, num_channels, num_groups, eps)
}

impl Groups {
    /// For each channel, the mean of `value` over the channels of its group.
    fn means(&self, value: impl Fn(usize) -> f64) -> Vec<f64> {
        let mean =
            |first: usize| (first..first + self.size).map(&value).sum::<f64>() / self.size as f64;
        (0..self.channels)
            .step_by(self.size)
            .flat_map(|first| std::iter::repeat_n(mean(first), self.size))
            .collect()
    }

    /// What normalises one sample, and each channel's inverse standard deviation.
    fn measure<T: Real>(&self, x: &[T], gain: &[f64], shift: &[f64]) -> (ChannelMap<T>, Vec<f64>) {
        let [means, variances] = statistics(x, self.channels);
        let mean = self.means(|c| means[c]);
        let variance = self.means(|c| variances[c] + (means[c] - mean[c]).powi(2));
        let inverse_std: Vec<f64> = variance.iter().map(|v| 1. / (v + self.eps).sqrt()).collect();
        (ChannelMap::normalising(&mean, &inverse_std, gain, shift), inverse_std)
    }
}

impl Op for Groups {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let groups = *self;
        let channels = self.channels;
        let x = Data::<T>::of(inputs[0])?;
        let gain = to_f64(inputs[1])?;
        let shift = to_f64(inputs[2])?;
        let sample_len: usize = inputs[0].dims()[1..].iter().product();
        let mut y = unfilled(inputs[0].elem_count());
        let samples = parallel::map_parts(
            x.read().chunks(sample_len).zip(y.chunks_mut(sample_len)),
            |(x, y)| {
                let (map, inverse_std) = groups.measure(x, &gain, &shift);
                map.apply_serial(x, y, false);
                (map, inverse_std)
            },
        );
        record(inputs, y, inputs[0].shape(), move |mut dy, back| {
            let x = x.read();
            let pixels = (sample_len / channels) as f64;
            let parts = x.chunks(sample_len).zip(dy.chunks_mut(sample_len)).zip(&samples);
            let sums = parallel::map_parts(parts, |((x, dy), (map, inverse_std))| {
                let [sum, moment] = map.gradient_sums(x, dy, false);
                let scale = |c: usize| -gain[c] * inverse_std[c] / pixels;
                let slope = groups.means(|c| scale(c) * moment[c] * inverse_std[c].powi(2));
                let offset = groups.means(|c| scale(c) * sum[c]);
                let through_statistics = ChannelMap {
                    mean: map.mean.clone(),
                    scale: per_channel(channels, |c| slope[c]),
                    shift: per_channel(channels, |c| offset[c]),
                };
                map.backward(x, dy, false, Some(&through_statistics));
                (sum, moment, inverse_std)
            });
            back.give(2, || per_channel(channels, |c| sums.iter().map(|(sum, ..)| sum[c]).sum()));
            back.give(1, || {
                per_channel(channels, |c| {
                    sums.iter().map(|(_, moment, by)| moment[c] * by[c]).sum()
                })
            });
            back.give(0, || dy);
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let x = call.kept(0)?;
        let norm = ChannelNorm {
            matrices: x.dims()[0],
            rows: x.dims()[1..x.rank() - 1].iter().product(),
            channels: self.channels,
            group_size: self.size,
            removes_mean: true,
            has_relu: false,
            eps: self.eps,
            momentum: 0.,
        };
        let statistics = Statistics::Own { running: None };
        let (y, normalised) =
            norm.forward(x, call.parameter(1)?, call.parameter(2)?, statistics)?;
        Recording::of(call.operands).finish_on_cuda(
            call,
            y,
            call.operands[0].shape(),
            move |dy, back| give_norm_gradients(&normalised, dy.peek(), back),
        )
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let batch = inputs[0].dim(0)?;
        let pixels: usize = x.dims()[2..].iter().product();
        let by_group = x.reshape((batch, self.channels / self.size, self.size * pixels))?;
        let y = layer_norm::standardise(&by_group, true, self.eps)?.reshape((
            batch,
            self.channels,
            pixels,
        ))?;
        let gain = inputs[1].unsqueeze(D::Minus1)?;
        let shift = inputs[2].unsqueeze(D::Minus1)?;
        y.broadcast_mul(&gain)?.broadcast_add(&shift)?.reshape(x.shape())
    }
}
