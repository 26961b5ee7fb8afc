//! The norms on the CPU.
//!
//! A batch norm is monotonic in each channel, so its pooling picks the winners first. The norm and the ReLU then
//! touch only those, and the full-size image is read twice in the forward pass and once in the backward pass.

use candle_core::Error;

use super::channel_map::{ChannelMap, per_channel, statistics};
use super::{GAIN, OverBatch, OverGroups, SHIFT, X};
use crate::backend::host::to_f64;
use crate::ops::max_pool::cpu::Winners;
use crate::ops::prelude::cpu::*;

/// What normalises a batch or a sample.
pub(crate) struct Normalisation<T> {
    map: ChannelMap<T>,
    inverse_std: Vec<f64>,
}

impl<T: Real> Normalisation<T> {
    fn new(mean: &[f64], variance: &[f64], eps: f64, [gain, shift]: &[Vec<f64>; 2]) -> Self {
        let inverse_std: Vec<_> = variance.iter().map(|v| 1. / (v + eps).sqrt()).collect();
        Self { map: ChannelMap::normalising(mean, &inverse_std, gain, shift), inverse_std }
    }
}

fn gain_and_shift<E: Element>(call: &Call<Cpu<E>>, channels: usize) -> Result<[Vec<f64>; 2]> {
    let read = |input, absent| {
        let values = call.read_optional(input)?;
        Ok::<_, Error>(values.map_or(vec![absent; channels], |values| in_f64(&values)))
    };
    Ok([read(GAIN, 1.)?, read(SHIFT, 0.)?])
}

fn in_f64<T: Real>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| value.to_f64()).collect()
}

/// The winners' values before the norm, and their places.
type Pooled<T> = (Vec<T>, Winners<T>);

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for OverBatch {
    type Saved = (Normalisation<T>, Option<Pooled<T>>);

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Self::Saved)> {
        let x = &*call.read(X)?;
        let [mean, variance] = self.mean_and_variance(x)?;
        let affine @ [gain, _] = &gain_and_shift(call, mean.len())?;
        let norm = Normalisation::new(&mean, &variance, self.eps, affine);
        let pooled = self.pool.as_ref().map(|pool| {
            let signs =
                per_channel(gain.len(), |c| if gain[c] == 0. { 0. } else { gain[c].signum() });
            pool.pick_winners(x, &signs)
        });
        let y = match &pooled {
            Some((values, _)) => norm.map.apply(values, self.relu),
            None => norm.map.apply(x, self.relu),
        };
        Ok((y, (norm, pooled)))
    }

    fn backward(
        &self,
        (norm, pooled): &Self::Saved,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let Self { train, count, relu, remove_mean, .. } = *self;
        let Normalisation { map, inverse_std } = norm;
        let channels = inverse_std.len();
        let x = &*back.read(X)?;
        let mut dy = dy.into_vec::<T>()?;
        let [sum, moment] = match pooled {
            Some((values, _)) => map.gradient_sums(values, &dy, relu),
            None => map.gradient_sums(x, &dy, relu),
        };
        back.give(SHIFT, || per_channel(channels, |c| sum[c]))?;
        back.give(GAIN, || per_channel(channels, |c| moment[c] * inverse_std[c]))?;
        back.give(X, || {
            // Every element moves the batch's mean and variance, whether or not it won.
            let share = |c: usize| -map.scale[c].to_f64() / count as f64;
            let through_statistics = train.then(|| ChannelMap {
                mean: map.mean.clone(),
                scale: per_channel(channels, |c| share(c) * moment[c] * inverse_std[c].powi(2)),
                shift: per_channel(channels, |c| if remove_mean { share(c) * sum[c] } else { 0. }),
            });
            let Some((values, winners)) = pooled else {
                map.backward(x, &mut dy, relu, through_statistics.as_ref());
                return dy;
            };
            map.backward(values, &mut dy, relu, None);
            winners.backward(&dy, |dx, offset| match &through_statistics {
                Some(statistics) => statistics.apply_serial(&x[offset..], dx, false),
                None => dx.fill(T::zero()),
            })
        })
    }

    fn second_order_from(
        &self,
        (norm, _): &Self::Saved,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        let mean = Tensor::new(&norm.map.mean[..], &Device::Cpu)?;
        let std = Tensor::new(&norm.inverse_std[..], &Device::Cpu)?.recip()?;
        self.differentiate([mean, std], dy, back)
    }

    fn footprint(&self, (_, pooled): &Self::Saved) -> Footprint {
        let bytes = |(values, winners): &Pooled<T>| size_of_val(&values[..]) + winners.bytes();
        Footprint { saved_bytes: pooled.as_ref().map_or(0, bytes), ..Footprint::default() }
    }
}

