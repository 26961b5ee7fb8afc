//! What comes of a task.

use std::time::Instant;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::global_loss::Features;
use crate::Result;
use crate::loggers::Media;
use crate::metrics::{Entry, Metric, Number, Reduce};
use crate::nn::internal::context::{OpCosts, StatisticsLog};
use crate::nn::internal::precision::GradientSizes;

/// What came of a [`Task`](super::Task), for the Trainer to read.
#[derive(Debug)]
pub struct Outcome {
    /// Among those of this process.
    pub(crate) replica: usize,
    pub(crate) batch_idx: usize,
    /// Whether another process ran it.
    pub(crate) is_remote: bool,
    pub(crate) samples: usize,
    pub(crate) tokens: usize,
    /// `None` if the step is left out of the gradient.
    pub(crate) loss: Option<WeightedLoss>,
    /// What the first pass of a global loss has in place of a loss.
    pub(crate) features: Option<Features>,
    /// By name; first the loss or the predictions, if the stage has any.
    pub(crate) outputs: Vec<(String, Tensor)>,
    pub(crate) gradient_sizes: GradientSizes,
    pub(crate) statistics: StatisticsLog,
    pub(crate) media: Vec<(String, Media)>,
    pub(crate) logs: Vec<(String, Entry)>,
    /// This and the rest are for the profiler, and empty without one.
    pub(crate) times: Option<StepTimes>,
    pub(crate) spans: Vec<Span>,
    pub(crate) op_costs: OpCosts,
}

#[derive(Clone, Debug)]
pub(crate) struct WeightedLoss {
    pub value: Number,
    pub weight: f64,
    /// Which op has made the loss NaN, and what to do about it.
    pub nan_origin: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StepTimes {
    pub start: Instant,
    pub forward_end: Instant,
    pub end: Instant,
}

/// A time in which a device worked on a micro batch.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Numbered over all replicas.
    pub device: usize,
    /// Such as "forward".
    pub name: &'static str,
    /// The micro batch's number on its replica, within the update.
    pub batch: usize,
    /// When it started and when it ended.
    pub times: [Instant; 2],
}

impl Outcome {
    /// Has the profiler show this task as spans on its devices' rows.
    pub fn add_span(&mut self, span: Span) {
        self.spans.push(span);
    }

    /// What `predict_step` returned.
    pub(crate) fn predictions(&self) -> &Tensor {
        let (_, predictions) = &self.outputs[0];
        predictions
    }
}

/// The weights of those of some micro batches that count.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct TotalWeight {
    pub weight: f64,
    pub batches: usize,
}

impl TotalWeight {
    pub fn of<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let mut total = Self::default();
        for loss in outcomes.into_iter().filter_map(|outcome| outcome.loss.as_ref()) {
            total.weight += loss.weight;
            total.batches += 1;
        }
        total
    }

    pub fn sum(totals: Vec<Self>) -> Self {
        let add = |sum: Self, one: Self| Self {
            weight: sum.weight + one.weight,
            batches: sum.batches + one.batches,
        };
        totals.into_iter().fold(Self::default(), add)
    }
}

/// The weighted mean of the losses, unless no micro batch counts.
pub(super) fn mean_loss(outcomes: &[Outcome]) -> Result<Option<Metric>> {
    let mut mean = None::<Metric>;
    for WeightedLoss { value, weight, .. } in
        outcomes.iter().filter_map(|outcome| outcome.loss.clone())
    {
        let term = Metric::reduced(value, Reduce::Mean, weight);
        match &mut mean {
            Some(mean) => mean.merge(&term)?,
            None => mean = Some(term),
        }
    }
    Ok(mean)
}
