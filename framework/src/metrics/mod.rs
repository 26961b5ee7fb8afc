//! Metrics that merge exactly over batches and replicas, because they are logged as counts.
//!
//! [`Task`] has those of binary, multi-label and per-pixel classification, and a [`Statistic`] is one of
//! your own.
//!
//! ```
//! use candle_lightning::candle::{Device, Tensor};
//! use candle_lightning::metrics;
//!
//! let logits = Tensor::new(&[[2f32, 1.], [2., 1.], [0., 1.], [0., 1.]], &Device::Cpu)?;
//! let labels = Tensor::new(&[0u32, 1, 1, 1], &Device::Cpu)?;
//! // In a step: `step.log("val_acc", metrics::accuracy(&logits, &labels)?)?;`
//! assert_eq!(metrics::accuracy(&logits, &labels)?.value(), Some(0.75));
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod classification;
mod confusion;
mod goal;
mod inputs;
mod latest;
mod multilabel;
mod number;
mod ranking;
mod regression;
mod scores;
mod statistic;
mod tally;
mod task;

use std::borrow::Cow;

use candle_core::Tensor;
pub use classification::{accuracy, confusion_matrix, f1, precision, recall, top_k_accuracy};
pub use confusion::ConfusionMatrix;
pub use goal::Goal;
pub use latest::Metrics;
use number::value_of;
pub(crate) use number::{Number, scalar};
pub use regression::{mae, r2, rmse};
pub use scores::Average;
use scores::Score;
use serde::{Deserialize, Serialize};
pub use statistic::Statistic;
use statistic::{AnyStatistic, different_kinds};
pub(crate) use tally::{Entry, Tally};
pub use task::Task;

use crate::Result;
use crate::json::Float;
use crate::nn::internal::context::leave_for_checks;
use crate::nn::internal::device::Reading;

/// How the values logged under one name become one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Reduce {
    /// Their mean, weighted by the steps' weights.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

/// A metric of some samples, in a form that can be merged with that of others.
///
/// What a GPU computes for it stays there until its value is asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Kind", into = "Kind")]
pub struct Metric {
    known: Kind,
    /// What has yet to be merged into that, in order.
    unread: Vec<Unread>,
    /// It is saved with the [`Entry`] that it is logged as.
    goal: Option<Goal>,
}

/// A [`Kind`] with numbers that are on a device.
#[derive(Clone, Debug)]
enum Unread {
    Reduced { value: Reading, reduce: Reduce, weight: f64 },
    Perplexity { mean_loss: Reading, weight: f64 },
    Hits { hits: Reading, samples: Reading },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Mean {
        sum: Float,
        weight: f64,
    },
    Perplexity {
        sum: Float,
        weight: f64,
    },
    Sum(Float),
    Min(Float),
    Max(Float),
    Counts(Score, ConfusionMatrix),
    Statistic(AnyStatistic),
    /// Some of its samples are missing, so it has no value whatever is added.
    Lost,
}

impl Unread {
    fn is_fetched(&self) -> bool {
        let (Self::Reduced { value: last, .. }
        | Self::Perplexity { mean_loss: last, .. }
        | Self::Hits { samples: last, .. }) = self;
        last.if_fetched().is_some()
    }

    fn read(&self) -> Kind {
        match *self {
            Self::Reduced { ref value, reduce, weight } => {
                Kind::reduced(value_of(value), reduce, weight)
            }
            Self::Perplexity { ref mean_loss, weight } => {
                Kind::perplexity(value_of(mean_loss), weight)
            }
            Self::Hits { ref hits, ref samples } => {
                Kind::Mean { sum: Float(value_of(hits)), weight: value_of(samples) }
            }
        }
    }
}

impl From<Unread> for Metric {
    fn from(unread: Unread) -> Self {
        let of_no_samples = match unread {
            Unread::Reduced { reduce: Reduce::Min, .. } => Kind::Min(Float(f64::INFINITY)),
            Unread::Reduced { reduce: Reduce::Max, .. } => Kind::Max(Float(f64::NEG_INFINITY)),
            Unread::Reduced { reduce, .. } => Kind::reduced(0., reduce, 0.),
            Unread::Perplexity { .. } => Kind::perplexity(0., 0.),
            Unread::Hits { .. } => Kind::reduced(0., Reduce::Mean, 0.),
        };
        Self { unread: vec![unread], ..of_no_samples.into() }
    }
}

impl From<Kind> for Metric {
    fn from(known: Kind) -> Self {
        Self { goal: known.goal(), known, unread: Vec::new() }
    }
}

impl From<Metric> for Kind {
    fn from(metric: Metric) -> Self {
        metric.read().into_owned()
    }
}

impl PartialEq for Metric {
    fn eq(&self, other: &Self) -> bool {
        self.read() == other.read()
    }
}

impl Metric {
    /// The mean of something over `weight` items, for a weight other than the step's.
    pub fn mean(value: f64, weight: f64) -> Self {
        Kind::reduced(value, Reduce::Mean, weight).into()
    }

    /// A metric of your own. A step can also log the statistic as it is.
    pub fn of(statistic: impl Statistic) -> Self {
        Kind::Statistic(AnyStatistic(Box::new(statistic))).into()
    }

