//! What the rows of a file hold, in the layouts that datasets have.

use candle_lightning::data::{Record, Seen};
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Chat;

const LAYOUTS: &str = "it needs \"messages\", \"conversations\", \"prompt\" and \"completion\", \"text\", \
    \"instruction\" and \"output\", or the columns that data.columns names";

const PREFERENCE: [&str; 2] = ["chosen", "rejected"];

/// The columns to make a chat or a text of, for rows in no layout that is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Columns {
    /// The system message, where it is not empty.
    pub system: Option<String>,
    /// The question.
    pub user: Option<String>,
    /// The answer.
    pub assistant: Option<String>,
    /// A text of which all counts.
    pub text: Option<String>,
}

/// What a row holds.
#[derive(Clone, Debug)]
pub(super) enum Row {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// A question without an answer.
    Prompt(String),
    Chat(Chat),
}

/// Several answers to one prompt.
pub(super) enum Answers {
    /// Without a prompt, that is what they begin with alike.
    Texts {
        prompt: Option<String>,
        answers: Vec<String>,
    },
    Messages {
        prompt: Chat,
        answers: Vec<Vec<Value>>,
    },
}

fn message(role: &str, content: impl Into<Value>) -> Value {
    json!({ "role": role, "content": content.into() })
}

/// A cell as text; empty if it is missing. A table holds an answer such as 4 as a number.
fn text_in(record: &Record, column: &str) -> Result<String> {
    match record.get(column) {
        Some(plain @ (Value::Number(_) | Value::Bool(_))) => Ok(plain.to_string()),
        _ => Ok(record.field::<Option<String>>(column)?.unwrap_or_default()),
    }
}

/// A list or an object, which a table may hold as JSON text.
fn json_in(record: &Record, column: &str) -> Result<Value> {
    match record.get(column) {
        Some(Value::String(text)) if text.trim().is_empty() => Ok(Value::Null),
        Some(Value::String(text)) if text.trim_start_matches('[').starts_with("{'") => Err(record.error(format!(
            "its {column:?} is Python, as `to_csv` writes it, and not JSON; save the rows with `to_json` or \
             `to_parquet`, or apply `json.dumps` to that column first"
        ))),
        Some(Value::String(text)) => serde_json::from_str(text).map_err(|error| {
            record.error(format!("its {column:?} is text, and not JSON: {error}"))
        }),
        other => Ok(other.cloned().unwrap_or_default()),
    }
}

impl Columns {
    /// Refuses names that make neither a chat nor a text.
    pub(super) fn check(&self) -> Result<()> {
        let has_chat = self.system.is_some() || self.user.is_some() || self.assistant.is_some();
        ensure_config!(
            !has_chat || (self.user.is_some() && self.text.is_none()),
            "data.columns takes either text, or user with assistant and system"
        );
        Ok(())
    }

    /// Layouts are looked for in the order of the manual.
    pub(super) fn row(&self, record: &Record) -> Result<Row> {
        let has = |column: &str| record.get(column).is_some();
        let is_list = |column: &str| record.get(column).is_some_and(Value::is_array);
        if let Some(column) = &self.text {
            return text_in(record, column).map(Row::Text);
        }
        let mut chat = if let Some(user) = &self.user {
            let answer = self.assistant.as_ref().map(|column| text_in(record, column));
            exchange(text_in(record, user)?, answer.transpose()?)
        } else if let Some(column) =
            ["messages", "conversations"].into_iter().find(|name| has(name))
        {
            Chat::new(messages_in(record, column)?)
        } else if is_list("prompt") || is_list("completion") {
            prompt_and_completion(record)?
        } else if has("completion") || (has("prompt") && record.has_field("completion")) {
            let prompt = record.field("prompt")?;
            return Ok(Row::Completion { prompt, completion: text_in(record, "completion")? });
        } else if has("instruction") && (record.has_field("output") || !has("text")) {
            alpaca(record)?
        } else if has("text") {
            return text_in(record, "text").map(Row::Text);
        } else if has("prompt") && ["system", "tools", "chat_template_kwargs"].into_iter().any(has)
        {
            exchange(text_in(record, "prompt")?, None)
        } else if has("prompt") {
            return text_in(record, "prompt").map(Row::Prompt);
        } else if record.has_field("text") {
            return Ok(Row::Text(String::new()));
        } else {
            return Err(record.error(format!("{}, but has {:?}", LAYOUTS, record.names())));
        };
        self.add_context(record, &mut chat)?;
        Ok(Row::Chat(chat))
    }

