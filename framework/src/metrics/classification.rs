//! Metrics of (samples, classes) scores against (samples) labels. Labels that the loss ignores by
//! default, -100 and `u32::MAX`, are left out here too.

use candle_core::{DType, Device, Tensor};

use super::confusion::Score;
use super::{Average, ConfusionMatrix, Kind, Metric, Unread};
use crate::json::Float;
use crate::{Error, Result, check_count, nn};

const IGNORED_LABEL: i64 = -100;

/// The share of samples whose highest score is that of their label.
pub fn accuracy(scores: &Tensor, labels: &Tensor) -> Result<Metric> {
    top_k_accuracy(scores, labels, 1)
}

/// The share of samples whose label has one of the `k` highest scores. Ties go to the lower class.
pub fn top_k_accuracy(scores: &Tensor, labels: &Tensor, k: usize) -> Result<Metric> {
    check_count("k of top-k accuracy", k, usize::MAX)?;
    if nn::device::has_kernels(scores) {
        classes_of(scores, labels)?;
        let [hits, samples] = nn::device::top_k_hits(scores, labels, k, IGNORED_LABEL)?;
        return Ok(Unread::Hits { hits, samples }.into());
    }
    let mut hits = 0.;
    let mut weight = 0.;
    for_each_sample(scores, labels, |scores, label| {
        let own = scores[label];
        let ahead = scores
            .iter()
            .enumerate()
            .filter(|&(class, &score)| score > own || (score == own && class < label));
        hits += f64::from(ahead.count() < k && !own.is_nan());
        weight += 1.;
    })?;
    Ok(Kind::Mean { sum: Float(hits), weight }.into())
}

/// The share of the samples predicted to be of a class that are.
pub fn precision(scores: &Tensor, labels: &Tensor, average: Average) -> Result<Metric> {
    count(scores, labels, Score::Precision(average))
}

/// The share of the samples of a class that are predicted to be.
pub fn recall(scores: &Tensor, labels: &Tensor, average: Average) -> Result<Metric> {
    count(scores, labels, Score::Recall(average))
}

/// The harmonic mean of [`precision`] and [`recall`].
pub fn f1(scores: &Tensor, labels: &Tensor, average: Average) -> Result<Metric> {
    count(scores, labels, Score::F1(average))
}

/// How often each label got each prediction. Loggers get it as a table, and
/// [`Metrics::matrix`](super::Metrics::matrix) has the counts.
pub fn confusion_matrix(scores: &Tensor, labels: &Tensor) -> Result<Metric> {
    count(scores, labels, Score::Matrix)
}

fn count(scores: &Tensor, labels: &Tensor, score: Score) -> Result<Metric> {
    let mut matrix = ConfusionMatrix::new(scores.dims().get(1).copied().unwrap_or(0));
    for_each_sample(scores, labels, |scores, label| {
        let predicted = (0..scores.len())
            .fold(0, |best, class| if scores[class] > scores[best] { class } else { best });
        matrix.add(label, predicted, 1);
    })?;
    Ok(Kind::Counts(score, matrix).into())
}

/// The number of classes, if the shapes fit.
fn classes_of(scores: &Tensor, labels: &Tensor) -> Result<usize> {
    match *scores.dims() {
        [samples, classes]
            if classes > 0 && labels.dims() == [samples] && labels.dtype().is_int() =>
        {
            Ok(classes)
        }
        _ => Err(Error::other(format!(
            "scores {:?} and labels {:?} of {:?} are not (samples, classes) and (samples) integers",
            scores.dims(),
            labels.dims(),
            labels.dtype()
        ))),
    }
}

fn for_each_sample(
    scores: &Tensor,
    labels: &Tensor,
    mut f: impl FnMut(&[f32], usize),
) -> Result<()> {
    let classes = classes_of(scores, labels)?;
    let labels = labels.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
    nn::with_slice(&scores.detach().to_dtype(DType::F32)?.to_device(&Device::Cpu)?, |scores| {
        for (scores, label) in scores.chunks(classes).zip(labels) {
            match usize::try_from(label) {
                Ok(label) if label < classes => f(scores, label),
                _ if label == IGNORED_LABEL || label == i64::from(u32::MAX) => {}
                _ => {
                    return Err(Error::Data(format!(
                        "label {label} is outside the {classes} classes"
                    )));
                }
            }
        }
        Ok(())
    })?
}
