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

/// Every text within a value.
fn texts_of(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(texts_of).collect(),
        Value::Object(fields) => fields.values().flat_map(texts_of).collect(),
        _ => Vec::new(),
    }
}

/// `messages` are those that were `rendered`, in the usual spelling. Of the answers before the `last` that counts,
/// templates may drop the reasoning, and what they say beside a call.
pub(super) fn check(
    rendered: &Rendered,
    messages: &[Value],
    turns: &BTreeMap<usize, Turn>,
    last: Option<usize>,
) -> Result<()> {
    let Rendered { template, context, whole, .. } = rendered;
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
            let is_shown = |text: &&str| is_shown(text, &place, &frame, &outside_answers);
            let is_missing = !texts_of(&message["content"]).iter().all(is_shown);
            is_missing.then(|| format!("the role {}", message["role"]))
        };
        if let Some(what) = missing {
            return Err(problem(index, format!("has {what}, which {name} leaves out; {REMEDY}")));
        }
    }
    Ok(())
}

/// Templates take switches such as `/no_think` out of a system message, and may move it into a question. So it is
/// enough that its longest word is in its `own` stretch or in the `frame`, or that all of it is anywhere `outside_answers`.
fn is_shown(text: &str, own: &str, frame: &str, outside_answers: &str) -> bool {
    let Some(longest) = words(text).max_by_key(|word| word.len()) else { return true };
    let stands_alone = |place: &str, sought: &str| {
        place.match_indices(sought).any(|(at, _)| {
            !place[..at].ends_with(char::is_alphanumeric)
                && !place[at + sought.len()..].starts_with(char::is_alphanumeric)
        })
    };
    has_words(own, &[longest])
        || stands_alone(frame, longest)
        || stands_alone(outside_answers, text.trim())
}

fn missing_from_answer(answer: &Value, turn: &str, is_last: bool) -> Option<String> {
    let text = |key: &str| answer[key].as_str().unwrap_or_default();
    let (reasoning, content) = (text("reasoning_content"), text("content"));
    let names = Vec::from_iter(calls(answer).filter_map(|call| call["name"].as_str()));
    let reply = content.rsplit("</think>").next().unwrap_or_default();
    let has_all = |texts: &[&str]| {
        // The order of the reasoning, the content and the calls is the template's choice.
        (0..texts.len()).any(|first| has_words(turn, &[&texts[first..], &texts[..first]].concat()))
    };
    let mut arguments = calls(answer).flat_map(|call| texts_of(&call["arguments"]));
    let what = if !has_words(turn, &names) {
        "tool_calls"
    } else if (is_last || names.is_empty()) && !has_words(turn, &[reply]) {
        "a content"
    } else if !is_last {
        return None;
    } else if !has_all(&[reasoning, content]) {
        "reasoning"
    } else if !has_all(&[reply, &names.join(" ")])
        || !arguments.all(|text| has_words(turn, &[text]))
    {
        "tool_calls"
    } else {
        return None;
    };
    Some(what.into())
}
