//! Summing, clipping and applying gradients with tensor ops, for devices other than the CPU.

use candle_core::{DType, Device, Tensor};

use super::slot::Slot;
use super::{ClipAlgorithm, Optimizer, Shard, UpdateStep};
use crate::nn::Gradients;
use crate::nn::precision::Rounding;
use crate::{Result, metrics};

/// A [`Shard`] as flat f32 tensors on one device. An optimizer replaces them with new ones.
#[derive(Debug)]
#[non_exhaustive]
pub struct TensorShard {
    /// The weights.
    pub weights: Tensor,
    /// The reduced and clipped gradient.
    pub gradient: Tensor,
    /// In the order of [`Optimizer::state_names`].
    pub state: Vec<Tensor>,
}

impl TensorShard {
    /// Copies the tensors to the CPU for `update`, and back.
    pub(super) fn through_host<R>(&mut self, update: impl FnOnce(&mut Shard) -> R) -> Result<R> {
        let mut tensors: Vec<_> =
            [&mut self.weights, &mut self.gradient].into_iter().chain(&mut self.state).collect();
        let mut values =
            tensors.iter().map(|tensor| tensor.to_vec1()).collect::<Result<Vec<Vec<f32>>, _>>()?;
        let [weights, gradient, state @ ..] = &mut values[..] else {
            unreachable!("there are two at least")
        };
        let result = update(&mut Shard {
            weights,
            gradient,
            state: state.iter_mut().map(Vec::as_mut_slice).collect(),
        });
        for (tensor, values) in tensors.iter_mut().zip(values) {
            **tensor = Tensor::new(values, &Device::Cpu)?.to_device(tensor.device())?;
        }
        Ok(result)
    }

    /// The gradient plus `decay` times the weights.
    pub(super) fn decayed_gradient(&self, decay: f64) -> Result<Tensor> {
        Ok(if decay == 0. {
            self.gradient.clone()
        } else {
            (&self.gradient + (&self.weights * decay)?)?
        })
    }

    pub(super) fn descend(&mut self, direction: &Tensor, lr: f64) -> Result<()> {
        self.weights = (&self.weights - (direction * lr)?)?;
        Ok(())
    }
}

/// Sets `state` to `kept · state + share · value`, and returns it.
pub(super) fn blend(state: &mut Tensor, kept: f64, value: &Tensor, share: f64) -> Result<Tensor> {
    *state = ((&*state * kept)? + (value * share)?)?;
    Ok(state.clone())
}

pub(super) fn sum_of_squares(tensor: &Tensor) -> Result<f64> {
    metrics::scalar("a sum", &tensor.sqr()?.sum_all()?)
}

/// As [`reduce`](super::reduce::reduce). The sums end up on the first replica's device.
pub(super) fn reduce(
    gradients: &mut [Gradients],
    factors: &[f64],
    parameters: std::ops::Range<usize>,
) -> Result<f64> {
    let mut squares = Vec::new();
    for index in parameters {
        let (device, mut sum) = (gradients[0].parameter(index).tensor().device().clone(), None);
        for (set, &factor) in gradients.iter_mut().zip(factors) {
            if let Some(term) = set.tensor(index, &device)? {
                sum = Some(
                    sum.map_or_else(|| &term * factor, |sum: Tensor| sum + (&term * factor)?)?,
                );
            }
        }
        if let Some(sum) = sum {
            squares.push(sum.sqr()?.sum_all()?);
            gradients[0].set(index, &sum)?;
        }
    }
    // One number comes back, since each makes the host wait for the device.
    if squares.is_empty() {
        Ok(0.)
    } else {
        metrics::scalar("a sum", &Tensor::stack(&squares, 0)?.sum_all()?)
    }
}

pub(super) fn clip(
    gradients: &mut Gradients,
    algorithm: ClipAlgorithm,
    limit: f64,
    scale: f64,
) -> Result<()> {
    for index in 0..gradients.len() {
        let device = gradients.parameter(index).tensor().device().clone();
        if let Some(sum) = gradients.tensor(index, &device)? {
            gradients.set(
                index,
                &if algorithm == ClipAlgorithm::Norm {
                    sum * scale
                } else {
                    sum.clamp(-limit, limit)
                }?,
            )?;
        }
    }
    Ok(())
}

/// Updates a slot from the summed `gradient`. `total` adds the other instances' shares to the sums of a sharded one.
pub(super) fn update(
    slot: &mut Slot,
    (optimizer, step): (&dyn Optimizer, UpdateStep),
    gradient: &Tensor,
    rounding: Option<Rounding>,
    total: impl FnOnce([f64; 2]) -> Result<[f64; 2]>,
) -> Result<()> {
    let mut work = Vec::new();
    for owner in &mut slot.copies {
        let weights = owner.weights.detach().flatten_all()?;
        for part in &mut owner.parts {
            let cut = |whole: &Tensor| {
                whole
                    .flatten_all()?
                    .narrow(0, part.range.start, part.range.len())?
                    .to_device(weights.device())
            };
            let mut shard = TensorShard {
                weights: cut(&weights)?.force_contiguous()?,
                gradient: cut(gradient)?,
                state: part.state.clone(),
            };
            let sums = optimizer.update_tensors(&step, &mut shard)?;
            work.push((weights.clone(), part, shard, sums));
        }
    }
    let over_shards =
        work.iter().filter_map(|work| work.3).reduce(|a, b| [a[0] + b[0], a[1] + b[1]]);
    let over_shards = over_shards.filter(|_| slot.is_sharded).map(total).transpose()?;
    for (weights, part, mut shard, sums) in work {
        over_shards
            .or(sums)
            .map_or(Ok(()), |totals| optimizer.finish_tensors(&step, totals, &mut shard))?;
        let format = rounding.map_or(DType::F32, |rounding| rounding.format.dtype());
        weights.slice_set(
            &shard.weights.to_dtype(format)?.to_dtype(DType::F32)?,
            0,
            part.range.start,
        )?;
        part.state = shard.state;
    }
    Ok(())
}
