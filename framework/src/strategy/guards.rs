//! Checks for the traps that make a model train wrongly without a word.

use candle_core::{Device, Tensor};

use super::Outcome;
use crate::json::abridged;
use crate::metrics::Number;
use crate::nn::{self, Gradients, ParamStore, Parameter};
use crate::tensors::Tensors;
use crate::{Error, Result, console};

const VARIANCE_SUFFIX: &str = "running_var";

/// What is checked at each optimizer's first update.
pub(super) struct FirstUpdateChecks {
    store: ParamStore,
    allows_unused: bool,
    /// By optimizer.
    is_due: Vec<bool>,
    /// The batch norms' running variances before training.
    first_variances: Tensors,
}

/// A parameter that an optimizer trains.
pub(super) struct Trained<'a> {
    pub parameter: &'a Parameter,
    /// On any replica.
    pub has_gradient: bool,
}

impl FirstUpdateChecks {
    pub fn new(store: &ParamStore, is_due: Vec<bool>, allows_unused: bool) -> Result<Self> {
        let mut first_variances = Tensors::new();
        for (name, buffer) in store.buffers(0) {
            if name.ends_with(VARIANCE_SUFFIX) {
                first_variances.insert(name, buffer.detach().copy()?);
            }
        }
        Ok(Self { store: store.clone(), allows_unused, is_due, first_variances })
    }

    pub fn is_due(&self, optimizer_idx: usize) -> bool {
        self.is_due[optimizer_idx]
    }

    pub fn run(
        &mut self,
        optimizer_idx: usize,
        trained: &[Trained],
        gradients: &Gradients,
    ) -> Result<()> {
        self.is_due[optimizer_idx] = false;
        let unused = trained.iter().filter(|one| !one.has_gradient);
        let unused: Vec<_> = unused.map(|one| one.parameter.name()).collect();
        if !unused.is_empty() && !self.allows_unused {
            return Err(Error::Training(format!(
                "no gradient reached these trainable parameters: {}. Either the loss does not use them, or something \
                 between them and the loss stops gradients: a `detach`, or candle-nn's LayerNorm, RmsNorm, \
                 softmax_last_dim or rope, which candle_lightning::nn replaces. If that is intended, freeze them or set \
                 trainer.allow_unused_parameters",
                abridged(&unused, ", ")
            )));
        }
        let dead = dead_matrices(gradients)?;
        if !dead.is_empty() {
            console::warn_on_first_rank(format_args!(
                "these parameters are all zeros, and so is their gradient: {}. If that is not intended: `vb.get` makes \
                 zeros where there are no weights, so give an `Init` to `get_with_hints`, or compute a constant \
                 without `vb`",
                abridged(&dead, ", ")
            ));
        }
        let tracking = trained.iter().filter(|one| one.has_gradient && one.parameter.train_bn());
        let tracking: Vec<_> = tracking.map(|one| one.parameter.name()).collect();
        let idle = self.idle_batch_norms(&tracking)?;
        if !idle.is_empty() {
            console::warn_on_first_rank(format_args!(
                "these batch norms are trained but did not run in training mode, so their statistics will never change: \
                 {}. Call forward_t(x, true) in training_step, or freeze them",
                abridged(&idle, ", ")
            ));
        }
        Ok(())
    }

    /// The batch norms whose weights are among the `used` parameters, but whose statistics have not moved.
    fn idle_batch_norms(&self, used: &[&str]) -> Result<Vec<String>> {
        let mut idle = Vec::new();
        for (name, variance) in self.store.buffers(0) {
            let Some(first) = self.first_variances.get(&name) else { continue };
            let prefix = name.trim_end_matches(VARIANCE_SUFFIX);
            let are_equal = variance.detach().eq(first)?.flatten_all()?.to_vec1::<u8>()?;
            if !are_equal.contains(&0) && used.contains(&format!("{prefix}weight").as_str()) {
                idle.push(prefix.trim_end_matches('.').to_owned());
            }
        }
        Ok(idle)
    }
}

/// Models written for inference get their tensors without an `Init`, since they expect a file to have them.
fn dead_matrices(gradients: &Gradients) -> Result<Vec<String>> {
    let mut dead = Vec::new();
    for position in 0..gradients.len() {
        let parameter = gradients.parameter(position);
        if parameter.tensor().rank() > 1
            && is_all_zeros(parameter.tensor())?
            && let Some(gradient) = gradients.tensor(position, &Device::Cpu)?
            && is_all_zeros(&gradient)?
        {
            dead.push(parameter.name().to_owned());
        }
    }
    Ok(dead)
}

fn is_all_zeros(tensor: &Tensor) -> Result<bool> {
    let on_cpu = tensor.detach().to_device(&Device::Cpu)?;
    Ok(nn::with_slice(&on_cpu, |values: &[f32]| values.iter().all(|&value| value == 0.))?)
}

pub(super) struct BatchLoss {
    batch_idx: usize,
    value: Number,
}

impl BatchLoss {
    /// Those of the micro batches that count.
    pub fn of(outcomes: &[Outcome]) -> Vec<Self> {
        let own = |outcome: &Outcome| {
            Some(Self { batch_idx: outcome.batch_idx, value: outcome.loss.as_ref()?.value.clone() })
        };
        outcomes.iter().filter_map(own).collect()
    }
}

/// Names the first loss that is not finite.
pub(super) fn describe_losses(losses: &[BatchLoss]) -> Option<String> {
    let loss = losses.iter().find(|loss| !loss.value.value().is_finite())?;
    Some(format!("the loss of batch {} is {}", loss.batch_idx, loss.value.value()))
}

/// `what` is not finite, and `outcome` says what has become of the weights.
pub(crate) fn non_finite_error(what: &str, outcome: &str) -> Error {
    Error::Training(format!(
        "{what}; {outcome}. Lower the rate or check the data, or set trainer.on_non_finite to skip"
    ))
}

/// Says which loss or which gradients are not finite.
pub(super) fn describe_non_finite(
    outcomes: &[Outcome],
    parameters: &[Parameter],
    gradients: &mut Gradients,
) -> String {
    if let Some(what) = describe_losses(&BatchLoss::of(outcomes)) {
        return what;
    }
    let mut names = Vec::new();
    for (parameter, gradient) in parameters.iter().zip(gradients.iter_mut()) {
        if gradient.is_some_and(|values| !values.iter().all(|value| value.is_finite())) {
            names.push(parameter.name());
        }
    }
    if names.is_empty() {
        return "the norm of a replica's gradient is not finite".into();
    }
    format!("the gradient of {} is not finite", abridged(&names, ", "))
}
