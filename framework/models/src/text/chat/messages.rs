//! Messages as people write them, and as templates expect them.

use candle_lightning::{Error, Result};
use serde_json::{Map, Value, json};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// As in `transformers`, the first of these that a message has is its reasoning.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Templates disagree on how one and the same message is to be written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// The content is one text, and a call's arguments are an object.
    Usual,
    /// So, but a message of only calls has an empty content.
    AlwaysContent,
    /// With lists of parts and arguments in JSON text, if the user has those.
    AsWritten,
}

impl Spelling {
    /// In the order in which they are tried.
    pub const ALL: [Self; 3] = [Self::Usual, Self::AlwaysContent, Self::AsWritten];

    pub fn of(self, messages: &[Value]) -> Result<Vec<Value>> {
        if messages.is_empty() {
            return Err(Error::Data("it has no messages".into()));
        }
        let spell = |(index, message)| self.spell(message).map_err(|what| problem(index, what));
        messages.iter().enumerate().map(spell).collect()
    }

    fn spell(self, message: &Value) -> Result<Value, String> {
        let mut fields =
            message.as_object().ok_or("is not an object with a role and a content")?.clone();
        // Some writers give every message all the fields that any has.
        fields
            .retain(|key, value| !value.is_null() && (key != "tool_calls" || *value != json!([])));
        check(&fields)?;
        if self != Self::AsWritten {
            join_parts(&mut fields)?;
            fields.get_mut("tool_calls").map(parse_calls).transpose()?;
        }
        if self == Self::AlwaysContent {
            fields.entry("content").or_insert("".into());
        }
        if let Some(reasoning) = REASONING_KEYS.iter().find_map(|&key| fields.get(key)).cloned() {
            fields.entry("thinking").or_insert(reasoning.clone());
            fields.insert("reasoning_content".into(), reasoning);
        }
        Ok(fields.into())
    }
}

pub(super) fn problem(index: usize, what: impl std::fmt::Display) -> Error {
    Error::Data(format!("message {} {what}", index + 1))
}

pub(super) fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
}

/// Whether the user has left an answer to be learnt. OpenAI's files mark a bad one by its `weight`, and Axolotl's by `train`.
pub(super) fn is_wanted(message: &Value) -> bool {
    message["weight"].as_f64() != Some(0.)
        && message["weight"] != false
        && message["train"] != false
}

/// The calls of a message, each with its `name` and its `arguments`.
pub(super) fn calls(message: &Value) -> impl Iterator<Item = &Value> {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    calls.map(|call| call.get("function").unwrap_or(call))
}

fn check(fields: &Map<String, Value>) -> Result<(), String> {
    let role = fields.get("role").ok_or("has no role")?;
    if !ROLES.iter().any(|known| role == known) {
        return Err(format!("has the unknown role {role}; the roles are {}", ROLES.join(", ")));
    }
    if fields.contains_key("function_call") {
        return Err("has a function_call, which no template reads; give it in tool_calls".into());
    }
    let is_flag = |weight: &Value| weight.is_boolean() || matches!(weight.as_f64(), Some(0. | 1.));
    if let Some(weight) = fields.get("weight").filter(|weight| !is_flag(weight)) {
        return Err(format!("has the weight {weight:.60}; it must be 0 or 1"));
    }
    match fields.get("content") {
        Some(Value::String(_) | Value::Array(_)) => Ok(()),
        Some(_) if is_result(fields) => Ok(()),
        Some(other) => Err(format!("has the content {other:.60}, which is not text")),
        None if fields.contains_key("tool_calls") => Ok(()),
        None => Err("has no content".into()),
    }
}

/// A tool's result may be any JSON.
fn is_result(fields: &Map<String, Value>) -> bool {
    fields["role"] == "tool" || fields["role"] == "ipython"
}

fn join_parts(fields: &mut Map<String, Value>) -> Result<(), String> {
    let Some(Value::Array(parts)) = fields.get("content") else { return Ok(()) };
    let (mut content, mut reasoning) = (String::new(), String::new());
    for part in parts {
        match (part["text"].as_str(), part["thinking"].as_str()) {
            (Some(text), _) => content.push_str(text),
            (_, Some(thought)) => reasoning.push_str(thought),
            _ if is_result(fields) => return Ok(()),
            _ => return Err("has a part that is not text".into()),
        }
    }
    fields.insert("content".into(), content.into());
    if !reasoning.is_empty() {
        fields.insert("reasoning_content".into(), reasoning.into());
    }
    Ok(())
}

/// OpenAI's files have the arguments as JSON text, and some tables all of the calls.
fn parse_calls(calls: &mut Value) -> Result<(), String> {
    parse_text(calls).map_err(|error| format!("has tool_calls that are not JSON: {error}"))?;
    for call in calls.as_array_mut().ok_or("has tool_calls that are not a list")? {
        let place =
            if call.get("function").is_some() { "/function/arguments" } else { "/arguments" };
        if let Some(arguments) = call.pointer_mut(place) {
            parse_text(arguments)
                .map_err(|error| format!("has a call whose arguments are not JSON: {error}"))?;
        }
    }
    Ok(())
}

fn parse_text(value: &mut Value) -> serde_json::Result<()> {
    *value = match value.as_str().map(str::trim) {
        None => return Ok(()),
        Some("") => json!({}),
        Some(text) => serde_json::from_str(text)?,
    };
    Ok(())
}
