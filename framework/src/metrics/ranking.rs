//! AUROC and average precision. They depend on the order of all scores, so those are kept.

use serde::{Deserialize, Serialize};

use super::Goal;
use super::scores::Average;
use super::statistic::{Statistic, different_kinds};
use crate::Result;

/// Which curve the area is under.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Curve {
    Roc,
    PrecisionRecall,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Ranking {
    curve: Curve,
    average: Average,
    by_class: Vec<ClassScores>,
}

/// One class's scores, of the samples that have it and of those that do not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct ClassScores {
    positives: Vec<f32>,
    negatives: Vec<f32>,
}

impl Ranking {
    pub fn new(curve: Curve, average: Average, classes: usize) -> Self {
        Self { curve, average, by_class: vec![ClassScores::default(); classes] }
    }

    pub fn add(&mut self, class: usize, is_present: bool, score: f32) {
        if matches!(self.average, Average::Class(only) if only != class) {
            return;
        }
        let ClassScores { positives, negatives } = &mut self.by_class[class];
        let scores = if is_present { positives } else { negatives };
        scores.push(score);
    }

    /// Classes that have no area are left out.
    fn mean_area(&self, weight_of: fn(&ClassScores) -> usize) -> Option<f64> {
        let mut sum = 0.;
        let mut total_weight = 0.;
        for class in &self.by_class {
            if let Some(area) = class.clone().area(self.curve) {
                let weight = weight_of(class) as f64;
                sum += weight * area;
                total_weight += weight;
            }
        }
        (total_weight > 0.).then(|| sum / total_weight)
    }
}

#[typetag::serde(name = "candle_lightning/ranking")]
impl Statistic for Ranking {
    fn merge(&mut self, other: &Self) -> Result<()> {
        let is_same_kind = self.curve == other.curve && self.average == other.average;
        if !is_same_kind || self.by_class.len() != other.by_class.len() {
            return Err(different_kinds());
        }
        for (class, more) in self.by_class.iter_mut().zip(&other.by_class) {
            class.extend(more);
        }
        Ok(())
    }

    fn value(&self) -> Option<f64> {
        match self.average {
            Average::Macro => self.mean_area(|_| 1),
            Average::Weighted => self.mean_area(|class| class.positives.len()),
            Average::Class(class) => self.by_class.get(class)?.clone().area(self.curve),
            Average::Micro => {
                let mut all = ClassScores::default();
                for class in &self.by_class {
                    all.extend(class);
                }
                all.area(self.curve)
            }
        }
    }

    fn goal(&self) -> Option<Goal> {
        Some(Goal::Max)
    }
}

impl ClassScores {
    fn extend(&mut self, other: &Self) {
        self.positives.extend(&other.positives);
        self.negatives.extend(&other.negatives);
    }

    /// `None` without a positive sample, and for the ROC curve also without a negative one.
    fn area(self, curve: Curve) -> Option<f64> {
        let Self { mut positives, mut negatives } = self;
        if positives.is_empty() || (curve == Curve::Roc && negatives.is_empty()) {
            return None;
        }
        if positives.iter().chain(&negatives).any(|score| score.is_nan()) {
            return Some(f64::NAN);
        }
        positives.sort_unstable_by(f32::total_cmp);
        negatives.sort_unstable_by(f32::total_cmp);

        // Either area is a mean over the positive samples, with the threshold at each one's score.
        let term_at = |&threshold: &f32| {
            let negatives_below = negatives.partition_point(|&score| score < threshold);
            match curve {
                Curve::Roc => {
                    let negatives_up_to = negatives.partition_point(|&score| score <= threshold);
                    let ties = (negatives_up_to - negatives_below) as f64;
                    (negatives_below as f64 + ties / 2.) / negatives.len() as f64
                }
                Curve::PrecisionRecall => {
                    let missed = positives.partition_point(|&score| score < threshold);
                    let found = positives.len() - missed;
                    let false_alarms = negatives.len() - negatives_below;
                    found as f64 / (found + false_alarms) as f64
                }
            }
        };
        Some(positives.iter().map(term_at).sum::<f64>() / positives.len() as f64)
    }
}
