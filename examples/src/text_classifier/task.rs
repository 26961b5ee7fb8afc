//! What is predicted for a text, and how that is scored.

use candle_lightning::metrics::Average;
use candle_lightning::prelude::*;
use candle_lightning::{check_count, ensure_config};
use serde::{Deserialize, Serialize};

use crate::classes;

/// What the column of labels holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Task {
    /// One class.
    #[default]
    SingleLabel,
    /// Any number of classes.
    MultiLabel,
    /// A number.
    Regression,
}

impl Task {
    pub(super) const ALL: [Self; 3] = [Self::SingleLabel, Self::MultiLabel, Self::Regression];

    /// Its name in a `config.json`.
    pub(super) fn problem_type(self) -> &'static str {
        match self {
            Self::SingleLabel => "single_label_classification",
            Self::MultiLabel => "multi_label_classification",
            Self::Regression => "regression",
        }
    }

    pub(super) fn check(self, outputs: &[String]) -> Result<()> {
        match (self, outputs.len()) {
            (Self::SingleLabel, _) | (_, 0) => classes::check(outputs),
            (Self::MultiLabel, count) => check_count("the number of classes", count, 1 << 16),
            (Self::Regression, count) => {
                ensure_config!(
                    count == 1,
                    "a regression has one output, but model.classes has {count}"
                );
                Ok(())
            }
        }
    }

    pub(super) fn loss(self, outputs: &Tensor, targets: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::SingleLabel => nn::loss::cross_entropy(outputs, targets)?,
            Self::MultiLabel => nn::loss::binary_cross_entropy_with_logit(outputs, targets)?,
            Self::Regression => nn::loss::mse(outputs, targets)?,
        })
    }

    /// Logs `STAGE_loss`, and `STAGE_mae` of scores or else `STAGE_acc`, which counts each class of each text.
    pub(super) fn log_scores(
        self,
        stage: &str,
        outputs: &Tensor,
        targets: &Tensor,
        step: &mut Step,
    ) -> Result<()> {
        let (name, score) = match self {
            Self::SingleLabel => return classes::log_scores(stage, outputs, targets, step),
            Self::MultiLabel => {
                ("acc", metrics::Task::multilabel(Average::Micro).accuracy(outputs, targets)?)
            }
            Self::Regression => ("mae", metrics::mae(outputs, targets)?),
        };
        step.log(&format!("{stage}_loss"), self.loss(outputs, targets)?)?;
        step.log(&format!("{stage}_{name}"), score)?.prog_bar(true);
        Ok(())
    }
}
