//! The prompts that a model answers in order to learn from the rewards.

use candle_lightning::data::FileSet;
use candle_lightning::{Error, Result, console, ensure_config};

use super::reward::expected_in;
use crate::text::{Asking, Corpus, Inputs, Overlong, Reading};

pub(super) struct Prompting<'a> {
    pub asking: &'a Asking<'a>,
    pub reading: &'a Reading,
    /// The column that a reward compares answers with.
    pub answer: Option<&'a str>,
}

impl Prompting<'_> {
    /// Those that `predict` would answer, each with its row.
    pub fn read(&self, files: &FileSet) -> Result<(Corpus, Inputs)> {
        let Reading { max_length, overlong, ref columns, .. } = *self.reading;
        ensure_config!(
            overlong != Some(Overlong::Truncate),
            "a prompt that is cut asks for something else, so set data.overlong to drop"
        );
        let positions = if overlong == Some(Overlong::Drop) { usize::MAX } else { max_length };
        let mut questions =
            Asking { positions, keeps_records: true, ..*self.asking }.files(files, columns)?;
        let all = questions.len();
        questions.retain(|question| question.ids.len() <= max_length);
        let limit = format!("the max_length of {max_length} tokens");
        if questions.is_empty() {
            return Err(Error::Data(format!(
                "every prompt of {:?} is longer than {limit}; raise that",
                files.name()
            )));
        }
        if questions.len() < all {
            console::warn_on_first_rank(format_args!(
                "{} of the {all} prompts are left out for {limit}",
                all - questions.len()
            ));
        }
        if let Some(column) = self.answer {
            questions
                .iter()
                .try_for_each(|question| expected_in(&question.record, column).map(drop))?;
        }
        let inputs = Inputs::rows(questions.iter().map(|question| question.identity).collect());
        let prompts = questions.into_iter().map(|question| (question.ids, question.record));
        Ok((Corpus::of_prompts(prompts)?, inputs))
    }
}
