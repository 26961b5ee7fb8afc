//! Noticing what a template leaves out. Templates pass over what they do not know, and the model would learn from
//! the rest.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_lightning::{Error, Result};
use serde_json::Value;

use super::messages::{calls, is_answer, problem};
use super::turns::{Rendered, Turn};
use crate::text::template::trace::Part;

const REMEDY: &str = "use a template that has a place for it, or set data.allow_dropped_text";

/// Templates trim, quote and split a text, and put tags of their own around reasoning. So only its words are sought.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split("<think>").flat_map(|piece| piece.split("</think>"));
    let is_between =
        |mark: char| mark.is_whitespace() || mark.is_control() || mark.is_ascii_punctuation();
    pieces.flat_map(move |piece| piece.split(is_between)).filter(|word| !word.is_empty())
}

/// Whether `place` has all words of the `texts`, in their order.
fn has_words(place: &str, texts: &[&str]) -> bool {
    has_in_order(place, texts.iter().map(|text| text.trim())) || {
        let words = texts.iter().flat_map(|text| words(text)).map(str::to_lowercase);
        has_in_order(&place.to_lowercase(), words)
    }
}

fn has_in_order(mut place: &str, mut pieces: impl Iterator<Item: AsRef<str>>) -> bool {
    pieces.all(|piece| place.split_once(piece.as_ref()).map(|(_, rest)| place = rest).is_some())
}

/// How often `sought` is in `place`, and not as a part of a longer word.
fn count_alone(place: &str, sought: &str) -> usize {
    let stands_alone = |&(at, _): &(usize, &str)| {
        !place[..at].ends_with(char::is_alphanumeric)
            && !place[at + sought.len()..].starts_with(char::is_alphanumeric)
    };
    place.match_indices(sought).filter(stands_alone).count()
}

/// Every text and integer within a value. Floats have too many spellings.
fn leaves(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Number(number) if !number.is_f64() => vec![number.to_string()],
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values().flat_map(leaves).collect(),
        _ => Vec::new(),
    }
}

/// The texts of a message, apart from its reasoning and its calls.
fn contents(message: &Value) -> Vec<String> {
    let content = &message["content"];
    match content.as_array().filter(|parts| parts.iter().any(|part| part["text"].is_string())) {
        Some(parts) => parts.iter().flat_map(|part| leaves(&part["text"])).collect(),
        None => leaves(content),
    }
}

/// Of the answers before the `last` that counts, templates may drop the reasoning, and what they say beside a call.
pub(super) fn check(
    rendered: &Rendered,
    turns: &BTreeMap<usize, Turn>,
    last: Option<usize>,
) -> Result<()> {
    let Rendered { template, context, messages, whole } = rendered;
    let name = template.name(context.tools);
    if !context.tools.is_null() && !whole.has_read_tools {
        return Err(Error::Data(format!("it has tools, which {name} leaves out; {REMEDY}")));
    }
    let text_of = |turn: &[Range<usize>]| {
        String::from_iter(turn.iter().map(|bytes| &whole.text[bytes.clone()]))
    };
    let mut own = vec![String::new(); messages.len()];
    let mut frame = String::new();
    for stretch in &whole.stretches {
        let text = &whole.text[stretch.bytes.clone()];
        match stretch.part {
            Part::Message(index) => own[index].push_str(text),
            _ => frame.push_str(text),
        }
    }
    let mut outside_answers = String::new();
    let mut copied = 0;
    for bytes in turns.values().flatten() {
        outside_answers.push_str(whole.text.get(copied..bytes.start).unwrap_or_default());
        copied = bytes.end;
    }
    outside_answers.push_str(&whole.text[copied..]);
    // A message that the template has merged into the one before is in that one's text.
    let mut place = String::new();
    for (index, message) in messages.iter().enumerate() {
        let text = turns.get(&index).map_or(std::mem::take(&mut own[index]), |turn| text_of(turn));
        if !text.is_empty() || index == 0 || messages[index - 1]["role"] != message["role"] {
            place = text;
        }
        let missing = if is_answer(message) {
            missing_from_answer(message, &place, last == Some(index))
        } else {
            let is_shown = |text: &String| is_shown(text, &place, &frame, &outside_answers);
            let is_missing = !contents(message).iter().all(is_shown);
            is_missing.then(|| format!("the role {}", message["role"]))
        };
        if let Some(what) = missing {
            return Err(problem(index, format!("has {what}, which {name} leaves out; {REMEDY}")));
        }
    }
    Ok(())
}

/// A message is in its `own` stretch, in the `frame`, or moved as it is into another message `outside_answers`.
fn is_shown(text: &str, own: &str, frame: &str, outside_answers: &str) -> bool {
    // Templates take switches such as `/no_think` out of a system message.
    let without_switches =
        || Vec::from_iter(text.split_whitespace().filter(|word| !word.starts_with('/')));
    own.contains(text.trim())
        || has_words(own, &without_switches())
        || has_words(frame, &without_switches())
        || count_alone(outside_answers, text.trim()) > 0
}

fn missing_from_answer(answer: &Value, turn: &str, is_last: bool) -> Option<String> {
    let reasoning = answer["reasoning_content"].as_str().unwrap_or_default();
    let content = &contents(answer).join(" ");
    let reply = content.rsplit("</think>").next().unwrap_or_default();
    let has_calls = calls(answer).next().is_some();
    let has_both =
        || has_words(turn, &[reasoning, content]) || has_words(turn, &[content, reasoning]);
    let what = if has_calls && !has_all_calls(answer, turn, [reasoning, reply]) {
        "tool_calls"
    } else if (is_last || !has_calls) && !has_words(turn, &[reply]) {
        "a content"
    } else if is_last && !has_both() {
        "reasoning"
    } else {
        return None;
    };
    Some(what.into())
}

/// The `texts` of an answer often name the function that it calls, which does not show that the call is there.
fn has_all_calls(answer: &Value, turn: &str, texts: [&str; 2]) -> bool {
    let shown = Vec::from_iter(texts.into_iter().filter(|text| has_words(turn, &[text])));
    let mut times_called = BTreeMap::new();
    for name in calls(answer).filter_map(|call| call["name"].as_str()) {
        *times_called.entry(name).or_insert(0) += 1;
    }
    let is_named = |(name, calls): (&str, usize)| {
        let mentions: usize = shown.iter().map(|text| count_alone(text, name)).sum();
        count_alone(turn, name) >= mentions + calls
    };
    let mut arguments = calls(answer).flat_map(|call| leaves(&call["arguments"]));
    times_called.into_iter().all(is_named) && arguments.all(|text| has_words(turn, &[&text]))
}
