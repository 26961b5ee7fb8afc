//! Batch norm with the ReLU and the max pooling that often follow it.
//!
//! The norm is monotonic in each channel, so on the CPU the pooling picks its winners first. The norm and
//! the ReLU then touch only those, and the full-size image is read twice in the forward pass and
//! once in the backward pass.

use candle_core::{DType, Device, Result, Tensor, Var};

use super::BatchNorm;
use crate::cuda::channels::{ChannelNorm, Moments, Normalised, Statistics};
use crate::cuda::pooling::max_pool;
use crate::data::{Data, to_f64};
use crate::graph::{CudaBackward, CudaCall, Operands, Recording, record};
use crate::kernels::batch_norm::{ChannelMap, per_channel, statistics};
use crate::kernels::max_pool::MaxPooling;
use crate::kernels::simd::Real;
use crate::op::Op;
use crate::storage::share_storage;
use crate::survey;

pub(super) struct Norm<'a> {
    pub layer: &'a BatchNorm,
    pub train: bool,
    /// Values per channel.
    pub count: usize,
    pub relu: bool,
    pub pool: Option<MaxPooling>,
}

impl Norm<'_> {
    fn mean_and_variance<T: Real>(&self, x: &[T]) -> Result<[Vec<f64>; 2]> {
        let layer = self.layer;
        if !self.train {
            return Ok([to_f64(&layer.running_mean)?, to_f64(&layer.running_var)?]);
        }
        let [mut mean, mut variance] = statistics(x, layer.running_mean.elem_count());
        if !layer.config.remove_mean {
            for (v, m) in variance.iter_mut().zip(&mut mean) {
                *v += std::mem::take(m).powi(2);
            }
        }
        let as_tensor = |values: &[f64]| Tensor::new(values, &Device::Cpu);
        layer.track(&as_tensor(&mean)?, &as_tensor(&variance)?, self.count)?;
        Ok([mean, variance])
    }
}

