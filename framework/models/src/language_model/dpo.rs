//! Direct preference optimization, as TRL has it by default.

use candle_lightning::metrics::Goal;
use candle_lightning::nn::ops;
use candle_lightning::prelude::*;

use super::LanguageModel;
use crate::text::TokenBatch;

const USUAL_BETA: f64 = 0.1;

impl LanguageModel {
    /// For each sample, the log-probability of all its tokens that count, less the reference's. It is (rows, samples in a row), so
    /// for [pairs](crate::text::Corpus::read_pairs) the chosen answer has the first column.
    pub fn log_ratios(&self, batch: &TokenBatch, train: bool) -> Result<Tensor> {
        let TokenBatch { inputs, next, .. } = batch;
        let of_reference = self.hparams.with_reference(&self.decoder, |reference| {
            reference.document_log_probabilities(inputs, next, false)
        })?;
        let own = self.decoder.document_log_probabilities(
            inputs,
            next,
            train && self.hparams.has_dropout(),
        )?;
        Ok((&own - of_reference.to_dtype(own.dtype())?)?)
    }

    /// The mean over the pairs.
    pub(super) fn preference_loss(
        &self,
        stage: &str,
        batch: &TokenBatch,
        step: &mut Step,
    ) -> Result<Tensor> {
        let rewards =
            (self.log_ratios(batch, stage == "train")? * self.hparams.beta.unwrap_or(USUAL_BETA))?;
        if rewards.dim(1)? != 2 {
            return Err(Error::Data(
                "dpo needs a chosen and a rejected sample in each row, as Corpus::read_pairs gives"
                    .into(),
            ));
        }
        let (chosen, rejected) = (rewards.narrow(1, 0, 1)?, rewards.narrow(1, 1, 1)?);
        let margins = (&chosen - &rejected)?;
        let loss = nn::precision::full(|| ops::softplus(&margins.neg()?))?.mean_all()?;
        step.set_tokens(batch.tokens);
        step.log(&format!("{stage}_loss"), &loss)?.prog_bar(true);
        let accuracy = margins.gt(0.)?.to_dtype(DType::F32)?.mean_all()?;
        step.log(&format!("{stage}_reward_accuracy"), accuracy)?.goal(Goal::Max).prog_bar(true);
        step.log(&format!("{stage}_reward_margin"), margins.mean_all()?)?.goal(Goal::Max);
        step.log(&format!("{stage}_reward_chosen"), chosen.mean_all()?)?;
        step.log(&format!("{stage}_reward_rejected"), rejected.mean_all()?)?;
        Ok(loss)
    }
}
