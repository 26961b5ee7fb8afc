//! What a model is asked.

use candle_lightning::data::{FileSet, Record, Records, Seen};
use candle_lightning::{Error, Result, ensure_config, files};
use serde_json::{Value, json};

use super::reading::are_records;
use super::rows::{Columns, Row};
use super::{Chat, Formatter};

/// Something to answer or to continue.
#[derive(Clone, Debug)]
pub(crate) struct Question {
    /// The prompt, or the last message of a chat.
    pub text: String,
    pub ids: Vec<u32>,
    /// What it is known by from one run to the next.
    pub identity: u64,
    /// All columns of its row, if they were asked for.
    pub record: Value,
}

/// How to make questions of prompts and chats.
pub(crate) struct Asking<'a> {
    pub formatter: &'a Formatter,
    /// Whether a bare prompt is a user's message; by default it is if there is a chat template.
    pub is_chat: Option<bool>,
    /// The most tokens that the model takes.
    pub positions: usize,
    pub keeps_records: bool,
}

impl Asking<'_> {
    pub fn prompt(&self, text: &str) -> Result<Question> {
        let record = json!(self.keeps_records.then(|| json!({ "prompt": text })));
        Ok(Question { record, ..self.row(Row::Prompt(text.into()))? })
    }

    /// One for each record, or for each line of a plain text that is not blank. Answers that a row has are left out.
    pub fn files(&self, files: &FileSet, columns: &Columns) -> Result<Vec<Question>> {
        columns.check()?;
        let paths = files.paths()?;
        if are_records(&paths)? {
            let ask = |record: Record| {
                let mut question =
                    self.row(columns.row(&record)?).map_err(|error| record.error(error))?;
                for name in record.names().into_iter().filter(|_| self.keeps_records) {
                    question.record[name] = json!(record.get(name));
                }
                Ok(question)
            };
            return Records::open_all(files)?.iter().map(|record| ask(record?)).collect();
        }
        let mut questions = Vec::new();
        for path in &paths {
            for (number, line) in (1..).zip(files::read_text(path)?.lines()) {
                let in_place = |error| Error::Data(format!("{path:?}, line {number}: {error}"));
                if !line.trim().is_empty() {
                    questions.push(self.prompt(line).map_err(in_place)?);
                }
            }
        }
        if questions.is_empty() {
            return Err(Error::Data(format!("{:?} has no prompts", files.name())));
        }
        Ok(questions)
    }

    fn row(&self, row: Row) -> Result<Question> {
        let is_chat = self.is_chat.unwrap_or(self.formatter.template().is_some());
        let question = match row {
            Row::Prompt(text) if is_chat => self.chat(user_says(&text))?,
            Row::Completion { prompt, .. } if self.is_chat == Some(true) => {
                self.chat(user_says(&prompt))?
            }
            Row::Chat(chat) => self.chat(chat.into_question())?,
            Row::Prompt(text) | Row::Text(text) | Row::Completion { prompt: text, .. } => {
                Question {
                    ids: self.formatter.prompt(&text)?,
                    identity: Seen::hash_of(&text),
                    text,
                    record: Value::Null,
                }
            }
        };
        ensure_config!(
            (1..=self.positions).contains(&question.ids.len()),
            "a prompt must have from 1 to {} tokens, got {}",
            self.positions,
            question.ids.len()
        );
        Ok(question)
    }

    fn chat(&self, chat: Chat) -> Result<Question> {
        let content = chat.messages.last().map_or(json!(""), |last| last["content"].clone());
        let text = content.as_str().map_or_else(|| content.to_string(), String::from);
        Ok(Question {
            text,
            identity: chat.identity(),
            ids: self.formatter.question(chat)?,
            record: Value::Null,
        })
    }
}

fn user_says(text: &str) -> Chat {
    Chat::new([json!({ "role": "user", "content": text })])
}
