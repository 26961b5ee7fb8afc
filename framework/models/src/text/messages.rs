//! The messages of a chat, and where in its text the assistant speaks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use candle_lightning::{Error, Result};
use serde_json::{Value, json};

use super::ChatTemplate;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// A message's number stands between these in its [`label`]. They are noncharacters, which no text has.
const LABEL_START: char = '\u{fdd0}';
const LABEL_END: char = '\u{fdd1}';

/// A chat whose messages have been checked, with its text.
pub(super) struct Chat<'a> {
    template: &'a ChatTemplate,
    messages: Vec<Value>,
    tools: &'a Value,
    pub text: String,
}

fn problem(index: usize, what: String) -> Error {
    Error::Data(format!("message {} {what}", index + 1))
}

/// The message as templates expect it, or else what is wrong with it.
fn checked(message: &Value) -> Result<Value, String> {
    let mut fields =
        message.as_object().ok_or("is not an object with a role and a content")?.clone();
    // Some writers give every message all the fields that any has.
    fields.retain(|_, value| !value.is_null());
    let role = fields.get("role").ok_or("has no role")?;
    if !ROLES.iter().any(|known| role == known) {
        return Err(format!("has the unknown role {role}; the roles are {}", ROLES.join(", ")));
    }
    let content = match fields.get("content") {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(parts)) => {
            let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            texts.ok_or("has a part that is not text")?
        }
        None if fields.contains_key("tool_calls") => String::new(),
        None => return Err("has no content".into()),
        Some(other) => return Err(format!("has the content {other:.60}, which is not text")),
    };
    fields.insert("content".into(), content.into());
    Ok(fields.into())
}

/// The bytes that two sequences of characters start with alike.
fn shared_bytes(first: impl Iterator<Item = char>, second: impl Iterator<Item = char>) -> usize {
    first.zip(second).take_while(|(a, b)| a == b).map(|(shared, _)| shared.len_utf8()).sum()
}

/// The bytes of `text` that stand in place of whatever was between `before` and `after`.
fn between(text: &str, before: &str, after: &str) -> Range<usize> {
    let start = shared_bytes(text.chars(), before.chars());
    start..text.len() - shared_bytes(text[start..].chars().rev(), after.chars().rev())
}

/// Shows where the template puts the content of the message at `index`.
fn label(index: usize) -> String {
    format!("{LABEL_START}{index}{LABEL_END}")
}

/// A text from which the labels have been taken.
struct Labelled {
    text: String,
    /// In their order in the text.
    labels: Vec<Label>,
}

#[derive(Clone, Copy)]
struct Label {
    message: usize,
    at: usize,
}

impl Labelled {
    fn new(rendered: &str) -> Self {
        let mut pieces = rendered.split(LABEL_START);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        let mut labels = Vec::new();
        for piece in pieces {
            let (number, rest) = piece.split_once(LABEL_END).unwrap_or(("", piece));
            labels.extend(number.parse().map(|message| Label { message, at: text.len() }));
            text.push_str(rest);
        }
        Self { text, labels }
    }

    /// Where each message has its label, if it has just one.
    fn places(&self) -> BTreeMap<usize, usize> {
        let mut places = BTreeMap::new();
        for &Label { message, at } in &self.labels {
            places.entry(message).and_modify(|place| *place = None).or_insert(Some(at));
        }
        places.into_iter().filter_map(|(message, place)| Some((message, place?))).collect()
    }
}

fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
}

