//! From texts, prompts and chats to samples.

use std::ops::Range;
use std::path::Path;

use candle_lightning::data::Record;
use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result};
use serde_json::{Value, json};
use tokenizers::{Offsets, Tokenizer};

use super::messages::Chat;
use super::template::Jinja;
use super::tokenizer::special_tokens;
use super::{ChatTemplate, Sample, encode_start, tokenizer_of};
use crate::config;
use crate::folder::json_if_any;

/// A model's tokenizer and chat template.
#[derive(Clone, Debug)]
pub struct Formatter {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    start_of_text: Option<u32>,
    end_of_text: Option<u32>,
}

/// The start of a sample.
pub(super) struct Kept {
    pub sample: Sample,
    /// Whether tokens that count come after it.
    pub is_cut: bool,
    pub kind: Kind,
}

/// What a row has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Text,
    Completion,
    Chat,
}

impl Kept {
    fn new(mut sample: Sample, max_length: usize, kind: Kind) -> Self {
        let is_cut = sample.counts.iter().skip(max_length).any(|&counts| counts);
        sample.truncate(max_length);
        Self { sample, is_cut, kind }
    }
}

impl Formatter {
    /// That of a folder or a hub id.
    pub fn of(source: impl AsRef<Path>) -> Result<Self> {
        Self::with_template(&source, None)
    }

    /// [`Self::of`] with another chat template, if one is given: a Jinja file, or a model that has one.
    pub fn with_template(source: impl AsRef<Path>, template: Option<&Path>) -> Result<Self> {
        let tokenizer = tokenizer_of(&source)?;
        let source = Pretrained::open(source)?;
        let tokens = special_tokens(&source)?;
        let id_of = |role: &str| tokenizer.token_to_id(tokens.get(role)?);
        let start_of_text = id_of("bos_token");
        let named_end = id_of("eos_token");
        let listed_ends = config::token_ids(&json_if_any(&source, config::FILE)?["eos_token_id"]);
        let jinja = match template {
            None => Jinja::of(&source)?,
            Some(source) => Some(Jinja::at(source)?),
        };
        Ok(Self {
            template: jinja.map(|jinja| jinja.compile(tokens)).transpose()?,
            start_of_text,
            end_of_text: named_end.or(listed_ends.first().copied()),
            tokenizer,
        })
    }

    /// Without padding or truncation.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Base models have none.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// The `bos_token`, which the tokenizer may leave to the template.
    pub fn start_of_text(&self) -> Option<u32> {
        self.start_of_text
    }

    /// The token that is added to a text or a completion.
    pub fn end_of_text(&self) -> Option<u32> {
        self.end_of_text
    }

    /// The token with which the template ends an answer.
    pub fn end_of_turn(&self) -> Option<u32> {
        let question = json!({ "role": "user", "content": "Hello" });
        let answer = json!({ "role": "assistant", "content": "Hello" });
        let Sample { ids, counts } = self.chat(&[question, answer], &Value::Null).ok()?;
        let last = ids[counts.iter().rposition(|&counts| counts)?];
        self.is_marker(last).then_some(last)
    }

    /// A text of which every token counts, ended by the end-of-text token.
    pub fn text(&self, text: &str) -> Result<Sample> {
        self.completion("", text)
    }

    /// The two joined as they are. The `completion` counts, and the end-of-text token after it.
    pub fn completion(&self, prompt: &str, completion: &str) -> Result<Sample> {
        Ok(self.completion_within(prompt, completion, usize::MAX)?.sample)
    }

    fn completion_within(&self, prompt: &str, completion: &str, max_length: usize) -> Result<Kept> {
        let text = [prompt, completion].concat();
        let encoded = encode_start(&self.tokenizer, &text, true, max_length)?;
        let first = tokens_in(encoded.get_offsets(), 0, &(prompt.len()..text.len())).start;
        let mut ids = encoded.get_ids().to_vec();
        if ids.last() != self.end_of_text.as_ref() {
            ids.extend(self.end_of_text);
        }
        let is_cut = ids.len() > max_length;
        let sample = Sample { counts: (0..ids.len()).map(|index| index >= first).collect(), ids };
        Ok(Kept { is_cut, ..Kept::new(sample, max_length, Kind::Completion) })
    }

    /// Messages with a `role` and a `content`, through the template. The content of each of the assistant's
    /// turns counts, and the token that ends it. `tools` may be null.
    pub fn chat(&self, messages: &[Value], tools: &Value) -> Result<Sample> {
        Ok(self.chat_within(0, messages, tools, usize::MAX)?.sample)
    }

