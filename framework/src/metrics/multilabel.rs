//! The counts of labels that are each there or not, whatever the others are.

use serde::{Deserialize, Serialize};

use super::Goal;
use super::scores::{Counts, Score};
use super::statistic::{Statistic, different_kinds};
use crate::Result;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LabelCounts {
    score: Score,
    by_label: Vec<Counts>,
}

impl LabelCounts {
    pub fn new(score: Score, labels: usize) -> Self {
        Self { score, by_label: vec![Counts::default(); labels] }
    }

    pub fn add(&mut self, label: usize, is_present: bool, is_predicted: bool) {
        let counts = &mut self.by_label[label];
        match (is_present, is_predicted) {
            (true, true) => counts.true_positives += 1,
            (true, false) => counts.false_negatives += 1,
            (false, true) => counts.false_positives += 1,
            (false, false) => counts.true_negatives += 1,
        }
    }
}

#[typetag::serde(name = "candle_lightning/label_counts")]
impl Statistic for LabelCounts {
    fn merge(&mut self, other: &Self) -> Result<()> {
        if self.score != other.score || self.by_label.len() != other.by_label.len() {
            return Err(different_kinds());
        }
        for (counts, more) in self.by_label.iter_mut().zip(&other.by_label) {
            counts.add(more);
        }
        Ok(())
    }

    fn value(&self) -> Option<f64> {
        self.score.over(self.by_label.iter().copied().enumerate().collect(), None)
    }

    fn goal(&self) -> Option<Goal> {
        Some(Goal::Max)
    }
}
