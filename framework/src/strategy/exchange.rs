//! What processes tell each other of their steps. A process on its own passes straight through.

use serde::{Deserialize, Serialize};

use super::outcome::{Outcome, WeightedLoss};
use crate::Result;
use crate::distributed::{Instances, require_same_parameters};
use crate::json::Float;
use crate::metrics::{Entry, Number};
use crate::nn::internal::precision::GradientSizes;
use crate::tensors::Tensors;

/// What holds for the job if it holds for any process.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Facts {
    /// Whether the epoch has another micro batch.
    pub has_more_data: bool,
    pub has_non_finite_gradient: bool,
    /// By parameter, whether it has a gradient. It is filled in only when someone needs to know.
    pub has_gradient: Vec<bool>,
    /// A hash of the trained parameters, which must be the same everywhere.
    pub trained: Option<u64>,
    /// What batch norms have yet to take in.
    pub statistics: Vec<SentStatistic>,
    /// Why a process could not run its micro batches.
    pub failure: Option<String>,
}

/// A [`BatchStatistic`](crate::nn::internal::context::BatchStatistic) on its way to the other processes.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SentStatistic {
    pub batch_idx: usize,
    /// Of the running statistic, among the buffers.
    pub position: usize,
    pub values: Vec<f32>,
    pub momentum: f64,
}

#[derive(Serialize, Deserialize)]
struct Message {
    facts: Facts,
    outcomes: Vec<Summary>,
}

/// What the others need of an [`Outcome`].
#[derive(Serialize, Deserialize)]
struct Summary {
    batch_idx: usize,
    samples: usize,
    tokens: usize,
    loss: Option<Float>,
    weight: f64,
    gradient_elements: u64,
    large_gradient_elements: u64,
    logs: Vec<(String, Entry)>,
}

/// Adds the other processes' outcomes, in the order of the data, and returns the facts of the job.
pub(super) fn share(
    instances: &Instances,
    outcomes: &mut Vec<Outcome>,
    own: Facts,
) -> Result<Facts> {
    if instances.count() == 1 {
        return Ok(own);
    }
    let own = Message { facts: own, outcomes: outcomes.iter().map(Summary::of).collect() };
    let mut facts = Facts::default();
    let mut trained = Vec::new();
    for (rank, message) in instances.gather_packed(own)?.into_iter().enumerate() {
        trained.extend(message.facts.trained);
        facts.add(message.facts);
        if rank != instances.rank() {
            outcomes.extend(message.outcomes.into_iter().map(Summary::into_outcome));
        }
    }
    require_same_parameters(&trained)?;
    outcomes.sort_by_key(|outcome| outcome.batch_idx);
    facts.statistics.sort_by_key(|statistic| statistic.batch_idx);
    Ok(facts)
}

/// Adds the other processes' outcomes of an evaluation, in the order of the data.
pub(crate) fn share_outcomes(instances: &Instances, outcomes: &mut Vec<Outcome>) -> Result<()> {
    share(instances, outcomes, Facts::default())?;
    Ok(())
}

/// Gives those outcomes their predictions.
pub(crate) fn share_predictions(instances: &Instances, outcomes: &mut [Outcome]) -> Result<()> {
    if instances.count() == 1 {
        return Ok(());
    }
    let mut own = Tensors::new();
    for outcome in outcomes.iter().filter(|outcome| !outcome.is_remote) {
        own.insert(outcome.batch_idx.to_string(), outcome.predictions().clone());
    }
    let mut all: Tensors = instances.gather_tensors(own)?.into_iter().flatten().collect();
    for outcome in outcomes.iter_mut().filter(|outcome| outcome.is_remote) {
        outcome.outputs.extend(all.remove_entry(&outcome.batch_idx.to_string()));
    }
    Ok(())
}

impl Facts {
    fn add(&mut self, other: Self) {
        self.statistics.extend(other.statistics);
        self.failure = self.failure.take().or(other.failure);
        self.has_more_data |= other.has_more_data;
        self.has_non_finite_gradient |= other.has_non_finite_gradient;
        self.has_gradient.resize(other.has_gradient.len(), false);
        for (here, there) in self.has_gradient.iter_mut().zip(&other.has_gradient) {
            *here |= there;
        }
    }
}

impl Summary {
    fn of(outcome: &Outcome) -> Self {
        Self {
            batch_idx: outcome.batch_idx,
            samples: outcome.samples,
            tokens: outcome.tokens,
            loss: outcome.loss.as_ref().map(|loss| Float(loss.value.value())),
            weight: outcome.loss.as_ref().map_or(0., |loss| loss.weight),
            gradient_elements: outcome.gradient_sizes.total,
            large_gradient_elements: outcome.gradient_sizes.large,
            logs: outcome.logs.clone(),
        }
    }

    fn into_outcome(self) -> Outcome {
        Outcome {
            replica: 0,
            batch_idx: self.batch_idx,
            is_remote: true,
            samples: self.samples,
            tokens: self.tokens,
            loss: self.loss.map(|Float(value)| WeightedLoss {
                value: Number::Known(value),
                weight: self.weight,
                nan_origin: None,
            }),
            features: None,
            outputs: Vec::new(),
            gradient_sizes: GradientSizes {
                total: self.gradient_elements,
                large: self.large_gradient_elements,
            },
            statistics: Default::default(),
            media: Vec::new(),
            logs: self.logs,
            times: None,
            spans: Vec::new(),
            op_costs: Default::default(),
        }
    }
}
