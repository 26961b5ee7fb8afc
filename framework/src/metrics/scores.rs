//! From each class's counts to precision, recall, F1 and IoU.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// How the scores of the classes become one, as in scikit-learn. A score with nothing to divide by
/// is 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Average {
    /// The mean over the classes that occur as a label or as a prediction and are not ignored, or
    /// over all of a multi-label task.
    Macro,
    /// The score of all counts together.
    Micro,
    /// The mean weighted by each class's samples.
    Weighted,
    /// The score of one class; `Class(1)` is the usual binary score.
    Class(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Score {
    Precision(Average),
    Recall(Average),
    F1(Average),
    Matrix,
    /// Of each label on its own: absent ones count as right if they are not predicted.
    LabelAccuracy(Average),
    Iou {
        average: Average,
    },
}

/// Of one class.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    pub true_positives: u64,
    pub false_positives: u64,
    pub false_negatives: u64,
    pub true_negatives: u64,
}

impl Counts {
    pub fn add(&mut self, other: &Self) {
        self.true_positives += other.true_positives;
        self.false_positives += other.false_positives;
        self.false_negatives += other.false_negatives;
        self.true_negatives += other.true_negatives;
    }

    fn positives(&self) -> u64 {
        self.true_positives + self.false_negatives
    }

    fn mistakes(&self) -> u64 {
        self.false_positives + self.false_negatives
    }

    fn samples(&self) -> u64 {
        self.true_positives + self.true_negatives + self.mistakes()
    }
}

fn ratio(part: f64, whole: u64) -> f64 {
    if whole == 0 { 0. } else { part / whole as f64 }
}

impl Score {
    /// `None` for a matrix, or if there are no samples.
    pub fn over(
        self,
        mut classes: BTreeMap<usize, Counts>,
        ignored_class: Option<usize>,
    ) -> Option<f64> {
        let average = match self {
            Self::Matrix => return None,
            Self::Precision(average)
            | Self::Recall(average)
            | Self::F1(average)
            | Self::LabelAccuracy(average)
            | Self::Iou { average } => average,
        };
        // A class whose samples are ignored would always score 0. To predict it is still a miss for the
        // right class, and, as in torchmetrics, a false alarm in a micro precision or F1.
        if average != Average::Micro || matches!(self, Self::Iou { .. }) {
            classes.retain(|&class, _| Some(class) != ignored_class);
        }
        let mut total = Counts::default();
        for counts in classes.values() {
            total.add(counts);
        }
        if total.samples() == 0 {
            return None;
        }
        let weighted_sum = |weight_of: fn(&Counts) -> u64| {
            classes.values().map(|counts| self.of(counts) * weight_of(counts) as f64).sum()
        };
        Some(match average {
            Average::Macro => ratio(weighted_sum(|_| 1), classes.len() as u64),
            Average::Micro => self.of(&total),
            Average::Weighted => ratio(weighted_sum(Counts::positives), total.positives()),
            Average::Class(class) => classes.get(&class).map_or(0., |counts| self.of(counts)),
        })
    }

    fn of(self, counts: &Counts) -> f64 {
        let hits = counts.true_positives;
        match self {
            Self::Precision(_) => ratio(hits as f64, hits + counts.false_positives),
            Self::Recall(_) => ratio(hits as f64, counts.positives()),
            Self::F1(_) => ratio(2. * hits as f64, 2 * hits + counts.mistakes()),
            Self::Iou { .. } => ratio(hits as f64, hits + counts.mistakes()),
            Self::LabelAccuracy(_) => {
                ratio((hits + counts.true_negatives) as f64, counts.samples())
            }
            Self::Matrix => unreachable!("a matrix is no number"),
        }
    }
}
