//! Messages as people write them, and as templates expect them.

use candle_lightning::{Error, Result};
use serde_json::{Map, Value, json};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// The first of these that is not empty is a message's reasoning. Templates read the first two.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Templates disagree on how one and the same message is to be written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spelling {
    /// A call's arguments are an object, and the content is one text unless it has several parts.
    Usual,
    /// The parts are joined.
    OneText,
    /// So, and a message of only calls has an empty content.
    AlwaysText,
    /// With lists of one part and arguments in JSON text, if the user has those.
    AsWritten,
}

impl Spelling {
    /// In the order in which they are tried.
    pub const ALL: [Self; 4] = [Self::Usual, Self::OneText, Self::AlwaysText, Self::AsWritten];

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
        let mut reasoning = REASONING_KEYS.iter().filter_map(|&key| fields.get(key));
        let mut reasoning =
            reasoning.clone().find(|text| *text != "").or(reasoning.next()).cloned();
        if let Some(parts) = Parts::of(&fields)? {
            let is_kept = self == Self::AsWritten || (self == Self::Usual && parts.texts > 1);
            if !is_kept {
                fields.insert("content".into(), parts.text.into());
            }
            reasoning = parts.reasoning.map(Value::from).or(reasoning);
        }
        if self != Self::AsWritten {
            fields.get_mut("tool_calls").map(parse_calls).transpose()?;
        }
        if self == Self::AlwaysText {
            fields.entry("content").or_insert("".into());
        }
        if let Some(reasoning) = reasoning {
            fields.insert("thinking".into(), reasoning.clone());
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

/// A content that is a list.
#[derive(Default)]
struct Parts {
    text: String,
    /// How many parts that is made of.
    texts: usize,
    reasoning: Option<String>,
}

impl Parts {
    fn of(fields: &Map<String, Value>) -> Result<Option<Self>, String> {
        let Some(Value::Array(list)) = fields.get("content") else { return Ok(None) };
        let mut parts = Self::default();
        for part in list {
            match (part["text"].as_str(), part["thinking"].as_str()) {
                (Some(text), _) => {
                    parts.text.push_str(text);
                    parts.texts += 1;
                }
                (_, Some(thought)) => parts.reasoning.get_or_insert_default().push_str(thought),
                _ if is_result(fields) => return Ok(None),
                _ => return Err("has a part that is not text".into()),
            }
        }
        Ok(Some(parts))
    }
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
