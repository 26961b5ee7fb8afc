//! Metrics of predicted numbers against their targets, in tensors of one shape.

use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use super::statistic::Statistic;
use super::{Goal, Metric};
use crate::{Error, Result, nn};

/// The mean absolute error over all elements.
pub fn mae(predictions: &Tensor, targets: &Tensor) -> Result<Metric> {
    let pairs = read_pairs(predictions, targets)?;
    let sum: f64 = pairs.iter().map(|pair| pair.error.abs()).sum();
    let count = pairs.len() as f64;
    Ok(Metric::mean(sum / count, count).with_goal(Goal::Min))
}

/// The root of the mean squared error over all elements.
pub fn rmse(predictions: &Tensor, targets: &Tensor) -> Result<Metric> {
    let pairs = read_pairs(predictions, targets)?;
    let sum = pairs.iter().map(|pair| pair.error.powi(2)).sum();
    Ok(Metric::of(SquaredErrors { sum, count: pairs.len() }))
}

/// The share of the targets' variance that the predictions explain, from two samples on. Samples lie
/// along the first axis; if each has several outputs, it is the mean of their scores.
pub fn r2(predictions: &Tensor, targets: &Tensor) -> Result<Metric> {
    let pairs = read_pairs(predictions, targets)?;
    let mut outputs = vec![Variance::default(); targets.dims().iter().skip(1).product()];
    for sample in pairs.chunks(outputs.len().max(1)) {
        for (output, pair) in outputs.iter_mut().zip(sample) {
            let unexplained = pair.error.powi(2);
            output.add(&Variance { samples: 1., mean: pair.target, total: 0., unexplained });
        }
    }
    Ok(Metric::of(ExplainedVariance { outputs }))
}

struct Pair {
    target: f64,
    error: f64,
}

fn read_pairs(predictions: &Tensor, targets: &Tensor) -> Result<Vec<Pair>> {
    nn::internal::context::leave_for_checks(predictions);
    if predictions.dims() != targets.dims() {
        return Err(Error::other(format!(
            "predictions {:?} and targets {:?} must have one shape",
            predictions.dims(),
            targets.dims()
        )));
    }
    let read = |tensor: &Tensor| {
        tensor
            .detach()
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F64)?
            .flatten_all()?
            .to_vec1::<f64>()
    };
    let pairs = read(predictions)?.into_iter().zip(read(targets)?);
    Ok(pairs.map(|(prediction, target)| Pair { target, error: prediction - target }).collect())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SquaredErrors {
    sum: f64,
    count: usize,
}

#[typetag::serde(name = "candle_lightning/rmse")]
impl Statistic for SquaredErrors {
    fn merge(&mut self, other: &Self) -> Result<()> {
        self.sum += other.sum;
        self.count += other.count;
        Ok(())
    }

    fn value(&self) -> Option<f64> {
        (self.count > 0).then(|| (self.sum / self.count as f64).sqrt())
    }

    fn goal(&self) -> Option<Goal> {
        Some(Goal::Min)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct ExplainedVariance {
    outputs: Vec<Variance>,
}

/// Of one output. Squares are summed around the mean, so that targets far from 0 lose no precision.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Variance {
    samples: f64,
    mean: f64,
    /// The sum of the targets' squared distances from their mean.
    total: f64,
    /// The sum of the squared errors.
    unexplained: f64,
}

impl Variance {
    /// Chan's rule for joining two groups.
    fn add(&mut self, other: &Self) {
        if other.samples == 0. {
            return;
        }
        let share = other.samples / (self.samples + other.samples);
        let gap = other.mean - self.mean;
        self.total += other.total + gap.powi(2) * self.samples * share;
        self.mean += gap * share;
        self.samples += other.samples;
        self.unexplained += other.unexplained;
    }

    /// A constant target scores 1 if it is predicted exactly, and else 0.
    fn score(&self) -> f64 {
        if self.total == 0. && self.unexplained.is_finite() {
            return f64::from(self.unexplained == 0.);
        }
        1. - self.unexplained / self.total
    }
}

#[typetag::serde(name = "candle_lightning/r2")]
impl Statistic for ExplainedVariance {
    fn merge(&mut self, other: &Self) -> Result<()> {
        if self.outputs.len() != other.outputs.len() {
            return Err(Error::other(format!(
                "R² is of {} outputs in one batch and of {} in another; flatten the tensors to score all as one",
                self.outputs.len(),
                other.outputs.len()
            )));
        }
        for (output, more) in self.outputs.iter_mut().zip(&other.outputs) {
            output.add(more);
        }
        Ok(())
    }

    fn value(&self) -> Option<f64> {
        let has_variance = self.outputs.first()?.samples >= 2.;
        let sum: f64 = self.outputs.iter().map(Variance::score).sum();
        has_variance.then(|| sum / self.outputs.len() as f64)
    }

    fn goal(&self) -> Option<Goal> {
        Some(Goal::Max)
    }
}
