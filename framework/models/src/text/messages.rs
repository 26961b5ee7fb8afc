//! The messages of a chat, and where in its text the assistant speaks.

use std::ops::Range;

use candle_lightning::{Error, Result};
use serde_json::{Value, json};

use super::ChatTemplate;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// Stands in for a message's content. It is made of noncharacters, which no text has.
const MARKER: &str = "\u{fdd0}\u{fdd1}";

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
            return Err(Error::Data("it has tools, which the chat template leaves out".into()));
        }
        let chat = Self { template, messages, tools, text };
        (0..chat.messages.len()).try_for_each(|index| chat.check_shown(index))?;
        Ok(chat)
    }

    /// Templates pass over what they do not know, and the model would learn from the rest.
    fn check_shown(&self, index: usize) -> Result<()> {
        let message = &self.messages[index];
        let content = message["content"].as_str().unwrap_or_default();
        if message["role"] != "assistant" {
            self.span_of(index)?;
        }
        if message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty())
            && self.text_with(index, content)? == self.text
        {
            return Err(problem(
                index,
                "has tool_calls, which the chat template leaves out".into(),
            ));
        }
        Ok(())
    }

    /// The bytes of the text that the assistant says, from the message at `first` on.
    pub fn answers(&self, first: usize) -> Result<Vec<Range<usize>>> {
        let is_answer = |&index: &usize| self.messages[index]["role"] == "assistant";
        (first..self.messages.len()).filter(is_answer).map(|index| self.span_of(index)).collect()
    }

    /// The text if the message at `index` said nothing but this `content`.
    fn text_with(&self, index: usize, content: &str) -> Result<String> {
        let mut messages = self.messages.clone();
        if messages[index]["role"] == "assistant" {
            messages[index] = json!({ "role": "assistant" });
        }
        messages[index]["content"] = content.into();
        self.template.render(&messages, self.tools, false)
    }

    /// What changes when a marker takes the message's place. Searching for the content instead would
    /// find a short answer within the question, and miss one that the template rewrites.
    fn span_of(&self, index: usize) -> Result<Range<usize>> {
        let marked = self.text_with(index, MARKER)?;
        let Some((before, after)) = marked.split_once(MARKER) else {
            let role = &self.messages[index]["role"];
            return Err(problem(
                index,
                format!("has the role {role}, which the chat template leaves out"),
            ));
        };
        let start = shared_bytes(self.text.chars(), before.chars());
        let rest = shared_bytes(self.text[start..].chars().rev(), after.chars().rev());
        Ok(start..self.text.len() - rest)
    }
}