    /// Which values are better. A plain [mean](Self::mean) does not know.
    pub fn goal(&self) -> Option<Goal> {
        self.goal
    }

    fn with_goal(self, goal: Goal) -> Self {
        Self { goal: Some(goal), ..self }
    }

    fn is_statistic(&self) -> bool {
        matches!(self.known, Kind::Statistic(_))
    }

    pub(crate) fn reduced(value: Number, reduce: Reduce, weight: f64) -> Self {
        match value {
            Number::Known(value) => Kind::reduced(value, reduce, weight).into(),
            Number::Unread(value) => Unread::Reduced { value, reduce, weight }.into(),
        }
    }

    /// Whether its value can be had without waiting for a device.
    pub(crate) fn is_at_hand(&self) -> bool {
        self.unread.iter().all(Unread::is_fetched)
    }

    fn read(&self) -> Cow<'_, Kind> {
        let mut all = Cow::Borrowed(&self.known);
        for unread in &self.unread {
            all.to_mut().merge(&unread.read()).expect("merging has compared the kinds");
        }
        all
    }

    /// The number; `None` for a confusion matrix, or if no sample counted.
    pub fn value(&self) -> Option<f64> {
        match &*self.read() {
            Kind::Mean { sum, weight } => (*weight > 0.).then(|| sum.0 / weight),
            Kind::Perplexity { sum, weight } => (*weight > 0.).then(|| (sum.0 / weight).exp()),
            Kind::Sum(value) | Kind::Min(value) | Kind::Max(value) => Some(value.0),
            Kind::Counts(score, matrix) => matrix.score(*score),
            Kind::Statistic(statistic) => statistic.0.value(),
            Kind::Lost => None,
        }
    }

    /// The counts, if this is a [`confusion_matrix`].
    pub fn matrix(&self) -> Option<&ConfusionMatrix> {
        match &self.known {
            Kind::Counts(Score::Matrix, matrix) => Some(matrix),
            _ => None,
        }
    }

    /// Adds the samples of `other`, which must be the same kind of metric.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.known.merge(&other.known)?;
        self.unread.extend_from_slice(&other.unread);
        let fetched = self.unread.iter().take_while(|unread| unread.is_fetched()).count();
        for unread in self.unread.drain(..fetched) {
            self.known.merge(&unread.read())?;
        }
        Ok(())
    }
}

impl Kind {
    fn reduced(value: f64, reduce: Reduce, weight: f64) -> Self {
        match reduce {
            Reduce::Mean => Self::Mean { sum: weighted(value, weight), weight },
            Reduce::Sum => Self::Sum(Float(value)),
            Reduce::Min => Self::Min(Float(value)),
            Reduce::Max => Self::Max(Float(value)),
        }
    }

    fn perplexity(mean_loss: f64, weight: f64) -> Self {
        Self::Perplexity { sum: weighted(mean_loss, weight), weight }
    }

    fn goal(&self) -> Option<Goal> {
        match self {
            Self::Mean { .. } | Self::Sum(_) | Self::Min(_) | Self::Max(_) | Self::Lost => None,
            Self::Perplexity { .. } => Some(Goal::Min),
            Self::Counts(score, _) => (*score != Score::Matrix).then_some(Goal::Max),
            Self::Statistic(statistic) => statistic.0.goal(),
        }
    }

    fn merge(&mut self, other: &Self) -> Result<()> {
        let keep = |kept: &mut Float, other: Float, is_better: bool| {
            if is_better || other.0.is_nan() {
                *kept = other;
            }
        };
        match (self, other) {
            (Kind::Mean { sum, weight }, Kind::Mean { sum: more, weight: more_weight })
            | (
                Kind::Perplexity { sum, weight },
                Kind::Perplexity { sum: more, weight: more_weight },
            ) => {
                (sum.0, *weight) = (sum.0 + more.0, *weight + more_weight);
            }
            (Kind::Sum(sum), Kind::Sum(more)) => sum.0 += more.0,
            (Kind::Min(least), Kind::Min(other)) => keep(least, *other, other.0 < least.0),
            (Kind::Max(most), Kind::Max(other)) => keep(most, *other, other.0 > most.0),
            (Kind::Counts(score, matrix), Kind::Counts(same, more)) if score == same => {
                matrix.merge(more)
            }
            (Kind::Statistic(statistic), Kind::Statistic(more)) => statistic.merge(more)?,
            (Kind::Lost, _) => {}
            _ => return Err(different_kinds()),
        }
        Ok(())
    }
}

/// The mean of nothing is NaN, and must not spoil the sum.
fn weighted(value: f64, weight: f64) -> Float {
    Float(if weight == 0. { 0. } else { value * weight })
}

/// e to the mean loss per token, from a batch's `mean_loss` over its `tokens`.
pub fn perplexity(mean_loss: &Tensor, tokens: usize) -> Result<Metric> {
    leave_for_checks(mean_loss);
    let weight = tokens as f64;
    Ok(match Number::of("a loss", mean_loss)? {
        Number::Known(mean_loss) => Kind::perplexity(mean_loss, weight).into(),
        Number::Unread(mean_loss) => Unread::Perplexity { mean_loss, weight }.into(),
    })
}
