//! Metrics of (samples, classes) scores against (samples) labels, with any further axes in both. Labels
//! that the loss ignores by default, -100 and `u32::MAX`, are left out here too.

use candle_core::Tensor;

use super::inputs::{IGNORED_LABEL, count_classes, for_each_sample};
use super::{Average, Goal, Kind, Metric, Task, Unread};
use crate::json::Float;
use crate::{Result, check_count, nn};

/// The share of samples whose highest score is that of their label.
pub fn accuracy(scores: &Tensor, labels: &Tensor) -> Result<Metric> {
    top_k_accuracy(scores, labels, 1)
}

/// The share of samples whose label has one of the `k` highest scores. Ties go to the lower class.
pub fn top_k_accuracy(scores: &Tensor, labels: &Tensor, k: usize) -> Result<Metric> {
    check_count("k of top-k accuracy", k, usize::MAX)?;
    nn::internal::context::leave_for_checks(scores);
    if nn::internal::device::cuda_takes(scores) && scores.rank() == 2 {
        count_classes(scores, labels)?;
        let [hits, samples] = nn::internal::device::top_k_hits(scores, labels, k, IGNORED_LABEL)?;
        return Ok(Metric::from(Unread::Hits { hits, samples }).with_goal(Goal::Max));
    }
    let mut hits = 0.;
    let mut weight = 0.;
    for_each_sample(scores, labels, IGNORED_LABEL, |scores, label| {
        let own = scores[label];
        // These loops are vectorised, which a vocabulary's worth of classes needs.
        let before: u32 = scores[..label].iter().map(|&score| u32::from(score >= own)).sum();
        let after: u32 = scores[label..].iter().map(|&score| u32::from(score > own)).sum();
        hits += f64::from(((before + after) as usize) < k && !own.is_nan());
        weight += 1.;
    })?;
    Ok(Metric::from(Kind::Mean { sum: Float(hits), weight }).with_goal(Goal::Max))
}

/// The share of the samples predicted to be of a class that are.
pub fn precision(scores: &Tensor, labels: &Tensor, average: Average) -> Result<Metric> {
    Task::multiclass(average).precision(scores, labels)
}

/// The share of the samples of a class that are predicted to be.
pub fn recall(scores: &Tensor, labels: &Tensor, average: Average) -> Result<Metric> {
    Task::multiclass(average).recall(scores, labels)
}

/// The harmonic mean of [`precision`] and [`recall`].
pub fn f1(scores: &Tensor, labels: &Tensor, average: Average) -> Result<Metric> {
    Task::multiclass(average).f1(scores, labels)
}

/// How often each label got each prediction. Loggers get it as a table, and
/// [`Metrics::matrix`](super::Metrics::matrix) has the counts.
pub fn confusion_matrix(scores: &Tensor, labels: &Tensor) -> Result<Metric> {
    Task::multiclass(Average::Micro).confusion_matrix(scores, labels)
}
