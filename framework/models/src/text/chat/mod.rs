//! A chat, and which bytes of its text the model must write.

mod dropped;
mod messages;
mod turns;

use std::collections::BTreeMap;
use std::ops::Range;

use candle_lightning::data::Seen;
use candle_lightning::{Error, Result};
use messages::{Spelling, is_answer, is_wanted, problem};
use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;
use turns::{Rendered, Turn};

use super::template::{ChatTemplate, Context};

/// Messages, with what else a template is told of them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// Each has a `role` and a `content`. An answer may have `reasoning_content`, `tool_calls`, and a `weight` of 0.
    pub messages: Vec<Value>,
    /// The functions that the assistant may call: a list, or null.
    pub tools: Value,
    /// For the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// How many of the messages are only the prompt, so that their answers do not count.
    pub prompt_len: usize,
}

/// A chat's text.
pub(super) struct Transcript {
    pub text: String,
    /// The bytes that the model must write, in their order.
    pub counted: Vec<Range<usize>>,
    /// Whether the template's own marks say so. Otherwise a turn may be ended by the token after it.
    pub is_marked: bool,
}

struct Attempt {
    transcript: Transcript,
    /// Says what the template has left out, if anything.
    dropped: Option<Error>,
}

/// How to write a chat down.
#[derive(Clone, Copy)]
pub(super) struct Transcriber<'a> {
    pub template: &'a ChatTemplate,
    pub tokenizer: &'a Tokenizer,
    pub allows_dropped_text: bool,
}

impl Chat {
    /// Without tools.
    pub fn new(messages: impl Into<Vec<Value>>) -> Self {
        Self { messages: messages.into(), ..Self::default() }
    }

    /// Puts a system message first, unless `text` is empty or the chat has one.
    pub fn add_system(&mut self, text: &str) {
        let has_one = self.messages.first().is_some_and(|first| first["role"] == "system");
        if !has_one && !text.trim().is_empty() {
            self.messages.insert(0, json!({ "role": "system", "content": text }));
            self.prompt_len += usize::from(self.prompt_len > 0);
        }
    }

    /// What it is known by from one run to the next: who says what.
    pub(super) fn identity(&self) -> u64 {
        let said =
            self.messages.iter().map(|one| [&one["role"], &one["content"], &one["tool_calls"]]);
        Seen::hash_of(&Vec::from_iter(said))
    }

    /// Whether the assistant speaks after the prompt.
    pub(super) fn has_answer(&self) -> bool {
        self.messages[self.prompt_len..].iter().any(is_answer)
    }

    /// The numbers of the messages to learn.
    pub(super) fn counted(&self) -> impl DoubleEndedIterator<Item = usize> {
        (self.prompt_len..self.messages.len()).filter(|&index| self.is_counted(index))
    }

    fn is_counted(&self, index: usize) -> bool {
        let message = &self.messages[index];
        index >= self.prompt_len && is_answer(message) && is_wanted(message)
    }

    /// The chat before its completion, or else before the answers at its end.
    pub(super) fn into_question(mut self) -> Self {
        let asked = self.messages.iter().rposition(|message| !is_answer(message));
        let len =
            if self.prompt_len > 0 { self.prompt_len } else { asked.map_or(0, |last| last + 1) };
        self.messages.truncate(len);
        Self { prompt_len: len, ..self }
    }
}

impl Transcriber<'_> {
    /// In the first spelling of the messages that the template takes whole. With `add_generation_prompt` the text ends
    /// where the next answer starts.
    pub fn transcribe(&self, chat: &Chat, add_generation_prompt: bool) -> Result<Transcript> {
        // Templates take an empty list for tools, and announce them.
        let tools = if chat.tools == Value::Array(Vec::new()) { &Value::Null } else { &chat.tools };
        let context = Context { tools, variables: &chat.variables, add_generation_prompt };
        let mut tried: Vec<Vec<Value>> = Vec::new();
        let (mut refusal, mut partial) = (None, Vec::new());
        for spelling in Spelling::ALL {
            let messages = spelling.of(&chat.messages)?;
            if tried.contains(&messages) {
                continue;
            }
            match self.attempt(chat, &messages, context) {
                Ok(Attempt { transcript, dropped: None }) => return Ok(transcript),
                Ok(attempt) => partial.push(attempt),
                // The first spellings may fail only because the template does not take them.
                Err(error) if spelling != Spelling::AsWritten => refusal = Some(error),
                Err(_) => {}
            }
            tried.push(messages);
        }
        // What a text lacks says more than a template's error.
        match partial.into_iter().rev().max_by_key(|attempt| attempt.transcript.text.len()) {
            Some(Attempt { dropped: Some(error), .. }) if !self.allows_dropped_text => Err(error),
            Some(attempt) => Ok(attempt.transcript),
            None => Err(refusal.expect("the usual spelling has been tried")),
        }
    }

    /// `messages` are those of the `chat` in one spelling.
    fn attempt(&self, chat: &Chat, messages: &[Value], context: Context) -> Result<Attempt> {
        let whole = self.template.trace(messages, context)?;
        if whole.has_printed_parts {
            let name = self.template.name(context.tools);
            return Err(Error::Data(format!("{name} takes no content that is a list of parts")));
        }
        let rendered = Rendered { template: self.template, context, messages, whole };
        let turns = rendered.turns(self.tokenizer)?;
        let dropped = dropped::check(&rendered, &turns, chat.counted().next_back()).err();
        Ok(Attempt { transcript: transcript(chat, rendered, &turns)?, dropped })
    }
}

fn transcript(
    chat: &Chat,
    rendered: Rendered,
    turns: &BTreeMap<usize, Turn>,
) -> Result<Transcript> {
    for (&index, _) in turns.iter().filter(|(_, turn)| turn.is_empty()) {
        let is_merged = index > 0 && turns.contains_key(&(index - 1));
        if is_merged && chat.is_counted(index) != chat.is_counted(index - 1) {
            let name = rendered.template.name(rendered.context.tools);
            let why =
                format!("is merged into the one before by {name}, but only one of them counts");
            return Err(problem(index, why));
        }
    }
    let text = rendered.whole.text;
    let mut counted = Vec::new();
    if let Some(marks) = &rendered.whole.marks {
        // A mark is of the latest answer, even if it is written after that, as a last end token may be.
        let starts = turns.iter().filter_map(|(&index, turn)| Some((turn.first()?.start, index)));
        let answers = BTreeMap::from_iter(starts);
        let is_counted = |mark: &&Range<usize>| {
            let answer = answers.range(..mark.end).next_back().or(answers.first_key_value());
            !mark.is_empty() && answer.is_some_and(|(_, &index)| chat.is_counted(index))
        };
        counted.extend(marks.iter().filter(is_counted).cloned());
    } else {
        for turn in chat.counted().filter_map(|index| turns.get(&index)) {
            // What separates turns is not the model's to write.
            let trimmed = |bytes: &Range<usize>| {
                bytes.start..bytes.start + text[bytes.clone()].trim_end().len()
            };
            counted.extend(turn.iter().map(trimmed));
        }
    }
    counted.sort_by_key(|bytes| bytes.start);
    Ok(Transcript { text, counted, is_marked: rendered.whole.marks.is_some() })
}
