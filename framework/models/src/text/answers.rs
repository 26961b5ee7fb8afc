//! Several answers to one prompt, as preference data has them.

use candle_lightning::data::Record;
use candle_lightning::{Error, Result};
use serde_json::Value;

use super::formatter::Kept;
use super::rows::Answers;
use super::{Chat, Columns, Formatter, Sample};

impl Formatter {
    /// A sample for each of the `answers`, joined to the `prompt` as they are and ended by the end-of-text token.
    ///
    /// As in TRL, what counts starts at the same token in all of them: after those that each has in common with the prompt alone.
    pub fn completions(&self, prompt: &str, answers: &[impl AsRef<str>]) -> Result<Vec<Sample>> {
        let answers = answers.iter().map(|answer| answer.as_ref().to_owned()).collect();
        self.all_of(Answers::Texts { prompt: Some(prompt.into()), answers })
    }

    /// [`Self::completions`] for a chat, of which each answer has the further messages. All that the template writes after its
    /// generation prompt counts.
    pub fn chat_completions(&self, prompt: &Chat, answers: &[Vec<Value>]) -> Result<Vec<Sample>> {
        self.all_of(Answers::Messages { prompt: prompt.clone(), answers: answers.into() })
    }

    /// The samples of a row's `chosen` and `rejected` answers to its `prompt`, which are texts or messages.
    pub fn preference(&self, record: &Record) -> Result<Vec<Sample>> {
        self.all_of(Answers::of_preference(record, &Columns::default())?)
            .map_err(|error| record.error(error))
    }

    fn all_of(&self, answers: Answers) -> Result<Vec<Sample>> {
        Ok(self.answers_within(answers, usize::MAX)?.into_iter().map(|kept| kept.sample).collect())
    }

    pub(super) fn answers_within(&self, answers: Answers, max_length: usize) -> Result<Vec<Kept>> {
        // One more shows whether there is more.
        let most = max_length.saturating_add(1);
        let (prompt, texts): (_, Result<Vec<_>>) = match answers {
            Answers::Texts { prompt, answers } => {
                let start = prompt.as_deref().unwrap_or_default();
                let whole =
                    |answer: &String| Ok(self.completion_within(start, answer, most)?.sample.ids);
                (
                    prompt.as_deref().map(|text| self.prompt(text)).transpose()?,
                    answers.iter().map(whole).collect(),
                )
            }
            Answers::Messages { prompt, answers } => {
                let whole = |answer: Vec<Value>| {
                    let messages = [&prompt.messages[..], &answer].concat();
                    self.chat_ids(
                        Chat { messages, prompt_len: prompt.messages.len(), ..prompt.clone() },
                        most,
                    )
                };
                (Some(self.question(prompt.clone())?), answers.into_iter().map(whole).collect())
            }
        };
        let texts = texts?;
        let first = prompt
            .as_ref()
            .or(texts.first())
            .ok_or_else(|| Error::Data("there are no answers".into()))?;
        let shared_with =
            |ids: &Vec<u32>| first.iter().zip(ids).take_while(|(own, other)| own == other).count();
        let prompt_len = texts.iter().map(shared_with).min().unwrap_or(0);
        let kept = |ids: Vec<u32>| {
            let is_cut = ids.len() > max_length;
            let mut sample =
                Sample { counts: (0..ids.len()).map(|index| index >= prompt_len).collect(), ids };
            sample.truncate(max_length);
            Kept { sample, is_cut }
        };
        Ok(texts.into_iter().map(kept).collect())
    }
}
