//! An update on CUDA, with a few launches for all the parameters of a device.

use candle_core::Device;

use super::in_place::Job;
use super::storage::Storage;
use crate::Result;
use crate::nn::Gradients;
use crate::nn::internal::device::{Norm, Trained};
use crate::nn::internal::{device, gradients};

/// Makes those of the `jobs` whose rule has a kernel, unless the gradient's `norm` is not finite.
pub(super) fn update(
    jobs: &[Job],
    gradients: &mut Gradients,
    norm: Option<&Norm>,
    storage: &Storage,
) -> Result<()> {
    let Some(first) = jobs.first() else { return Ok(()) };
    let devices: Vec<Device> =
        first.slot.copies.iter().map(|copy| copy.weights.device().clone()).collect();
    // All copies are under way before any device is kept busy with its own update.
    let by_copy = devices
        .iter()
        .map(|device| gradients::reduced_on(gradients, device))
        .collect::<Result<Vec<_>, _>>()?;
    for (copy, gradients) in by_copy.iter().enumerate() {
        let mut trained = Vec::new();
        for job in jobs {
            let Some(rule) = job.rule.fused_rule(&job.step) else { continue };
            let gradient = gradients[job.position].as_ref().expect("a job has a gradient");
            let own = &job.slot.copies[copy];
            for part in &own.parts {
                trained.push(Trained {
                    rule,
                    weights: part.slice(&own.weights)?,
                    gradient: part.slice(gradient)?,
                    state: part.state.clone(),
                });
            }
        }
        device::optimize(&trained, norm, storage.weight_rounding.map(|rounding| rounding.format))?;
    }
    Ok(())
}
