//! What is said when a loss or a gradient is not finite.

use crate::Error;
use crate::json::abridged;
use crate::metrics::Number;
use crate::nn::{Gradients, Parameter};
use crate::strategy::Outcome;
use crate::strategy::outcome::WeightedLoss;

pub(in crate::strategy) struct BatchLoss {
    batch_idx: usize,
    value: Number,
    nan_origin: Option<String>,
}

impl BatchLoss {
    /// Those of the micro batches that count.
    pub fn of(outcomes: &[Outcome]) -> Vec<Self> {
        let own = |outcome: &Outcome| {
            let WeightedLoss { value, nan_origin, .. } = outcome.loss.clone()?;
            Some(Self { batch_idx: outcome.batch_idx, value, nan_origin })
        };
        outcomes.iter().filter_map(own).collect()
    }
}

/// Names the first loss that is not finite.
pub(in crate::strategy) fn describe_losses(losses: &[BatchLoss]) -> Option<String> {
    let loss = losses.iter().find(|loss| !loss.value.value().is_finite())?;
    Some(format!("the loss of batch {} is {}", loss.batch_idx, loss.value.value()))
}

/// `what` is not finite, and `outcome` says what has become of the weights.
pub(crate) fn non_finite_error(what: &str, outcome: &str) -> Error {
    Error::Training(format!("{what}; {outcome}"))
}

/// Adds to a [`non_finite_error`] the op that is to blame for one of the `losses`, or else the usual causes.
pub(in crate::strategy) fn with_remedy(error: Error, losses: &[BatchLoss]) -> Error {
    let Error::Training(message) = error else { return error };
    let origin = losses.iter().find_map(|loss| loss.nan_origin.as_deref());
    let remedy = origin.unwrap_or("Lower the rate or check the data");
    Error::Training(format!(
        "{message}. {remedy}. To leave out such updates, set trainer.on_non_finite to skip"
    ))
}

/// Says which loss or which gradients are not finite.
pub(in crate::strategy) fn describe_non_finite(
    losses: &[BatchLoss],
    parameters: &[Parameter],
    gradients: &mut Gradients,
) -> String {
    if let Some(what) = describe_losses(losses) {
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
