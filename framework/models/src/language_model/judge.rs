//! From the tokens that a model has written to their rewards.

use std::collections::BTreeSet;

use candle_lightning::Result;
use serde_json::Value;

use super::writer::{completion, stop_tokens};
use super::{Answer, LanguageHparams, Reward};
use crate::text::Formatter;

pub(super) struct Judge {
    formatter: Formatter,
    pub stop_tokens: BTreeSet<u32>,
    rewards: Vec<Reward>,
}

impl Judge {
    /// `None` if there are no rewards.
    pub fn of(hparams: &LanguageHparams) -> Result<Option<Self>> {
        if hparams.rewards.is_empty() {
            return Ok(None);
        }
        let formatter = hparams.formatter_in_use()?;
        let source = hparams.writer.as_ref().map_or(&*hparams.pretrained, |own| own.files.model());
        let stop_tokens = stop_tokens(source, &hparams.architecture()?, &formatter)?;
        Ok(Some(Self { formatter, stop_tokens, rewards: hparams.rewards.clone() }))
    }

    /// The sum of the rewards for each text that was `written`. Each of the `prompts` has equally many in a row, and may have a record.
    pub fn rewards(
        &self,
        prompts: &[Vec<u32>],
        records: &[Value],
        written: &[Vec<u32>],
    ) -> Result<Vec<f64>> {
        let texts =
            prompts.iter().map(|ids| self.formatter.decode_all(ids)).collect::<Result<Vec<_>>>()?;
        let answer = |(index, ids): (usize, &Vec<u32>)| {
            let prompt = index * prompts.len() / written.len();
            let own = completion(&self.formatter, ids, |id| self.stop_tokens.contains(&id))?;
            let row = records.get(prompt).unwrap_or(&Value::Null);
            Ok(Answer {
                prompt: &texts[prompt],
                completion: own.text,
                has_stopped: own.has_stopped,
                row,
            })
        };
        let answers = written.iter().enumerate().map(answer).collect::<Result<Vec<_>>>()?;
        let mut sums = vec![0.; answers.len()];
        for reward in &self.rewards {
            sums.iter_mut().zip(reward.score(&answers)?).for_each(|(sum, score)| *sum += score);
        }
        Ok(sums)
    }
}
