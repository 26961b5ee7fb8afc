//! What optimizers work with on devices other than the CPU.

use candle_core::{Device, Tensor};

use super::Shard;
use crate::{Result, metrics};

/// A [`Shard`] as flat f32 tensors on one device. An optimizer replaces them with new ones.
#[derive(Debug)]
#[non_exhaustive]
pub struct TensorShard {
    /// The weights.
    pub weights: Tensor,
    /// The reduced and clipped gradient.
    pub gradient: Tensor,
    /// In the order of [`Optimizer::state_names`](super::Optimizer::state_names).
    pub state: Vec<Tensor>,
}

impl TensorShard {
    /// Copies the tensors to the CPU for `update`, and back.
    pub(super) fn through_host<R>(&mut self, update: impl FnOnce(&mut Shard) -> R) -> Result<R> {
        let mut weights = self.weights.to_vec1()?;
        let mut gradient = self.gradient.to_vec1()?;
        let mut state = self.state.iter().map(Tensor::to_vec1).collect::<Result<Vec<_>, _>>()?;
        let result = update(&mut Shard {
            weights: &mut weights,
            gradient: &mut gradient,
            state: state.iter_mut().map(Vec::as_mut_slice).collect(),
        });
        let device = self.weights.device().clone();
        let upload = |values: Vec<f32>| Tensor::new(values, &Device::Cpu)?.to_device(&device);
        self.weights = upload(weights)?;
        self.gradient = upload(gradient)?;
        self.state = state.into_iter().map(upload).collect::<Result<_, _>>()?;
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
