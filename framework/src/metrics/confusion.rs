use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// How the scores of the classes become one, as in scikit-learn. A score with nothing to divide by
/// is 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Average {
    /// The mean over the classes that occur as a label or as a prediction.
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
}

/// How often each label got each prediction. It prints as a Markdown table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfusionMatrix {
    classes: usize,
    /// By label, then by prediction. Sparse, since a batch touches few of many classes.
    counts: BTreeMap<usize, BTreeMap<usize, u64>>,
}

/// Of one class.
#[derive(Clone, Copy, Default)]
struct Counts {
    correct: f64,
    predicted: f64,
    labelled: f64,
}

impl ConfusionMatrix {
    pub(super) fn new(classes: usize) -> Self {
        Self { classes, counts: BTreeMap::new() }
    }

    /// The number of classes.
    pub fn classes(&self) -> usize {
        self.classes
    }

    /// The samples with this `label` and this prediction.
    pub fn count(&self, label: usize, predicted: usize) -> u64 {
        self.counts.get(&label).and_then(|row| row.get(&predicted)).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, label: usize, predicted: usize, count: u64) {
        *self.counts.entry(label).or_default().entry(predicted).or_default() += count;
    }

    fn cells(&self) -> impl Iterator<Item = (usize, usize, u64)> {
        self.counts.iter().flat_map(|(&label, row)| {
            row.iter().map(move |(&predicted, &count)| (label, predicted, count))
        })
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.classes = self.classes.max(other.classes);
        other.cells().for_each(|(label, predicted, count)| self.add(label, predicted, count));
    }

    pub(super) fn score(&self, score: Score) -> Option<f64> {
        let (average, precision_share) = match score {
            Score::Precision(average) => (average, 1.),
            Score::Recall(average) => (average, 0.),
            Score::F1(average) => (average, 0.5),
            Score::Matrix => return None,
        };
        let of = |counts: &Counts| match counts.predicted * precision_share
            + counts.labelled * (1. - precision_share)
        {
            0. => 0.,
            total => counts.correct / total,
        };
        let mut classes = BTreeMap::<usize, Counts>::new();
        for (label, predicted, count) in self.cells() {
            classes.entry(label).or_default().labelled += count as f64;
            let predicted_class = classes.entry(predicted).or_default();
            predicted_class.predicted += count as f64;
            predicted_class.correct += if label == predicted { count as f64 } else { 0. };
        }
        let sum = |term: &dyn Fn(&Counts) -> f64| classes.values().map(term).sum::<f64>();
        let samples = sum(&|counts| counts.labelled);
        (samples > 0.).then(|| match average {
            Average::Macro => sum(&of) / classes.len() as f64,
            Average::Micro => sum(&|counts| counts.correct) / samples,
            Average::Weighted => sum(&|counts| of(counts) * counts.labelled) / samples,
            Average::Class(class) => classes.get(&class).map_or(0., of),
        })
    }
}

impl fmt::Display for ConfusionMatrix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MOST_SHOWN: usize = 100;
        let shown = self.classes.min(MOST_SHOWN);
        let mut row = |first: String, cell: &dyn Fn(usize) -> String| {
            writeln!(f, "| {first} | {} |", (0..shown).map(cell).collect::<Vec<_>>().join(" | "))
        };
        row(format!("label, by prediction ({shown} of {} classes)", self.classes), &|class| {
            class.to_string()
        })?;
        row("---".into(), &|_| "---:".into())?;
        (0..shown).try_for_each(|label| {
            row(label.to_string(), &|predicted| self.count(label, predicted).to_string())
        })
    }
}