impl OverBatch {
    fn mean_and_variance<T: Real>(&self, x: &[impl Element<Sum = T>]) -> Result<[Vec<f64>; 2]> {
        if !self.train {
            return Ok([to_f64(&self.running_mean)?, to_f64(&self.running_var)?]);
        }
        let [mut mean, mut variance] = statistics(x, self.running_mean.elem_count());
        if !self.remove_mean {
            for (v, m) in variance.iter_mut().zip(&mut mean) {
                *v += std::mem::take(m).powi(2);
            }
        }
        let as_tensor = |values: &[f64]| Tensor::new(values, &Device::Cpu);
        self.track(&as_tensor(&mean)?, &as_tensor(&variance)?)?;
        Ok([mean, variance])
    }
}

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for OverGroups {
    /// For each sample.
    type Saved = Vec<Normalisation<T>>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Self::Saved)> {
        let x = call.read(X)?;
        let affine = gain_and_shift(call, self.channels)?;
        let sample_len = call.inputs[X].dims()[1..].iter().product();
        let mut y = unfilled(x.len());
        let samples =
            parallel::map_parts(x.chunks(sample_len).zip(y.chunks_mut(sample_len)), |(x, y)| {
                let [means, variances] = statistics(x, self.channels);
                let mean = self.group_means(|c| means[c]);
                let variance = self.group_means(|c| variances[c] + (means[c] - mean[c]).powi(2));
                let norm = Normalisation::new(&mean, &variance, self.eps, &affine);
                norm.map.apply_serial(x, y, false);
                norm
            });
        Ok((y, samples))
    }

    fn backward(
        &self,
        samples: &Self::Saved,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let channels = self.channels;
        let (x, gain) = (back.read(X)?, back.optional(GAIN).map(to_f64).transpose()?);
        let gain = gain.unwrap_or_else(|| vec![1.; channels]);
        let sample_len: usize = back.shape(X).dims()[1..].iter().product();
        let pixels = (sample_len / channels) as f64;
        let mut dy = dy.into_vec::<T>()?;
        let parts = x.chunks(sample_len).zip(dy.chunks_mut(sample_len)).zip(samples);
        let sums = parallel::map_parts(parts, |((x, dy), Normalisation { map, inverse_std })| {
            let [sum, moment] = map.gradient_sums(x, dy, false);
            let scale = |c: usize| -gain[c] * inverse_std[c] / pixels;
            let slope = self.group_means(|c| scale(c) * moment[c] * inverse_std[c].powi(2));
            let offset = self.group_means(|c| scale(c) * sum[c]);
            let through_statistics = ChannelMap {
                mean: map.mean.clone(),
                scale: per_channel(channels, |c| slope[c]),
                shift: per_channel(channels, |c| offset[c]),
            };
            map.backward(x, dy, false, Some(&through_statistics));
            (sum, moment, inverse_std)
        });
        back.give(SHIFT, || per_channel(channels, |c| sums.iter().map(|(sum, ..)| sum[c]).sum()))?;
        let d_gain = |c: usize| sums.iter().map(|(_, moment, by)| moment[c] * by[c]).sum();
        back.give(GAIN, || per_channel(channels, d_gain))?;
        back.give(X, || dy)
    }
}

impl OverGroups {
    /// For each channel, the mean of `value` over the channels of its group.
    fn group_means(&self, value: impl Fn(usize) -> f64) -> Vec<f64> {
        let mean =
            |first: usize| (first..first + self.size).map(&value).sum::<f64>() / self.size as f64;
        let means = (0..self.channels).step_by(self.size).map(mean);
        means.flat_map(|mean| std::iter::repeat_n(mean, self.size)).collect()
    }
}
