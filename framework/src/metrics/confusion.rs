use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::scores::{Counts, Score};

/// How often each label got each prediction. It prints as a Markdown table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfusionMatrix {
    classes: usize,
    /// By label, then by prediction. Sparse, since a batch touches few of many classes.
    counts: BTreeMap<usize, BTreeMap<usize, u64>>,
    /// The class whose samples were not counted.
    #[serde(default)]
    ignored_class: Option<usize>,
}

impl ConfusionMatrix {
    pub(super) fn new(classes: usize, ignored_class: Option<usize>) -> Self {
        Self { classes, counts: BTreeMap::new(), ignored_class }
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
        self.ignored_class = self.ignored_class.or(other.ignored_class);
        other.cells().for_each(|(label, predicted, count)| self.add(label, predicted, count));
    }

    pub(super) fn score(&self, score: Score) -> Option<f64> {
        let mut classes = BTreeMap::<usize, Counts>::new();
        for (label, predicted, count) in self.cells() {
            if label == predicted {
                classes.entry(label).or_default().true_positives += count;
            } else {
                classes.entry(label).or_default().false_negatives += count;
                classes.entry(predicted).or_default().false_positives += count;
            }
        }
        score.over(classes, self.ignored_class)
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
