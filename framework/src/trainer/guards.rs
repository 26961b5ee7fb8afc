//! Checks for the traps that make a model train wrongly without a word.

use candle_core::{DType, Device, Tensor};

use super::builder::Settings;
use super::run::Run;
use super::values::NonFinite;
use crate::data::Batch;
use crate::json::abridged;
use crate::nn::{self, Gradients};
use crate::strategy::Outcome;
use crate::{Error, Result, console};

pub(super) struct Guards {
    allows_unused: bool,
    on_non_finite: NonFinite,
    /// For each optimizer, whether its first update is still to come.
    is_unchecked: Vec<bool>,
    /// The batch norms' running variances before training.
    variances: Vec<(String, Tensor)>,
    is_strict: bool,
    first_shapes: Option<Vec<(DType, Vec<usize>)>>,
}

impl Guards {
    /// A resumed run has passed the checks of the first update before.
    pub fn new(settings: &Settings, run: &Run, is_strict: bool) -> Result<Self> {
        let variances =
            run.store.buffers(0).into_iter().filter(|(name, _)| name.ends_with("running_var"));
        Ok(Self {
            allows_unused: settings.allow_unused_parameters,
            on_non_finite: settings.on_non_finite,
            is_unchecked: vec![run.progress.global_step == 0; run.updaters.len()],
            variances: variances
                .map(|(name, variance)| Ok((name, variance.detach().copy()?)))
                .collect::<Result<_>>()?,
            is_strict,
            first_shapes: None,
        })
    }

    /// Under `strict`, refuses a batch whose shapes differ from the first one's.
    pub fn admit(&mut self, mut batch: Box<dyn Batch>) -> Result<Box<dyn Batch>> {
        if self.is_strict {
            let shapes = crate::data::shapes(&mut *batch);
            let first = self.first_shapes.get_or_insert_with(|| shapes.clone());
            if *first != shapes {
                return Err(Error::Data(format!(
                    "strategy.strict fixed the shapes at {first:?}, but a batch has {shapes:?}; pad to one length, or turn strict off"
                )));
            }
        }
        Ok(batch)
    }

    pub fn check_first_update(&mut self, run: &Run, gradients: &Gradients) -> Result<()> {
        let optimizer = run.update.optimizer_idx;
        if !std::mem::take(&mut self.is_unchecked[optimizer]) {
            return Ok(());
        }
        let sums = run.parameters.iter().enumerate();
        let own = sums.filter(|(index, parameter)| {
            parameter.is_trainable() && run.updaters[optimizer].owns(*index)
        });
        let (trained, unused): (Vec<_>, Vec<_>) = own
            .map(|(index, parameter)| (parameter.name(), gradients.has(index)))
            .partition(|entry| entry.1);
        let [trained, unused] = [trained, unused]
            .map(|entries| entries.into_iter().map(|entry| entry.0).collect::<Vec<_>>());
        if !unused.is_empty() && !self.allows_unused {
            return Err(Error::Training(format!(
                "no gradient reached these trainable parameters: {}. Either the loss does not use them, or something \
                 between them and the loss stops gradients: a `detach`, or candle-nn's LayerNorm, RmsNorm, \
                 softmax_last_dim or rope, which candle_lightning::nn replaces. If that is intended, freeze them or set \
                 trainer.allow_unused_parameters",
                abridged(&unused, ", ")
            )));
        }
        let dead = dead_matrices(run, gradients)?;
        if !dead.is_empty() {
            console::warn(format_args!(
                "these parameters are all zeros, and so is their gradient: {}. If that is not intended: `vb.get` makes zeros \
         where there are no weights, so give an `Init` to `get_with_hints`, or compute a constant without `vb`",
                abridged(&dead, ", ")
            ));
        }
        let idle = self.idle_batch_norms(run, &trained)?;
        if !idle.is_empty() {
            console::warn(format_args!(
                "these batch norms are trained but did not run in training mode, so their statistics will never change: \
                 {}. Call forward_t(x, true) in training_step, or freeze them",
                abridged(&idle, ", ")
            ));
        }
        Ok(())
    }

    fn idle_batch_norms(&self, run: &Run, trained: &[&str]) -> Result<Vec<&str>> {
        let (buffers, mut idle) = (run.store.buffers(0), Vec::new());
        for ((name, before), (_, now)) in self
            .variances
            .iter()
            .zip(buffers.iter().filter(|(name, _)| name.ends_with("running_var")))
        {
            let layer = name.trim_end_matches("running_var");
            let is_unchanged = now
                .detach()
                .eq(before)?
                .flatten_all()?
                .to_vec1::<u8>()?
                .iter()
                .all(|&same| same == 1);
            if is_unchanged && trained.contains(&format!("{layer}weight").as_str()) {
                idle.push(layer.trim_end_matches('.'));
            }
        }
        Ok(idle)
    }

    /// Ends the run, or counts the update as skipped.
    pub fn refuse_non_finite(
        &self,
        run: &mut Run,
        outcomes: &[Outcome],
        gradients: &mut Gradients,
    ) -> Result<()> {
        let bad_loss = outcomes.iter().find_map(|outcome| {
            let (loss, _) = outcome.loss.filter(|(loss, _)| !loss.is_finite())?;
            Some(format!("the loss of batch {} is {loss}", outcome.batch_idx))
        });
        let what = bad_loss.unwrap_or_else(|| {
            let sums = run.parameters.iter().zip(gradients.iter_mut());
            let bad = sums.filter(|(_, sum)| {
                sum.as_ref().is_some_and(|sum| !sum.iter().all(|value| value.is_finite()))
            });
            format!(
                "the gradient of {} is not finite",
                abridged(&bad.map(|(parameter, _)| parameter.name()).collect::<Vec<_>>(), ", ")
            )
        });
        let what =
            format!("{what} in epoch {}, at step {}", run.progress.epoch, run.progress.global_step);
        if self.on_non_finite == NonFinite::Error {
            return Err(Error::Training(format!(
                "{what}; the weights were not changed. Lower the rate or check the data, or set trainer.on_non_finite to skip"
            )));
        }
        run.count_skipped(Some(what))
    }
}

/// Models written for inference get their tensors without an `Init`, since they expect a file to have them.
fn dead_matrices<'a>(run: &'a Run, gradients: &Gradients) -> Result<Vec<&'a str>> {
    let is_zero = |tensor: &Tensor| -> Result<bool> {
        Ok(nn::with_slice(&tensor.detach().to_device(&Device::Cpu)?, |values: &[f32]| {
            values.iter().all(|&value| value == 0.)
        })?)
    };
    let mut dead = Vec::new();
    for (index, parameter) in run.parameters.iter().enumerate() {
        if parameter.tensor().rank() > 1
            && is_zero(parameter.tensor())?
            && let Some(gradient) = gradients.tensor(index, &Device::Cpu)?
            && is_zero(&gradient)?
        {
            dead.push(parameter.name());
        }
    }
    Ok(dead)
}

impl Run {
    /// Warns of the `cause`, less and less often.
    pub(super) fn count_skipped(&mut self, cause: Option<String>) -> Result<()> {
        self.progress.skipped_updates += 1;
        let count = self.progress.skipped_updates;
        if let Some(cause) = cause.filter(|_| count.is_power_of_two()) {
            console::warn(format_args!("{cause}; skipping that update ({count} so far)"));
        }
        self.update.is_logged = true;
        self.log("skipped_updates", count as f64)
    }
}