impl Op for Norm<'_> {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let &Self { train, count, relu, .. } = self;
        let config = self.layer.config;
        let x = Data::<T>::of(inputs[0])?;
        let [mean, variance] = self.mean_and_variance(&x.read())?;
        let channels = mean.len();
        let inverse_std: Vec<f64> = variance.iter().map(|v| 1. / (v + config.eps).sqrt()).collect();
        let parameter = |input: usize, default| {
            inputs.get(input).map_or(Ok(vec![default; channels]), |t| to_f64(t))
        };
        let gain = parameter(1, 1.)?;
        let shift = parameter(2, 0.)?;
        let map = ChannelMap::<T>::normalising(&mean, &inverse_std, &gain, &shift);
        let pooled = self.pool.as_ref().map(|pool| {
            let signs =
                per_channel(channels, |c| if gain[c] == 0. { 0. } else { gain[c].signum() });
            let (values, winners) = pool.forward(&x.read(), &signs);
            let claim = survey::claim_bytes(size_of_val(&values[..]));
            (values, winners, claim)
        });
        let y = map.apply(pooled.as_ref().map_or(&*x.read(), |(values, ..)| values), relu);
        let shape =
            self.pool.as_ref().map_or(inputs[0].dims().to_vec(), |pool| pool.shape(channels));

        record(inputs, y, shape, move |mut dy, back| {
            let x = x.read();
            let normalised = pooled.as_ref().map_or(&*x, |(values, ..)| values);
            let [sum, moment] = map.gradient_sums(normalised, &dy, relu);
            back.give(2, || per_channel(channels, |c| sum[c]));
            back.give(1, || per_channel(channels, |c| moment[c] * inverse_std[c]));
            back.give(0, || {
                // Every element moves the batch's mean and variance, whether or not it won.
                let share = |c: usize| -map.scale[c].to_f64() / count as f64;
                let through_statistics = train.then(|| ChannelMap {
                    mean: map.mean.clone(),
                    scale: per_channel(channels, |c| share(c) * moment[c] * inverse_std[c].powi(2)),
                    shift: per_channel(channels, |c| {
                        if config.remove_mean { share(c) * sum[c] } else { 0. }
                    }),
                });
                let Some((_, winners, _)) = &pooled else {
                    map.backward(&x, &mut dy, relu, through_statistics.as_ref());
                    return dy;
                };
                map.backward(normalised, &mut dy, relu, None);
                winners.backward(&dy, |dx, offset| match &through_statistics {
                    Some(statistics) => statistics.apply_serial(&x[offset..], dx, false),
                    None => dx.fill(T::zero()),
                })
            });
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let layer = self.layer;
        let x = call.kept(0)?;
        let momentum = layer.momentum_to_track().filter(|_| self.train);
        let norm = ChannelNorm {
            matrices: 1,
            rows: self.count,
            channels: layer.running_mean.elem_count(),
            group_size: 1,
            removes_mean: layer.config.remove_mean,
            has_relu: self.relu,
            eps: layer.config.eps,
            momentum: momentum.unwrap_or(0.),
        };
        let wide = |running: &Var| running.detach().to_device(x.device())?.to_dtype(DType::F32);
        let running =
            Moments { means: wide(&layer.running_mean)?, variances: wide(&layer.running_var)? };
        let statistics = match self.train {
            true => Statistics::Own { running: momentum.map(|_| &running) },
            false => Statistics::Given(&running),
        };
        let (y, normalised) =
            norm.forward(x, call.parameter(1)?, call.parameter(2)?, statistics)?;
        for (own, moved) in
            [(&layer.running_mean, &running.means), (&layer.running_var, &running.variances)]
        {
            // Statistics of another type or device were moved in a copy.
            if momentum.is_some() && !share_storage(own, moved) {
                own.set(&moved.to_dtype(own.dtype())?.to_device(own.device())?)?;
            }
        }
        let (y, winners) = match &self.pool {
            Some(pool) => max_pool(pool, &y).map(|(y, winners)| (y, Some(winners)))?,
            None => (y, None),
        };
        let shape = y.shape().clone();
        Recording::of(call.operands).finish_on_cuda(
            call,
            y,
            shape,
            move |dy, back| match &winners {
                Some(winners) => {
                    give_norm_gradients(&normalised, &winners.backward(dy.peek())?, back)
                }
                None => give_norm_gradients(&normalised, dy.peek(), back),
            },
        )
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let layer = self.layer;
        let channels = x.dim(1)?;
        let column = |vector: &Tensor| vector.to_dtype(x.dtype())?.reshape((channels, 1));
        let by_channel = x.transpose(0, 1)?;
        let rows = by_channel.reshape((channels, self.count))?;
        let (centred, variance) = if self.train {
            let mean = rows.mean_keepdim(1)?;
            let centred = if layer.config.remove_mean { rows.broadcast_sub(&mean)? } else { rows };
            let variance = centred.sqr()?.mean_keepdim(1)?;
            layer.track(&mean.flatten_all()?, &variance.flatten_all()?, self.count)?;
            (centred, variance)
        } else {
            let mean = column(&layer.running_mean.detach())?;
            (rows.broadcast_sub(&mean)?, column(&layer.running_var.detach())?)
        };
        let mut y = centred.broadcast_div(&(variance + layer.config.eps)?.sqrt()?)?;
        if let [_, gain, shift] = inputs {
            y = y.broadcast_mul(&column(gain)?)?.broadcast_add(&column(shift)?)?;
        }
        let y = y.reshape(by_channel.shape())?.transpose(0, 1)?.contiguous()?;
        let y = if self.relu { crate::ops::relu(&y)? } else { y };
        self.pool.as_ref().map_or(Ok(y.clone()), |pool| pool.composed(&[&y]))
    }
}

/// The backward pass on CUDA of a norm whose inputs are an image, a gain and a shift.
pub(crate) fn give_norm_gradients(
    norm: &Normalised,
    dy: &Tensor,
    back: &mut CudaBackward,
) -> Result<()> {
    let sums = norm.gradient_sums(dy)?;
    // The input's comes first, since whoever gets the others may change the sums in place.
    back.give(0, || norm.input_gradient(dy, &sums))?;
    back.give(1, || sums.gain_gradient())?;
    back.give(2, || sums.shift_gradient())
}
