//! An update on CUDA, with a few launches for all the parameters of a device.

use super::in_place::Job;
use super::storage::Storage;
use super::with_tensors::gradient_for;
use crate::Result;
use crate::nn::Gradients;
use crate::nn::internal::device::{self, Trained};
use crate::nn::internal::flat::Norm;

/// Makes those of the `jobs` whose rule has a kernel, unless the gradient's `norm` is not finite.
pub(super) fn update(
    jobs: &[Job],
    sets: &[Gradients],
    norm: Option<&Norm>,
    storage: &Storage,
) -> Result<()> {
    let format = storage.weight_rounding.map(|rounding| rounding.format);
    for local in 0..jobs.first().map_or(0, |first| first.slot.parts.len()) {
        let mut trained = Vec::new();
        for job in jobs {
            let Some(rule) = job.rule.fused_rule(&job.step) else { continue };
            let part = &job.slot.parts[local];
            trained.push(Trained {
                rule,
                weights: part.weights.clone(),
                gradient: gradient_for(part, local, sets, job.position)?,
                state: part.state.clone(),
            });
        }
        device::optimize(&trained, norm.and_then(Norm::on_cuda), format)?;
    }
    Ok(())
}
