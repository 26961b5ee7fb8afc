//! Metrics that merge exactly over batches and replicas, because they are logged as counts.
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
mod latest;
mod tally;

use candle_core::{DType, Tensor};
pub use classification::{accuracy, confusion_matrix, f1, precision, recall, top_k_accuracy};
pub use confusion::{Average, ConfusionMatrix};
pub use latest::Metrics;
use serde::{Deserialize, Serialize};
pub(crate) use tally::{Entry, Tally};

use crate::json::Float;
use crate::{Error, Result};
use confusion::Score;

/// Which values of a monitored metric are better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// Lower ones.
    #[default]
    Min,
    /// Higher ones.
    Max,
}

impl Goal {
    /// Whether `value` beats `other` by more than `margin`. NaN is worse than anything.
    pub fn improves(self, value: f64, other: f64, margin: f64) -> bool {
        let beats = if self == Self::Min { value < other - margin } else { value > other + margin };
        beats || (other.is_nan() && !value.is_nan())
    }
}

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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Metric(Kind);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Mean { sum: Float, weight: f64 },
    Perplexity { sum: Float, weight: f64 },
    Sum(Float),
    Min(Float),
    Max(Float),
    Counts(Score, ConfusionMatrix),
}

impl Metric {
    /// The mean of something over `weight` items, for a weight other than the step's.
    pub fn mean(value: f64, weight: f64) -> Self {
        Self(Kind::Mean { sum: weighted(value, weight), weight })
    }

    pub(crate) fn reduced(value: f64, reduce: Reduce, weight: f64) -> Self {
        match reduce {
            Reduce::Mean => Self::mean(value, weight),
            Reduce::Sum => Self(Kind::Sum(Float(value))),
            Reduce::Min => Self(Kind::Min(Float(value))),
            Reduce::Max => Self(Kind::Max(Float(value))),
        }
    }

    /// The number; `None` for a confusion matrix, or if no sample counted.
    pub fn value(&self) -> Option<f64> {
        match &self.0 {
            Kind::Mean { sum, weight } => (*weight > 0.).then(|| sum.0 / weight),
            Kind::Perplexity { sum, weight } => (*weight > 0.).then(|| (sum.0 / weight).exp()),
            Kind::Sum(value) | Kind::Min(value) | Kind::Max(value) => Some(value.0),
            Kind::Counts(score, matrix) => matrix.score(*score),
        }
    }

    /// The counts, if this is a [`confusion_matrix`].
    pub fn matrix(&self) -> Option<&ConfusionMatrix> {
        match &self.0 {
            Kind::Counts(Score::Matrix, matrix) => Some(matrix),
            _ => None,
        }
    }

    /// Adds the samples of `other`, which must be the same kind of metric.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        let keep = |kept: &mut Float, other: Float, is_better: bool| {
            if is_better || other.0.is_nan() {
                *kept = other;
            }
        };
        match (&mut self.0, &other.0) {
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
            _ => return Err(Error::other("it is logged as two different kinds of metric")),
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
    let weight = tokens as f64;
    Ok(Metric(Kind::Perplexity { sum: weighted(scalar("a loss", mean_loss)?, weight), weight }))
}

/// The one element of `tensor`; `what` names it if it has more.
pub(crate) fn scalar(what: &str, tensor: &Tensor) -> Result<f64> {
    if tensor.elem_count() != 1 {
        return Err(Error::other(format!(
            "{what} must be one number, not a tensor of {:?}; take its mean",
            tensor.dims()
        )));
    }
    Ok(tensor.detach().reshape(())?.to_dtype(DType::F64)?.to_scalar()?)
}
