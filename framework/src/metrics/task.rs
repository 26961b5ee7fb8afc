//! The metrics of each kind of classification.

use candle_core::Tensor;

use super::inputs::{self, Decision, IGNORED_LABEL};
use super::multilabel::LabelCounts;
use super::ranking::{Curve, Ranking};
use super::scores::Score;
use super::{Average, ConfusionMatrix, Kind, Metric};
use crate::{Error, Result, ensure_config, nn};

/// A kind of classification, with torchmetrics' metrics and options.
///
/// Scores are logits unless it is told otherwise. Any axes after those named below are pixels, each of
/// which counts as a sample.
///
/// ```
/// use candle_lightning::candle::{Device, Tensor};
/// use candle_lightning::metrics::Task;
///
/// let logits = Tensor::new(&[-2f32, 1., 0.5, 3.], &Device::Cpu)?;
/// let labels = Tensor::new(&[0f32, 0., 1., 1.], &Device::Cpu)?;
/// assert_eq!(Task::binary().auroc(&logits, &labels)?.value(), Some(0.75));
/// assert_eq!(Task::binary().threshold(0.9).recall(&logits, &labels)?.value(), Some(0.5));
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Task {
    labelling: Labelling,
    average: Average,
    ignore_index: i64,
    threshold: Option<f64>,
    has_probabilities: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Labelling {
    Binary,
    Multiclass,
    Multilabel,
}

impl Task {
    /// A score for each label of 0 or 1, of any type. The shapes are the same but for axes of length 1.
    pub fn binary() -> Self {
        Self::new(Labelling::Binary, Average::Class(1))
    }

    /// Scores of (samples, classes) against integer labels of (samples).
    pub fn multiclass(average: Average) -> Self {
        Self::new(Labelling::Multiclass, average)
    }

    /// Scores of (samples, labels) against as many zeros and ones, of any type.
    pub fn multilabel(average: Average) -> Self {
        Self::new(Labelling::Multilabel, average)
    }

    fn new(labelling: Labelling, average: Average) -> Self {
        Self {
            labelling,
            average,
            ignore_index: IGNORED_LABEL,
            threshold: None,
            has_probabilities: false,
        }
    }

    /// Leaves out what has this label, instead of -100.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// The probability above which a binary or multi-label task predicts a label, instead of 0.5.
    pub fn threshold(self, probability: f64) -> Self {
        Self { threshold: Some(probability), ..self }
    }

    /// Says whether the scores are probabilities rather than logits.
    pub fn probabilities(self, has_probabilities: bool) -> Self {
        Self { has_probabilities, ..self }
    }

    /// The share of right predictions. Over several classes, `Micro` gives the plain accuracy and
    /// `Macro` the balanced one.
    pub fn accuracy(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        let score = match self.labelling {
            Labelling::Binary => Score::Recall(Average::Micro),
            Labelling::Multiclass => Score::Recall(self.average),
            Labelling::Multilabel => Score::LabelAccuracy(self.average),
        };
        self.count(scores, labels, score)
    }

    /// The share of the samples predicted to be of a class that are.
    pub fn precision(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        self.count(scores, labels, Score::Precision(self.average))
    }

    /// The share of the samples of a class that are predicted to be.
    pub fn recall(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        self.count(scores, labels, Score::Recall(self.average))
    }

    /// The harmonic mean of precision and recall.
    pub fn f1(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        self.count(scores, labels, Score::F1(self.average))
    }

    /// Segmentation's name for [`Self::f1`]. It is over all pixels together, and no mean over pictures.
    pub fn dice(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        self.f1(scores, labels)
    }

    /// The intersection of what is labelled and what is predicted, over their union: the Jaccard index.
    pub fn iou(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        self.count(scores, labels, Score::Iou { average: self.average })
    }

    /// How often each label got each prediction, in a binary or multi-class task.
    pub fn confusion_matrix(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        ensure_config!(
            self.labelling != Labelling::Multilabel,
            "a multi-label task has no single confusion matrix; take a binary one of each label"
        );
        self.count(scores, labels, Score::Matrix)
    }

    /// The area under the ROC curve. A class that all samples have, or none, is left out.
    pub fn auroc(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        self.rank(scores, labels, Curve::Roc)
    }

    /// The area under the curve of precision against recall. A class that no sample has is left out.
    pub fn average_precision(self, scores: &Tensor, labels: &Tensor) -> Result<Metric> {
        self.rank(scores, labels, Curve::PrecisionRecall)
    }

    fn count(self, scores: &Tensor, labels: &Tensor, score: Score) -> Result<Metric> {
        let classes = self.check(scores, labels)?;
        let cutoff = self.cutoff();
        let is_multiclass = self.labelling == Labelling::Multiclass;
        let ignored_class = usize::try_from(self.ignore_index).ok().filter(|_| is_multiclass);
        let mut matrix = ConfusionMatrix::new(classes, ignored_class);
        match self.labelling {
            Labelling::Multiclass => {
                inputs::for_each_sample(scores, labels, self.ignore_index, |scores, label| {
                    matrix.add(label, highest(scores), 1);
                })?;
            }
            Labelling::Binary => self.for_each_decision(scores, labels, 1, |decision| {
                matrix.add(decision.is_present.into(), (decision.score > cutoff).into(), 1);
            })?,
            Labelling::Multilabel => {
                let mut counts = LabelCounts::new(score, classes);
                self.for_each_decision(scores, labels, classes, |decision| {
                    counts.add(decision.label, decision.is_present, decision.score > cutoff);
                })?;
                return Ok(Metric::of(counts));
            }
        }
        Ok(Kind::Counts(score, matrix).into())
    }

    fn rank(self, scores: &Tensor, labels: &Tensor, curve: Curve) -> Result<Metric> {
        let classes = self.check(scores, labels)?;
        let mut ranking = Ranking::new(curve, self.average, classes);
        match self.labelling {
            Labelling::Multiclass => {
                inputs::for_each_sample(scores, labels, self.ignore_index, |scores, label| {
                    let scores =
                        if self.has_probabilities { scores } else { &in_order_of_softmax(scores) };
                    for (class, &score) in scores.iter().enumerate() {
                        ranking.add(class, class == label, score);
                    }
                })?;
            }
            Labelling::Binary => self.for_each_decision(scores, labels, 1, |decision| {
                ranking.add(1, decision.is_present, decision.score);
            })?,
            Labelling::Multilabel => {
                self.for_each_decision(scores, labels, classes, |decision| {
                    ranking.add(decision.label, decision.is_present, decision.score);
                })?
            }
        }
        Ok(Metric::of(ranking))
    }

    /// Returns the number of classes or labels.
    fn check(self, scores: &Tensor, labels: &Tensor) -> Result<usize> {
        nn::internal::context::leave_for_checks(scores);
        if let Some(threshold) = self.threshold {
            ensure_config!(
                self.labelling != Labelling::Multiclass,
                "a multi-class task predicts the highest score, and takes no threshold"
            );
            ensure_config!(
                (0.0..=1.0).contains(&threshold),
                "a threshold is a probability from 0 to 1, got {threshold}"
            );
        }
        let long_axes =
            |tensor: &Tensor| Vec::from_iter(tensor.dims().iter().copied().filter(|&len| len != 1));
        match (self.labelling, scores.dims()) {
            (Labelling::Multiclass, _) => inputs::count_classes(scores, labels),
            (Labelling::Binary, _) if long_axes(scores) == long_axes(labels) => Ok(2),
            (Labelling::Multilabel, [_, count, ..]) if scores.dims() == labels.dims() => Ok(*count),
            _ => Err(Error::other(format!(
                "scores {:?} and labels {:?} must have one shape, which is (samples, labels) if there are several \
                 labels. For a score for each class, use metrics::Task::multiclass",
                scores.dims(),
                labels.dims()
            ))),
        }
    }

    /// The score above which a label is predicted.
    fn cutoff(self) -> f32 {
        let probability = self.threshold.unwrap_or(0.5);
        let logit = (probability / (1. - probability)).ln();
        if self.has_probabilities { probability as f32 } else { logit as f32 }
    }

    fn for_each_decision(
        self,
        scores: &Tensor,
        labels: &Tensor,
        label_count: usize,
        mut visit: impl FnMut(Decision),
    ) -> Result<()> {
        let mut improbable = None;
        inputs::for_each_decision(scores, labels, label_count, self.ignore_index, |decision| {
            if self.has_probabilities && (decision.score < 0. || decision.score > 1.) {
                improbable = Some(decision.score);
            }
            visit(decision);
        })?;
        match improbable {
            Some(score) => Err(Error::other(format!("a score of {score} is no probability"))),
            None => Ok(()),
        }
    }
}

/// The class with the highest score; the first of equals.
fn highest(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}

/// Numbers that compare between samples as the probabilities do: their logarithms. But a logarithm
/// saturates at 0 as a class becomes certain, so from there on its log odds, which are positive, take over.
fn in_order_of_softmax(logits: &[f32]) -> Vec<f32> {
    const CERTAIN_LOG_ODDS: f64 = 60.;
    let top = highest(logits);
    let others = logits.iter().enumerate().filter(|&(class, _)| class != top);
    let others: Vec<_> = others.map(|(_, &logit)| f64::from(logit)).collect();
    let log_odds = f64::from(logits[top]) - log_sum_exp(&others);
    let top_log_probability = -(-log_odds).exp().ln_1p();
    let below_top = |logit: f32| f64::from(logit) - f64::from(logits[top]);
    let mut ordered: Vec<_> =
        logits.iter().map(|&logit| (top_log_probability + below_top(logit)) as f32).collect();
    if log_odds > CERTAIN_LOG_ODDS {
        ordered[top] = log_odds as f32;
    }
    ordered
}

fn log_sum_exp(logits: &[f64]) -> f64 {
    let greatest = logits.iter().copied().fold(f64::MIN, f64::max);
    greatest + logits.iter().map(|logit| (logit - greatest).exp()).sum::<f64>().ln()
}