    /// Gives a `chat` what its row has beside the messages.
    fn add_context(&self, record: &Record, chat: &mut Chat) -> Result<()> {
        let system = self.system.as_deref().or(record.get("system").map(|_| "system"));
        let system = system.map_or(Ok(String::new()), |column| text_in(record, column))?;
        chat.add_system(&system);
        chat.tools = json_in(record, "tools")?;
        chat.variables = match json_in(record, "chat_template_kwargs")? {
            Value::Null => Map::new(),
            Value::Object(variables) => variables,
            _ => return Err(record.error("its \"chat_template_kwargs\" is not an object")),
        };
        chat.variables.retain(|_, value| !value.is_null());
        Ok(())
    }

    /// `None` if the row has a text or answers, but they are empty or not to be learnt.
    pub(super) fn row_to_learn(&self, record: &Record) -> Result<Option<Row>> {
        // Tables write false in many ways. But 0 may be a class, outside the layout of preference data.
        let is_false = |label: &Value| {
            let text = label.as_str().map_or_else(|| label.to_string(), str::to_lowercase);
            text == "false" || (text == "0" && record.has_field("completion"))
        };
        let is_preference = PREFERENCE.iter().all(|column| record.has_field(column));
        let row = match self.row(record) {
            Ok(Row::Prompt(_)) | Err(_) if is_preference => {
                return Err(
                    record.error("it has a chosen and a rejected answer; set model.objective=dpo")
                );
            }
            row => row?,
        };
        // Preference data marks a bad answer so. Beside a text, a label is a class.
        if record.get("label").is_some_and(is_false) && !matches!(row, Row::Text(_)) {
            return Err(record.error(
                "its \"label\" is false, which marks an answer not to learn; remove such rows, or that column",
            ));
        }
        let is_empty = match &row {
            Row::Text(text) | Row::Completion { completion: text, .. } => text.trim().is_empty(),
            Row::Prompt(_) => false,
            Row::Chat(chat) => chat.has_answer() && chat.counted().next().is_none(),
        };
        Ok((!is_empty).then_some(row))
    }
}

impl Row {
    /// What it is known by from one run to the next, in any layout. Its tokens would not do: they change with the template.
    pub fn identity(&self) -> u64 {
        match self {
            Self::Text(text) | Self::Prompt(text) => Seen::hash_of(text),
            Self::Completion { prompt, completion } => {
                Seen::hash_of(&format!("{prompt}{completion}"))
            }
            Self::Chat(chat) => chat.identity(),
        }
    }
}

impl Answers {
    /// The chosen answer, and then the rejected one. The `columns` may name a question in place of the `prompt`.
    pub fn of_preference(record: &Record, columns: &Columns) -> Result<Self> {
        if let Some(column) = PREFERENCE.iter().find(|column| !record.has_field(column)) {
            return Err(record
                .error(format!("a preference needs {column:?}, but it has {:?}", record.names())));
        }
        let has_messages =
            ["prompt", "chosen", "rejected"].iter().any(|column| holds_messages(record, column));
        if !has_messages && columns.user.is_none() {
            return Self::of_texts(record);
        }
        let [chosen, rejected] = PREFERENCE.map(|column| turns_in(record, column, "assistant"));
        let mut answers = vec![chosen?, rejected?];
        // Many datasets have the prompt at the start of both, whether or not it has a column too.
        let is_shared = |(chosen, rejected): &(&Value, &Value)| chosen == rejected;
        let shared = answers[0].iter().zip(&answers[1]).take_while(is_shared).count();
        let shared = answers[0][..shared]
            .iter()
            .rposition(|turn| turn["role"] != "assistant")
            .map_or(0, |last| last + 1);
        let begins_with_question = shared > 0 && answers[0][0]["role"] != "assistant";
        let mut prompt = Chat::new(if begins_with_question {
            answers[1].drain(..shared);
            answers[0].drain(..shared).collect()
        } else {
            turns_in(record, columns.user.as_deref().unwrap_or("prompt"), "user")?
        });
        if prompt.messages.is_empty() || answers.iter().any(Vec::is_empty) {
            return Err(record.error(
                "a preference needs a prompt, and a chosen and a rejected answer after it",
            ));
        }
        columns.add_context(record, &mut prompt)?;
        Ok(Self::Messages { prompt, answers })
    }

    fn of_texts(record: &Record) -> Result<Self> {
        let prompt = record.get("prompt").map(|_| text_in(record, "prompt")).transpose()?;
        let [chosen, rejected] = PREFERENCE.map(|column| text_in(record, column));
        let answers = vec![chosen?, rejected?];
        let [first, other] = [0, 1].map(|index| answers[index].chars().next());
        let problem = if prompt.is_none() && first != other {
            "it has no \"prompt\", and its answers do not begin with one"
        } else if text_in(record, "system").is_ok_and(|text| !text.is_empty()) {
            "its \"system\" would be left out"
        } else {
            return Ok(Self::Texts { prompt, answers });
        };
        Err(record
            .error(format!("{problem}; to make a chat, name the question as data.columns.user")))
    }

