//! A model's chat template, rendered as `transformers` renders it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, files};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::ser::PrettyFormatter;
use serde_json::{Serializer, Value, json};

use super::tokenizer::special_tokens;
use crate::folder::json_if_any;

/// Far more instructions than any chat takes, so that a faulty template ends.
const FUEL: u64 = 50_000_000;

/// Turns messages into the text that a model was trained on.
///
/// Templates are not told the date, so that a run's tokens are the same on every day.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    text: String,
}

impl ChatTemplate {
    pub(crate) const FILE: &str = "chat_template.jinja";

    /// The template of a folder or a hub id, if it has one.
    pub fn of(source: impl AsRef<Path>) -> Result<Option<Self>> {
        let source = Pretrained::open(source)?;
        let tokens = special_tokens(&source)?;
        Self::text_of(&source)?.map(|text| Self::new(text, tokens)).transpose()
    }

    pub(super) fn text_of(source: &Pretrained) -> Result<Option<String>> {
        if let Some(path) = source.find(Self::FILE)? {
            return files::read_text(&path).map(Some);
        }
        let settings = json_if_any(source, "tokenizer_config.json")?;
        let template = &settings["chat_template"];
        let mut named = template.as_array().into_iter().flatten();
        let default = named.find(|entry| entry["name"] == "default");
        Ok(default.map_or(template, |entry| &entry["template"]).as_str().map(String::from))
    }

    /// From Jinja `text`, and the texts of the special tokens by names such as `bos_token`.
    pub fn new(text: String, special_tokens: BTreeMap<String, String>) -> Result<Self> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let mut environment = Environment::new();
        environment.set_syntax(syntax.map_err(Error::other)?);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_filter("tojson", to_json);
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        environment.add_template_owned("chat", without_generation_tags(&text)).map_err(
            |error| Error::Config(format!("the chat template is not understood: {error}")),
        )?;
        Ok(Self { environment, text })
    }

    /// Its Jinja text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text of a chat. `tools` are the functions that the assistant may call, or null. With
    /// `add_generation_prompt` it ends where the assistant's next answer starts.
    pub fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut variables = json!({
            "messages": messages,
            "tools": tools,
            "documents": null,
            "add_generation_prompt": add_generation_prompt,
        });
        // Qwen3 closes its reasoning before an answer that has none, and must be told to in a prompt.
        if add_generation_prompt {
            variables["enable_thinking"] = false.into();
        }
        let template = self.environment.get_template("chat").map_err(Error::other)?;
        template
            .render(Serde(&variables))
            .map_err(|error| Error::Data(format!("the chat template refuses it: {error}")))
    }
}

/// `transformers` has tags that mark what the assistant says, and print what is between them.
fn without_generation_tags(template: &str) -> String {
    let neutral = |tag: &str| {
        let Some((inside, _)) = tag.split_once("%}") else { return tag.to_owned() };
        match inside.trim_matches(|mark: char| mark.is_whitespace() || "-+".contains(mark)) {
            "generation" => tag.replacen("generation", "if true", 1),
            "endgeneration" => tag.replacen("endgeneration", "endif", 1),
            _ => tag.to_owned(),
        }
    };
    template.split("{%").map(neutral).collect::<Vec<_>>().join("{%")
}

fn raise_exception(message: String) -> Result<String, minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
}

/// Python's `json.dumps`. Jinja's own filter is for HTML, and would give other tokens.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let refuse = |why: String| minijinja::Error::new(ErrorKind::InvalidOperation, why);
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refuse("tojson does not take ensure_ascii=true".into()));
    }
    options.assert_all_used()?;
    let mut bytes = Vec::new();
    let written = match indent.map(|spaces| " ".repeat(spaces.min(64))) {
        Some(indent) => {
            let formatter = PrettyFormatter::with_indent(indent.as_bytes());
            value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(|error| refuse(error.to_string()))?;
    Ok(String::from_utf8(bytes).expect("JSON is UTF-8"))
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        to.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }
}