fn content_of(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Makes the `message` say nothing but this `content`.
fn replace(message: &mut Value, content: &str) {
    if is_answer(message) {
        *message = json!({ "role": "assistant" });
    }
    message["content"] = content.into();
}

impl<'a> Chat<'a> {
    pub fn new(template: &'a ChatTemplate, messages: &[Value], tools: &'a Value) -> Result<Self> {
        let check = |(index, message)| checked(message).map_err(|what| problem(index, what));
        let messages: Vec<_> = messages.iter().enumerate().map(check).collect::<Result<_>>()?;
        if messages.is_empty() {
            return Err(Error::Data("it has no messages".into()));
        }
        let text = template.render(&messages, tools, false)?;
        let has_tools = tools.as_array().is_some_and(|tools| !tools.is_empty());
        if has_tools && template.render(&messages, &Value::Null, false)? == text {
            return Err(Error::Data(format!("it has tools, which {} leaves out", template.name())));
        }
        Ok(Self { template, messages, tools, text })
    }

    /// The bytes of the text that the assistant says, from the message at `first` on.
    ///
    /// Templates pass over what they do not know, and the model would learn from the rest. So that is an error.
    pub fn answers(&self, first: usize) -> Result<Vec<Range<usize>>> {
        let shown = self.others_shown();
        let spans = self.spans_at_once();
        let mut answers = Vec::new();
        // A message is looked at on its own, which renders the whole chat, only if these leave a doubt.
        for (index, message) in self.messages.iter().enumerate() {
            let span = spans.get(&index).cloned();
            if !is_answer(message) && !shown.contains(&index) {
                self.span_of(index)?;
            }
            self.check_calls(index, span.clone())?;
            if is_answer(message) && index >= first {
                answers.push(span.map_or_else(|| self.span_of(index), Ok)?);
            }
        }
        Ok(answers)
    }

    fn left_out(&self, index: usize, what: impl std::fmt::Display) -> Error {
        problem(index, format!("has {what}, which {} leaves out", self.template.name()))
    }

    fn labelled(&self, messages: &[Value]) -> Option<Labelled> {
        Some(Labelled::new(&self.template.render(messages, self.tools, false).ok()?))
    }

    /// The messages, other than answers, whose content is in the text.
    fn others_shown(&self) -> BTreeSet<usize> {
        let mut messages = self.messages.clone();
        for (index, message) in
            messages.iter_mut().enumerate().filter(|(_, message)| !is_answer(message))
        {
            replace(message, &label(index));
        }
        let labels = self.labelled(&messages).into_iter().flat_map(|labelled| labelled.labels);
        labels.map(|label| label.message).collect()
    }

    /// The calls of the message at `index` are in the text if its `span` names them, or else if they change it.
    fn check_calls(&self, index: usize, span: Option<Range<usize>>) -> Result<()> {
        let message = &self.messages[index];
        let Some(call) = message["tool_calls"].get(0) else { return Ok(()) };
        let content = content_of(message);
        let name = call["function"]["name"].as_str().or(call["name"].as_str());
        let is_named = name.zip(span).is_some_and(|(name, span)| {
            self.text[span].matches(name).count() > content.matches(name).count()
        });
        if !is_named && self.text_with(index, content)? == self.text {
            return Err(self.left_out(index, "tool_calls"));
        }
        Ok(())
    }

    /// The text if the message at `index` said nothing but this `content`.
    fn text_with(&self, index: usize, content: &str) -> Result<String> {
        let mut messages = self.messages.clone();
        replace(&mut messages[index], content);
        self.template.render(&messages, self.tools, false)
    }

    /// What changes when a label takes the message's place. Searching for the content instead would
    /// find a short answer within the question, and miss one that the template rewrites.
    fn span_of(&self, index: usize) -> Result<Range<usize>> {
        let label = label(index);
        match self.text_with(index, &label)?.split_once(&label) {
            Some((before, after)) => Ok(between(&self.text, before, after)),
            None => {
                Err(self.left_out(index, format_args!("the role {}", self.messages[index]["role"])))
            }
        }
    }

    /// [`Self::span_of`] for many answers, in time that is linear in the chat. The other messages end with labels,
    /// which cut the text into stretches, and then one answer in every stretch is replaced at the same time.
    fn spans_at_once(&self) -> BTreeMap<usize, Range<usize>> {
        let mut spans = BTreeMap::new();
        if self.messages.iter().filter(|message| is_answer(message)).count() < 2 {
            return spans;
        }
        let mut messages = self.messages.clone();
        let mut rounds: Vec<Vec<usize>> = Vec::new();
        let mut answers_in_stretch = 0;
        for (index, message) in messages.iter_mut().enumerate() {
            let content = content_of(message);
            if is_answer(message) {
                rounds.resize(rounds.len().max(answers_in_stretch + 1), Vec::new());
                rounds[answers_in_stretch].push(index);
                answers_in_stretch += 1;
            } else if !content.trim().is_empty() {
                // Before any white space at its end, which templates trim.
                let (words, space) = content.split_at(content.trim_end().len());
                message["content"] = [words, &label(index), space].concat().into();
                answers_in_stretch = 0;
            }
        }
        let Some(cut) = self.labelled(&messages).filter(|cut| cut.text == self.text) else {
            return spans;
        };
        let cuts = cut.places();
        for round in rounds {
            let mut messages = messages.clone();
            round.iter().for_each(|&index| replace(&mut messages[index], &label(index)));
            let Some(probe) = self.labelled(&messages) else { continue };
            spans.extend(self.spans_in(&probe, &cuts));
        }
        spans
    }

    /// Those of the answers whose labels in the `probe` are alone between two `cuts` of the text, or its ends.
    fn spans_in(
        &self,
        probe: &Labelled,
        cuts: &BTreeMap<usize, usize>,
    ) -> Vec<(usize, Range<usize>)> {
        /// One place, in the probe and in the text.
        #[derive(Clone, Copy)]
        struct Cut {
            in_probe: usize,
            in_text: usize,
        }
        let once = probe.places();
        let is_useful = |label: &&Label| {
            self.messages.get(label.message).is_some_and(is_answer)
                || (cuts.contains_key(&label.message) && once.contains_key(&label.message))
        };
        let labels: Vec<_> = probe.labels.iter().filter(is_useful).collect();
        let cut_at =
            |label: &&Label| Some(Cut { in_probe: label.at, in_text: *cuts.get(&label.message)? });
        let span_of = |(position, &&Label { message, at }): (usize, &&Label)| {
            if cuts.contains_key(&message) || !once.contains_key(&message) {
                return None;
            }
            let from =
                labels[..position].last().map_or(Some(Cut { in_probe: 0, in_text: 0 }), cut_at)?;
            let end = Cut { in_probe: probe.text.len(), in_text: self.text.len() };
            let to = labels.get(position + 1).map_or(Some(end), cut_at)?;
            let stretch = self.text.get(from.in_text..to.in_text)?;
            let span =
                between(stretch, &probe.text[from.in_probe..at], &probe.text[at..to.in_probe]);
            Some((message, from.in_text + span.start..from.in_text + span.end))
        };
        labels.iter().enumerate().filter_map(span_of).collect()
    }
}
