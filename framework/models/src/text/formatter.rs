//! From texts, prompts and chats to samples.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use candle_lightning::data::Record;
use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result};
use chrono::NaiveDate;
use serde_json::{Map, Value, json};
use tokenizers::{Encoding, Offsets, Tokenizer};

use super::chat::{Chat, Transcriber, Transcript};
use super::rows::{Columns, Row};
use super::template::source::Sources;
use super::tokenizer::special_tokens;
use super::{ChatTemplate, Sample, encode_start, tokenizer_of};
use crate::config;
use crate::folder::{GENERATION_FILE, json_if_any};

/// A model's tokenizer and chat template.
#[derive(Clone, Debug)]
pub struct Formatter {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    start_of_text: Option<u32>,
    end_of_text: Option<u32>,
    /// Those at which the published model stops writing.
    stop_tokens: BTreeSet<u32>,
    /// For chats that have none of their own.
    system: String,
    variables: Map<String, Value>,
    allows_dropped_text: bool,
}

/// The start of a sample.
pub(super) struct Kept {
    pub sample: Sample,
    /// Whether tokens that count come after it.
    pub is_cut: bool,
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
        let (start_of_text, named_end) = (id_of("bos_token"), id_of("eos_token"));
        let ends_in =
            |file| Ok::<_, Error>(config::token_ids(&json_if_any(&source, file)?["eos_token_id"]));
        let listed_ends = ends_in(config::FILE)?;
        let templates = match template {
            None => Sources::of(&source)?,
            Some(source) => Some(Sources::at(source)?),
        };
        Ok(Self {
            template: templates
                .map(|sources| ChatTemplate::compile(sources, tokens))
                .transpose()?,
            start_of_text,
            end_of_text: named_end.or(listed_ends.first().copied()),
            stop_tokens: [ends_in(GENERATION_FILE)?, listed_ends].concat().into_iter().collect(),
            tokenizer,
            system: String::new(),
            variables: Map::new(),
            allows_dropped_text: false,
        })
    }

    /// Adds those of these special tokens that the tokenizer lacks.
    pub(super) fn with_added_tokens(mut self, tokens: &[String]) -> Result<Self> {
        super::tokenizer::add_markers(&mut self.tokenizer, tokens)?;
        Ok(self)
    }

    /// Gives this system message to every chat that has none.
    #[must_use]
    pub fn with_system(self, text: impl Into<String>) -> Self {
        Self { system: text.into(), ..self }
    }

    /// Sets a variable of the template, such as `enable_thinking`, for every chat that does not set it.
    #[must_use]
    pub fn with_variable(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Tells the template that it is this day, given as `2024-07-26`.
    pub fn with_date(mut self, day: &str) -> Result<Self> {
        let date: NaiveDate = day.parse().map_err(|error| {
            Error::Config(format!("the date {day:.40?} is not a day such as 2024-07-26: {error}"))
        })?;
        self.template.iter_mut().for_each(|template| template.date = date);
        Ok(self)
    }

    /// Whether to accept a chat of which the template leaves out a message, the tools, or a part of the last answer.
    #[must_use]
    pub fn allow_dropped_text(self, allows_dropped_text: bool) -> Self {
        Self { allows_dropped_text, ..self }
    }

    /// Whether it has been given a system message or a variable.
    pub(super) fn is_set_for_chats(&self) -> bool {
        !self.system.is_empty() || !self.variables.is_empty()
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
        let chat = ["user", "assistant"].map(|role| json!({ "role": role, "content": "Hello" }));
        let transcriber = Transcriber { allows_dropped_text: true, ..self.transcriber().ok()? };
        let transcript = transcriber.transcribe(&Chat::new(chat), false).ok()?;
        let sample = self.tokenize(&transcript, usize::MAX).ok()?.sample;
        let closing = self.closing_tokens(&sample).pop()?;
        // Some templates end the text too after the last answer, but not after the others.
        closing
            .iter()
            .copied()
            .find(|&id| Some(id) != self.end_of_text)
            .or(closing.first().copied())
    }

    /// Whether the `sample` teaches to write a token at which the published model stops.
    pub(super) fn has_stop(&self, sample: &Sample) -> bool {
        self.closing_tokens(sample).concat().into_iter().any(|id| self.is_stop(id))
    }

    /// The special tokens at the end of each stretch that counts, from the last.
    fn closing_tokens(&self, sample: &Sample) -> Vec<Vec<u32>> {
        let closing = |(ids, _): (&[u32], bool)| {
            let written = ids.iter().rev().copied().filter(|&id| !self.is_blank(id));
            written.take_while(|&id| self.is_marker(id)).collect()
        };
        sample.stretches().filter(|&(_, counts)| counts).map(closing).collect()
    }

    /// A text of which every token counts, ended by the end-of-text token.
    pub fn text(&self, text: &str) -> Result<Sample> {
        self.completion("", text)
    }

    /// The two joined as they are. The `completion` counts, and the end-of-text token after it.
    pub fn completion(&self, prompt: &str, completion: &str) -> Result<Sample> {
        Ok(self.completion_within(prompt, completion, usize::MAX)?.sample)
    }

    /// Messages with a `role` and a `content`, through the template. `tools` may be null.
    pub fn chat(&self, messages: &[Value], tools: &Value) -> Result<Sample> {
        self.chat_sample(&Chat { tools: tools.clone(), ..Chat::new(messages) })
    }

    /// What counts is what the template's `{% generation %}` marks say. Without those it is each of the assistant's
    /// turns, from the end of its generation prompt to the token that ends it.
    pub fn chat_sample(&self, chat: &Chat) -> Result<Sample> {
        Ok(self.chat_within(chat.clone(), usize::MAX)?.sample)
    }

    /// A row in one of the usual layouts, such as `messages`, `prompt` and `completion`, or `text`.
    pub fn record(&self, record: &Record) -> Result<Sample> {
        let row = Columns::default().row_to_learn(record)?;
        let row = row.ok_or_else(|| record.error("what it has to learn is empty"))?;
        Ok(self.row_within(row, usize::MAX).map_err(|error| record.error(error))?.sample)
    }

    /// No more is tokenized than it takes to keep `max_length` tokens.
    pub(super) fn row_within(&self, row: Row, max_length: usize) -> Result<Kept> {
        match row {
            Row::Text(text) => self.completion_within("", &text, max_length),
            Row::Completion { prompt, completion } => {
                self.completion_within(&prompt, &completion, max_length)
            }
            Row::Chat(chat) => self.chat_within(chat, max_length),
            Row::Prompt(_) => Err(Error::Data("it has a \"prompt\", but no \"completion\"".into())),
        }
    }

    pub(super) fn completion_within(
        &self,
        prompt: &str,
        completion: &str,
        max_length: usize,
    ) -> Result<Kept> {
        let text = [prompt, completion].concat();
        let encoded = encode_start(&self.tokenizer, &text, true, max_length.saturating_add(1))?;
        let first = tokens_in(encoded.get_offsets(), 0, &(prompt.len()..text.len())).start;
        let tokens = without_repeats(&encoded);
        let mut ids = encoded.get_ids()[tokens.clone()].to_vec();
        if ids.last() != self.end_of_text.as_ref() {
            ids.extend(self.end_of_text);
        }
        let counts = (tokens.start..).take(ids.len()).map(|index| index >= first).collect();
        let is_cut = ids.len() > max_length;
        let mut sample = Sample { ids, counts };
        sample.truncate(max_length);
        Ok(Kept { sample, is_cut })
    }

    fn chat_within(&self, chat: Chat, max_length: usize) -> Result<Kept> {
        let transcript = self.transcribe(chat, false)?;
        if transcript.counted.is_empty() {
            return Err(Error::Data("it has no message of the assistant to learn".into()));
        }
        self.tokenize(&transcript, max_length)
    }

    /// The first `max_length` tokens of a chat.
    pub(super) fn chat_ids(&self, chat: Chat, max_length: usize) -> Result<Vec<u32>> {
        Ok(self.tokenize(&self.transcribe(chat, false)?, max_length)?.sample.ids)
    }

    fn transcriber(&self) -> Result<Transcriber<'_>> {
        let remedy = "start from an instruction-tuned model, or give model.chat_template";
        let template = self
            .template()
            .ok_or_else(|| Error::Config(format!("the model has no chat template; {remedy}")))?;
        Ok(Transcriber {
            template,
            tokenizer: &self.tokenizer,
            allows_dropped_text: self.allows_dropped_text,
        })
    }

    fn transcribe(&self, mut chat: Chat, add_generation_prompt: bool) -> Result<Transcript> {
        chat.add_system(&self.system);
        for (name, value) in &self.variables {
            chat.variables.entry(name).or_insert_with(|| value.clone());
        }
        self.transcriber()?.transcribe(&chat, add_generation_prompt)
    }

    fn tokenize(&self, transcript: &Transcript, max_length: usize) -> Result<Kept> {
        let encoded = encode_start(&self.tokenizer, &transcript.text, false, max_length)?;
        let (ids, offsets) = (encoded.get_ids(), encoded.get_offsets());
        let mut counts = vec![false; ids.len()];
        let mut latest_start = 0;
        for bytes in &transcript.counted {
            let mut tokens = tokens_in(offsets, latest_start, bytes);
            latest_start = tokens.start;
            if !transcript.is_marked {
                tokens.end = self.end_of_turn_in(ids, &tokens);
            }
            counts[tokens].fill(true);
        }
        // The last answers may not have been tokenized at all.
        let end_of_answers = transcript.counted.iter().map(|bytes| bytes.end).max().unwrap_or(0);
        let is_cut = counts.iter().skip(max_length).any(|&counts| counts)
            || offsets.get(max_length).is_some_and(|&(from, _)| from < end_of_answers);
        let mut sample = Sample { ids: ids.into(), counts };
        sample.truncate(max_length);
        Ok(Kept { sample, is_cut })
    }

    /// Some templates end a turn only by what they write next, such as the token of the next speaker.
    fn end_of_turn_in(&self, ids: &[u32], turn: &Range<usize>) -> usize {
        let Some(next) = (turn.end..ids.len()).find(|&index| !self.is_blank(ids[index])) else {
            return turn.end;
        };
        let is_end = match ids[turn.clone()].last() {
            Some(&last) if self.is_marker(last) => {
                next == turn.end && !self.is_stop(last) && self.is_stop(ids[next])
            }
            _ => self.is_marker(ids[next]),
        };
        if is_end { next + 1 } else { turn.end }
    }

    /// The ids of a `text` for a model to continue.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let encoded = self.tokenizer.encode_fast(text, true).map_err(Error::other)?;
        let ids = &encoded.get_ids()[without_repeats(&encoded)];
        // Some tokenizers close every text.
        let is_closed = ids.len() > 1 && ids.last() == self.end_of_text.as_ref();
        Ok(ids[..ids.len() - usize::from(is_closed)].to_vec())
    }

    /// The ids of these `messages` for the assistant to answer.
    pub fn chat_prompt(&self, messages: &[Value]) -> Result<Vec<u32>> {
        self.question(Chat::new(messages))
    }

    /// The ids of a `chat` for the assistant to answer.
    pub fn question(&self, chat: Chat) -> Result<Vec<u32>> {
        let text = self.transcribe(Chat { prompt_len: chat.messages.len(), ..chat }, true)?.text;
        Ok(self.tokenizer.encode_fast(text, false).map_err(Error::other)?.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, true).map_err(Error::other)
    }

    /// The text of `ids`, with any special tokens.
    pub fn decode_all(&self, ids: &[u32]) -> Result<String> {
        self.tokenizer.decode(ids, false).map_err(Error::other)
    }

    fn is_blank(&self, id: u32) -> bool {
        self.decode_all(&[id]).is_ok_and(|text| text.trim().is_empty())
    }

    fn is_stop(&self, id: u32) -> bool {
        self.stop_tokens.contains(&id) || Some(id) == self.end_of_text
    }

    /// Whether the token was added to the vocabulary to give a chat its structure.
    pub(crate) fn is_marker(&self, id: u32) -> bool {
        self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }
}

/// All tokens but those that the tokenizer has added at an end of a text which has the same one there.
fn without_repeats(encoded: &Encoding) -> Range<usize> {
    let (ids, is_added) = (encoded.get_ids(), encoded.get_special_tokens_mask());
    let is_start_repeated = is_added.starts_with(&[1, 0]) && ids[0] == ids[1];
    let is_end_repeated = is_added.ends_with(&[0, 1]) && ids[ids.len() - 1] == ids[ids.len() - 2];
    usize::from(is_start_repeated)..ids.len() - usize::from(is_end_repeated)
}

/// The tokens, from the one at `first` on, that have any of these `bytes` of the text. An empty range is where
/// they would be.
fn tokens_in(offsets: &[Offsets], first: usize, bytes: &Range<usize>) -> Range<usize> {
    let is_before = |&&(from, to): &&Offsets| from < bytes.start && to <= bytes.start;
    let start = first + offsets[first..].iter().take_while(is_before).count();
    start..start + offsets[start..].iter().take_while(|&&(from, _)| from < bytes.end).count()
}