    /// See [`Row::identity`].
    pub fn identity(&self) -> u64 {
        match self {
            Self::Texts { prompt, answers } => Seen::hash_of(&(prompt, answers)),
            Self::Messages { prompt, answers } => {
                let chats =
                    answers.iter().map(|answer| Chat::new([&prompt.messages[..], answer].concat()));
                Seen::hash_of(&Vec::from_iter(chats.map(|chat| chat.identity())))
            }
        }
    }
}

/// A table holds messages as JSON text, or as Python's, which is refused when it is read.
fn holds_messages(record: &Record, column: &str) -> bool {
    match record.get(column) {
        Some(Value::String(text)) => {
            let is_message = |turn: &Value| turn.get("role").or(turn.get("from")).is_some();
            let parsed = serde_json::from_str::<Vec<Value>>(text);
            parsed.is_ok_and(|turns| turns.first().is_some_and(is_message))
                || (text.starts_with("[{'") && text.contains("'role': "))
        }
        other => other.is_some_and(|value| value.is_array() || value.is_object()),
    }
}

/// The messages in a `column`. A text there is one by this `role`.
fn turns_in(record: &Record, column: &str, role: &str) -> Result<Vec<Value>> {
    match record.get(column) {
        None => Ok(Vec::new()),
        Some(turn @ Value::Object(_)) => Ok(vec![from_sharegpt(turn.clone())]),
        Some(_) if holds_messages(record, column) => messages_in(record, column),
        Some(_) => Ok(vec![message(role, text_in(record, column)?)]),
    }
}

fn exchange(question: String, answer: Option<String>) -> Chat {
    // An empty cell is an answer that is missing, and not one to learn.
    let answer = answer.map(|text| match text.trim() {
        "" => json!({ "role": "assistant", "content": "", "weight": 0 }),
        _ => message("assistant", text),
    });
    Chat::new(Vec::from_iter([message("user", question)].into_iter().chain(answer)))
}

fn prompt_and_completion(record: &Record) -> Result<Chat> {
    let prompt = turns_in(record, "prompt", "user")?;
    let prompt_len = prompt.len();
    Ok(Chat {
        prompt_len,
        ..Chat::new([prompt, turns_in(record, "completion", "assistant")?].concat())
    })
}

/// With the `history` that LLaMA-Factory adds to it.
fn alpaca(record: &Record) -> Result<Chat> {
    let optional = |column| record.has_field(column).then(|| text_in(record, column)).transpose();
    let mut question = text_in(record, "instruction")?;
    if let Some(input) = optional("input")?.filter(|input| !input.trim().is_empty()) {
        question = format!("{question}\n\n{input}");
    }
    let mut chat = exchange(question, optional("output")?);
    let history: Option<Vec<(String, String)>> =
        serde_json::from_value(json_in(record, "history")?)
            .map_err(|_| record.error("its \"history\" is not a list of questions with answers"))?;
    let earlier = history.into_iter().flatten();
    let earlier =
        earlier.flat_map(|(asked, said)| [message("user", asked), message("assistant", said)]);
    chat.messages.splice(0..0, earlier);
    Ok(chat)
}

fn messages_in(record: &Record, column: &str) -> Result<Vec<Value>> {
    match json_in(record, column)? {
        Value::Array(messages) => Ok(messages.into_iter().map(from_sharegpt).collect()),
        _ => Err(record.error(format!("its {column:?} is not a list of messages"))),
    }
}

/// A message with `from` and `value` gets a `role` and a `content`. Any other stays as it is.
fn from_sharegpt(mut turn: Value) -> Value {
    let Some(fields) = turn.as_object_mut().filter(|fields| !fields.contains_key("role")) else {
        return turn;
    };
    let Some(speaker) = fields.shift_remove("from") else { return turn };
    let mut said = ("content", fields.shift_remove("value").unwrap_or_default());
    let role = match speaker.as_str() {
        Some("human") => "user".into(),
        Some("gpt" | "chatgpt" | "model") => "assistant".into(),
        Some("observation" | "function_response") => "tool".into(),
        Some("function_call") => {
            said = ("tool_calls", sharegpt_calls(said.1));
            "assistant".into()
        }
        _ => speaker,
    };
    let known = [("role".to_owned(), role), (said.0.to_owned(), said.1)];
    Value::Object(known.into_iter().chain(std::mem::take(fields)).collect())
}

/// The `value` is the JSON text of a call, or of several. Anything else is left for the checks of a message.
fn sharegpt_calls(value: Value) -> Value {
    let call = |function| json!({ "type": "function", "function": function });
    match value.as_str().map(serde_json::from_str) {
        Some(Ok(Value::Array(functions))) => functions.into_iter().map(call).collect(),
        Some(Ok(function)) => json!([call(function)]),
        _ => value,
    }
}
