//! Metrics of (samples, classes) scores against (samples) labels. Labels that the loss ignores by
//! default, -100 and `u32::MAX`, are left out here too.

use candle_core::{DType, Tensor};

use super::confusion::Score;
use super::{Average, ConfusionMatrix, Kind, Metric};
use crate::json::Float;
use crate::{Error, Result, check_count, nn};

/// The share of samples whose highest score is that of their label.
pub fn accuracy(scores: &Tensor, labels: &Tensor) -> Result<Metric> {
    top_k_accuracy(scores, labels, 1)
}

/// The share of samples whose label has one of the `k` highest scores. Ties go to the lower class.
pub fn top_k_accuracy(scores: &Tensor, labels: &Tensor, k: usize) -> Result<Metric> {
    check_count("k of top-k accuracy", k, usize::MAX)?;
    let (mut hits, mut weight) = (0., 0.);
    for_each_sample(scores, labels, |scores, label| {
        let own = scores[label];
        let ahead = scores
            .iter()
            .enumerate()
            .filter(|&(class, &score)| score > own || (score == own && class < label));
        hits += f64::from(ahead.count() < k && !own.is_nan());
        weight += 1.;
    })?;
    Ok(Metric(Kind::Mean { sum: Float(hits), weight }))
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
    Ok(Metric(Kind::Counts(score, matrix)))
}

fn for_each_sample(
    scores: &Tensor,
    labels: &Tensor,
    mut f: impl FnMut(&[f32], usize),
) -> Result<()> {
    let classes = match *scores.dims() {
        [samples, classes]
            if classes > 0 && labels.dims() == [samples] && labels.dtype().is_int() =>
        {
            classes
        }
        _ => {
            let (scores, dims, dtype) = (scores.dims(), labels.dims(), labels.dtype());
            return Err(Error::other(format!(
                "scores {scores:?} and labels {dims:?} of {dtype:?} are not (samples, classes) and (samples) integers"
            )));
        }
    };
    let labels = labels.to_dtype(DType::I64)?.to_vec1::<i64>()?;
    nn::with_slice(
        &scores.detach().to_dtype(DType::F32)?.to_device(&candle_core::Device::Cpu)?,
        |scores| {
            for (scores, label) in scores.chunks(classes).zip(labels) {
                match usize::try_from(label) {
                    Ok(label) if label < classes => f(scores, label),
                    _ if label == -100 || label == i64::from(u32::MAX) => {}
                    _ => {
                        return Err(Error::Data(format!(
                            "label {label} is outside the {classes} classes"
                        )));
                    }
                }
            }
            Ok(())
        },
    )?
}