    /// Only the answers from the message at `first` on count.
    fn chat_within(
        &self,
        first: usize,
        messages: &[Value],
        tools: &Value,
        max_length: usize,
    ) -> Result<Kept> {
        let chat = Chat::new(self.needed_template()?, messages, tools)?;
        let mut answers = chat.answers(first)?;
        answers.sort_by_key(|answer| answer.start);
        let Some(end_of_answers) = answers.iter().map(|answer| answer.end).max() else {
            return Err(Error::Data("it has no message of the assistant to learn".into()));
        };
        let encoded = encode_start(&self.tokenizer, &chat.text, false, max_length)?;
        let (ids, offsets) = (encoded.get_ids(), encoded.get_offsets());
        let mut counts = vec![false; ids.len()];
        let mut latest_start = 0;
        for answer in answers {
            let Range { start, end } = tokens_in(offsets, latest_start, &answer);
            latest_start = start;
            // Some templates put white space before the token that ends a turn.
            let is_blank = |index: &usize| {
                let (from, to) = offsets[*index];
                chat.text.get(from..to).is_some_and(|text| text.trim().is_empty())
            };
            let next = (end..ids.len()).find(|index| !is_blank(index));
            let end_of_turn = next.filter(|&index| self.is_marker(ids[index]));
            counts[start..end_of_turn.map_or(end, |index| index + 1)].fill(true);
        }
        let mut kept = Kept::new(Sample { ids: ids.to_vec(), counts }, max_length, Kind::Chat);
        // The last answers may not have been tokenized at all.
        kept.is_cut |= offsets.get(max_length).is_some_and(|&(from, _)| from < end_of_answers);
        Ok(kept)
    }

    /// A row with `messages`, with `prompt` and `completion`, or with `text`, looked for in that order.
    pub fn record(&self, record: &Record) -> Result<Sample> {
        Ok(self.record_within(record, usize::MAX)?.sample)
    }

    /// No more is tokenized than it takes to keep `max_length` tokens.
    pub(super) fn record_within(&self, record: &Record, max_length: usize) -> Result<Kept> {
        let filled = |name: &str| match record.field::<&str>(name)? {
            text if text.trim().is_empty() => Err(record.error(format!("its {name:?} is empty"))),
            text => Ok(text),
        };
        let messages = |name: &str| record.field::<Vec<Value>>(name);
        // Parquet cannot hold objects of different shapes, so datasets store these as text.
        let tools = match record.get("tools") {
            Some(Value::String(json)) => serde_json::from_str(json)
                .map_err(|error| record.error(format!("its \"tools\" are not JSON: {error}")))?,
            tools => tools.cloned().unwrap_or_default(),
        };
        let kept = if record.get("messages").is_some() {
            self.chat_within(0, &messages("messages")?, &tools, max_length)
        } else if record.get("completion").is_some_and(Value::is_array) {
            let prompt = messages("prompt")?;
            let first = prompt.len();
            self.chat_within(first, &[prompt, messages("completion")?].concat(), &tools, max_length)
        } else if record.get("completion").is_some() {
            self.completion_within(record.field("prompt")?, filled("completion")?, max_length)
        } else if record.get("text").is_some() {
            let kept = self.completion_within("", filled("text")?, max_length);
            kept.map(|kept| Kept { kind: Kind::Text, ..kept })
        } else {
            let expected = "it needs \"messages\", \"prompt\" and \"completion\", or \"text\"";
            return Err(record.error(format!("{expected}, but has {:?}", record.names())));
        };
        kept.map_err(|error| record.error(error))
    }

    /// The ids of a `text` for a model to continue.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let encoded = self.tokenizer.encode_fast(text, true).map_err(Error::other)?;
        let ids = encoded.get_ids();
        // Some tokenizers close every text.
        let is_closed = ids.len() > 1 && ids.last() == self.end_of_text.as_ref();
        Ok(ids[..ids.len() - usize::from(is_closed)].to_vec())
    }

    /// The ids of a chat for the assistant to answer.
    pub fn chat_prompt(&self, messages: &[Value]) -> Result<Vec<u32>> {
        let text = self.needed_template()?.render(messages, &Value::Null, true)?;
        Ok(self.tokenizer.encode_fast(text, false).map_err(Error::other)?.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(Error::other)
    }

    fn needed_template(&self) -> Result<&ChatTemplate> {
        let remedy = "start from an instruction-tuned model, or give model.chat_template";
        self.template()
            .ok_or_else(|| Error::Config(format!("the model has no chat template; {remedy}")))
    }

    /// Whether the token was added to the vocabulary to give a chat its structure.
    pub(super) fn is_marker(&self, id: u32) -> bool {
        self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }
}

/// The tokens, from the one at `first` on, that have any of these `bytes` of the text. An empty range is where
/// they would be.
fn tokens_in(offsets: &[Offsets], first: usize, bytes: &Range<usize>) -> Range<usize> {
    let is_before = |&&(from, to): &&Offsets| from < bytes.start && to <= bytes.start;
    let start = first + offsets[first..].iter().take_while(is_before).count();
    start..start + offsets[start..].iter().take_while(|&&(from, _)| from < bytes.end).count()
}
