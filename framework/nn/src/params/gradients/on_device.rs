//! Reducing and clipping the sums that are on a device. A GPU is not waited for.

use candle_core::{Device, Result, Tensor};

use super::Gradients;
use crate::backend::device::moved;
use crate::backend::flat::{self, Blend, Limit, Norm};

/// Adds the `other` sums to those of `gradients` on `device`, each set times its factor, and empties the other.
pub fn add_on_device(
    (gradients, factor): (&mut Gradients, f64),
    (other, other_factor): (&mut Gradients, f64),
    device: &Device,
) -> Result<()> {
    let mut blends = Vec::new();
    for (sum, term) in gradients.sums_mut().zip(other.sums_mut()) {
        let own = sum.on_device(device)?;
        sum.scale *= factor;
        let share = other_factor * term.scale;
        match (own, term.on_device(device)?) {
            (_, None) => {}
            (None, tensor) => (sum.tensor, sum.scale) = (tensor, share),
            (Some(own), term) => {
                let kept = std::mem::replace(&mut sum.scale, 1.);
                blends.push(Blend { sum: own, kept, term, share });
            }
        }
        term.clear();
    }
    flat::blend_all(&blends)
}

/// Multiplies the sums by `factor` on `device`, and returns their norm. That is NaN if an `earlier` one is.
pub fn rescale_on_device(
    gradients: &mut Gradients,
    factor: f64,
    earlier: Option<&Norm>,
    device: &Device,
) -> Result<Norm> {
    let mut blends = Vec::new();
    for sum in gradients.sums_mut() {
        let tensor = sum.on_device(device)?;
        let kept = factor * std::mem::replace(&mut sum.scale, 1.);
        blends.extend(tensor.map(|tensor| Blend::scale(&tensor, kept)));
    }
    flat::blend_and_measure(&blends, earlier, device)
}

/// Limits a rescaled gradient of this `norm`, on `device`.
pub fn clip_on_device(
    gradients: &mut Gradients,
    limit: Limit,
    norm: &Norm,
    device: &Device,
) -> Result<()> {
    let sums = gradients.sums_mut().filter_map(|sum| sum.on_device(device).transpose());
    limit.apply(&sums.collect::<Result<Vec<_>>>()?, norm)
}

/// The rescaled sum at `position` on `device`. It may share its memory with the set.
pub fn reduced_on(
    gradients: &Gradients,
    position: usize,
    device: &Device,
) -> Result<Option<Tensor>> {
    let sum = gradients.sums[position].lock();
    match &sum.tensor {
        Some(tensor) if sum.scale == 1. => moved(tensor, device).map(Some),
        _ => sum.to_tensor(device),
    }
}
