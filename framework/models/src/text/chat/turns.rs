//! Where in a chat's text each of the assistant's turns is, from the end of its generation prompt.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use candle_lightning::{Error, Result};
use serde_json::Value;
use tokenizers::Tokenizer;

use super::messages::is_answer;
use crate::text::template::trace::{Part, Rendering};
use crate::text::template::{ChatTemplate, Context};

/// The bytes of one answer. There are several ranges if tools reply within the turn, and none if the template has
/// merged the answer into the one before, or left it out.
pub(super) type Turn = Vec<Range<usize>>;

/// A chat and its text.
pub(super) struct Rendered<'a> {
    pub template: &'a ChatTemplate,
    pub context: Context<'a>,
    pub messages: &'a [Value],
    pub whole: Rendering,
}

/// The length of the longest start that two texts share.
fn shared_len(first: &str, second: &str) -> usize {
    let pairs = first.chars().zip(second.chars());
    pairs.take_while(|(a, b)| a == b).map(|(shared, _)| shared.len_utf8()).sum()
}

/// Whether the answer at `index` has no iteration of its own, and is not merged into the one before. The template may
/// collect its text in a variable or a macro, loop over pairs, or write the last message after its loop.
fn has_no_place(index: usize, turns: &BTreeMap<usize, Turn>) -> bool {
    (0..=index).rev().map_while(|answer| turns.get(&answer)).all(Turn::is_empty)
}

impl Rendered<'_> {
    /// By the answers' numbers among the messages.
    pub fn turns(&self, tokenizer: &Tokenizer) -> Result<BTreeMap<usize, Turn>> {
        let answers = (0..self.messages.len()).filter(|&index| is_answer(&self.messages[index]));
        let mut turns = BTreeMap::from_iter(answers.map(|index| (index, Turn::new())));
        for stretch in &self.whole.stretches {
            if let Part::Message(index) = stretch.part
                && let Some(turn) = turns.get_mut(&index)
            {
                turn.push(stretch.bytes.clone());
            }
        }
        let is_late =
            turns.first_key_value().is_some_and(|(&first, turn)| self.is_late(first, turn));
        let untraced =
            turns.keys().copied().filter(|&index| is_late || has_no_place(index, &turns));
        let untraced = Vec::from_iter(untraced);
        turns.retain(|index, _| untraced.binary_search(index).is_err());
        if self.whole.marks.is_none() {
            self.skip_prompts(&mut turns, tokenizer)?;
        }
        for index in untraced {
            turns.insert(index, self.by_prefixes(index)?);
        }
        Ok(turns)
    }

    /// Whether the template holds the answer at `index` back, and writes it when its `turn` is over.
    fn is_late(&self, index: usize, turn: &Turn) -> bool {
        let text = &self.whole.text;
        let content = self.messages[index]["content"].as_str().unwrap_or_default().trim();
        let is_within = turn.iter().any(|bytes| text[bytes.clone()].contains(content));
        !is_within && turn.last().is_some_and(|last| text[last.end..].contains(content))
    }

    /// The chat as it was after this many messages.
    fn prefix(&self, len: usize, add_generation_prompt: bool) -> Result<Rendering> {
        self.template
            .trace(&self.messages[..len], Context { add_generation_prompt, ..self.context })
    }

    /// What the answer at `index` adds to its prompt. It renders the chat twice for each answer, so it serves only
    /// those that cannot be traced.
    fn by_prefixes(&self, index: usize) -> Result<Turn> {
        let end_of = |prefix: Rendering| shared_len(&prefix.text, &self.whole.text);
        let bytes = end_of(self.prefix(index, true)?)..end_of(self.prefix(index + 1, false)?);
        Ok(Vec::from_iter(Some(bytes).filter(|bytes| !bytes.is_empty())))
    }

    /// Takes from the start of each turn what its generation prompt would have written. That depends on who has
    /// spoken before, so there is one more rendering for each such role.
    fn skip_prompts(&self, turns: &mut BTreeMap<usize, Turn>, tokenizer: &Tokenizer) -> Result<()> {
        let mut prompts = BTreeMap::new();
        for (&index, turn) in turns {
            let Some(first) = turn.first_mut() else { continue };
            let speaker = self.messages[..index].last().and_then(|last| last["role"].as_str());
            let prompt = match prompts.entry(speaker) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.generation_prompt(index, first.start)?),
            };
            first.start += prompt_len(&self.whole.text[first.clone()], prompt, tokenizer)?;
        }
        Ok(())
    }

    /// What the template adds to ask for the answer at `index`, whose turn is at byte `start`.
    fn generation_prompt(&self, index: usize, start: usize) -> Result<String> {
        // Few templates take a chat without a question.
        let asked = self.prefix(index, true).or_else(|_| self.prefix(self.messages.len(), true))?;
        let latest_before = |rendering: &Rendering, end: usize| {
            let mut stretches = rendering.stretches.iter().rev();
            let latest = stretches.find(|one| one.part != Part::Frame && one.bytes.start < end);
            latest.map_or(0..0, |stretch| stretch.bytes.clone())
        };
        let in_prompt = latest_before(&asked, asked.text.len());
        let before_turn = &self.whole.text[latest_before(&self.whole, start).start..start];
        // Some write the prompt within their loop, and others write the last question differently.
        let added = asked.text[in_prompt.start..].strip_prefix(before_turn);
        Ok(added.unwrap_or(&asked.text[in_prompt.end..]).into())
    }
}

/// How many bytes of a `turn` its generation `prompt` provides. The prompt may go on where the turn does not, as
/// into reasoning that an earlier answer no longer has. Then only its whole tokens count.
fn prompt_len(turn: &str, prompt: &str, tokenizer: &Tokenizer) -> Result<usize> {
    if turn.starts_with(prompt) {
        return Ok(prompt.len());
    }
    let (unspaced, prompt) = (turn.trim_start(), prompt.trim_start());
    let mut shared = shared_len(unspaced, prompt);
    if shared < prompt.len() {
        let encoded = tokenizer.encode(prompt, false).map_err(Error::other)?;
        let ends = encoded.get_offsets().iter().map(|&(_, end)| end);
        shared = ends.filter(|&end| end <= shared).max().unwrap_or(0);
    }
    Ok(if shared == 0 { 0 } else { turn.len() - unspaced.len() + shared })
}
