//! Adding, reducing and clipping gradients on CUDA, without waiting for the device.

use candle_core::{DType, Device, Result, Tensor};

use super::{Gradients, scaled_seed};
use crate::backend::cuda::update::{self, Blend, Norm};
use crate::graph::{Gradient, Seed, Sink, WriteBytes};

/// Adds each gradient to its sum as it arises, so that it is freed at once.
struct Weighted<'a> {
    gradients: &'a Gradients,
    factor: f64,
}

impl Sink for Weighted<'_> {
    fn add(&mut self, position: usize, gradient: Gradient) -> Result<()> {
        self.gradients.sums[position].lock().add_on_cuda(gradient, self.factor)
    }

    fn write_bytes(&mut self, _: usize, _: WriteBytes) -> Result<()> {
        unreachable!("only CPU kernels write bytes, and the parameters are on CUDA")
    }
}

/// A parameter's position, and its sum on a device.
struct Held {
    position: usize,
    tensor: Tensor,
}

impl Gradients {
    /// The weight never reaches the backward pass, whose range it would shift in half precision.
    pub(super) fn add_on_cuda(&self, loss: Tensor, weight: f64, is_borrowed: bool) -> Result<()> {
        let factors = self.factors(weight, &mut self.total_weight.lock());
        if factors.sum != 1. {
            for sum in &self.sums {
                let mut sum = sum.lock();
                if sum.is_filled {
                    let device = sum.parameter.tensor().device().clone();
                    sum.move_to(&device)?;
                }
                sum.scale *= factors.sum;
            }
        }
        let seed =
            if loss.device().is_cuda() && loss.dtype() == DType::F32 && loss.elem_count() == 1 {
                let gradient = Gradient::fresh(update::seed(&loss, self.rule.loss_scale)?);
                Seed { tensor: loss, gradient }
            } else {
                scaled_seed(loss, self.rule.loss_scale)?
            };
        self.add_to(&mut Weighted { gradients: self, factor: factors.gradient }, seed, is_borrowed)
    }

    /// Where the first replica's parameters are.
    fn home(&self) -> Device {
        self.parameters[0].tensor().device().clone()
    }

    /// The sums that exist, without their scales, on `device`. Those from another GPU travel together.
    fn held_on(&mut self, device: &Device) -> Result<Vec<Held>> {
        let mut held = Vec::new();
        for (position, sum) in self.sums_mut().enumerate() {
            if sum.is_filled || sum.tensor.as_ref().is_some_and(|tensor| tensor.device().is_cpu()) {
                sum.move_to(device)?;
            }
            held.extend(sum.tensor.clone().map(|tensor| Held { position, tensor }));
        }
        for alike in
            held.chunk_by_mut(|one, next| one.tensor.device().same_device(next.tensor.device()))
        {
            let tensors: Vec<_> = alike.iter().map(|one| one.tensor.clone()).collect();
            for (one, brought) in alike.iter_mut().zip(update::bring_all(&tensors, device)?) {
                one.tensor = brought;
            }
        }
        Ok(held)
    }
}

/// Whether the parameters are on CUDA, where the functions below apply.
pub fn is_on_cuda(gradients: &Gradients) -> bool {
    gradients.is_on_cuda
}

/// Leaves in the first of the `sets`, on the first replica's device, the sum of all times their
/// `factors`. Its norm is NaN if an `earlier` one was not finite.
pub fn reduce_on_cuda(
    sets: &mut [Gradients],
    factors: &[f64],
    earlier: Option<&Norm>,
) -> Result<Norm> {
    let (first, others) = sets.split_first_mut().expect("there is a set of gradients");
    let home = first.home();
    for Held { position, tensor } in first.held_on(&home)? {
        let sum = first.sums[position].get_mut();
        sum.tensor = Some(tensor);
        sum.scale *= factors[0];
    }
    for (other, factor) in others.iter_mut().zip(&factors[1..]) {
        let mut blends = Vec::new();
        for Held { position, tensor } in other.held_on(&home)? {
            let term = other.sums[position].get_mut();
            let share = factor * std::mem::replace(&mut term.scale, 1.);
            term.tensor = None;
            let sum = first.sums[position].get_mut();
            let Some(own) = sum.tensor.clone() else {
                sum.tensor = Some(tensor);
                sum.scale = share;
                continue;
            };
            let kept = std::mem::replace(&mut sum.scale, 1.);
            blends.push(Blend { sum: own, kept, term: Some(tensor), share });
        }
        update::blend_all(&blends)?;
    }
    let mut blends = Vec::new();
    for sum in first.sums_mut() {
        let kept = std::mem::replace(&mut sum.scale, 1.);
        blends.extend(sum.tensor.clone().map(|sum| Blend { sum, kept, term: None, share: 0. }));
    }
    update::blend_and_measure(&blends, earlier, &home)
}

/// The reduced sums on `device`, by position. They may share memory with this set.
pub fn reduced_on(gradients: &mut Gradients, device: &Device) -> Result<Vec<Option<Tensor>>> {
    let mut tensors = vec![None; gradients.len()];
    for Held { position, tensor } in gradients.held_on(device)? {
        let scale = gradients.sums[position].get_mut().scale;
        tensors[position] = Some(if scale == 1. { tensor } else { tensor.affine(scale, 0.)? });
    }
    Ok(tensors)
}

/// Scales a reduced gradient of this `norm` down to a norm of `limit`, or else clamps its elements.
pub fn clip_on_cuda(
    gradients: &mut Gradients,
    norm: &Norm,
    limit: f64,
    is_by_value: bool,
) -> Result<()> {
    let home = gradients.home();
    let mut tensors = Vec::new();
    for sum in gradients.sums_mut() {
        sum.move_to(&home)?;
        tensors.extend(sum.tensor.clone());
    }
    update::clip(&tensors, norm, limit, is_by_value)
}
