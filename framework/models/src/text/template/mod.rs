//! A model's chat template, rendered as `transformers` renders it.

mod python;
pub(super) mod source;
mod tags;
mod to_json;
pub(super) mod trace;
mod values;

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;

use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, ensure_config};
use chrono::NaiveDate;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};
use source::{Jinja, Sources};
use trace::{Rendering, Tracer};

use super::tokenizer::special_tokens;

/// Published templates have up to a fifth of this.
const MAX_BYTES: usize = 128 << 10;
/// Of code, without its strings and spaces. Compiling an expression takes the square of its length.
const MAX_TAG_BYTES: usize = 4 << 10;
/// The compiler recurses for each operator and each `elif`, and an operator may be one byte.
const COMPILER_STACK_PER_BYTE: usize = 2 << 10;
/// What a template may spend, so that a faulty one ends: one fuel is an instruction, or 64 bytes of memory.
const FUEL_PER_CHAT: usize = 1_000_000;
const FUEL_PER_VALUE: usize = 10_000;
/// A chat's text may have this many bytes, and [`TEXT_BYTES_PER_BYTE`] for each of its own.
const TEXT_BYTES_PER_CHAT: usize = 1 << 20;
const TEXT_BYTES_PER_BYTE: usize = 64;
/// The day that Llama 3's templates assume if they are told none.
pub(crate) const USUAL_DATE: NaiveDate = NaiveDate::from_ymd_opt(2024, 7, 26).expect("it is a day");

/// Turns messages into the text that a model was trained on.
///
/// For the template it is always one day, so that a run's tokens do not change: 26 July 2024, unless
/// [`Formatter::with_date`](super::Formatter::with_date) gives another.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    default: Compiled,
    tool_use: Option<Compiled>,
    special_tokens: BTreeMap<String, String>,
    pub(super) date: NaiveDate,
}

#[derive(Clone, Debug)]
struct Compiled {
    environment: Environment<'static>,
    text: String,
    /// What errors call it.
    name: String,
    has_generation_marks: bool,
}

/// All that a template is given besides the messages.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    /// A list, or null.
    pub tools: &'a Value,
    /// Such as `enable_thinking`.
    pub variables: &'a Map<String, Value>,
    pub add_generation_prompt: bool,
}

/// How much there is of a chat.
#[derive(Default)]
struct Size {
    values: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, value: &Value) {
        self.values += 1;
        self.bytes += value.as_str().map_or(1, str::len);
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(fields) => {
                self.bytes += fields.keys().map(String::len).sum::<usize>();
                fields.values().for_each(|field| self.add(field));
            }
            _ => {}
        }
    }
}

impl ChatTemplate {
    /// The template of a folder or a hub id, if it has one.
    pub fn of(source: impl AsRef<Path>) -> Result<Option<Self>> {
        let source = Pretrained::open(source)?;
        let tokens = special_tokens(&source)?;
        Sources::of(&source)?.map(|sources| Self::compile(sources, tokens)).transpose()
    }

    /// From Jinja `text`, and the texts of the special tokens by names such as `bos_token`.
    pub fn new(text: String, special_tokens: BTreeMap<String, String>) -> Result<Self> {
        let default = Compiled::new("the chat template".into(), text)?;
        Ok(Self { default, tool_use: None, special_tokens, date: USUAL_DATE })
    }

    pub(super) fn compile(
        sources: Sources,
        special_tokens: BTreeMap<String, String>,
    ) -> Result<Self> {
        let compile = |Jinja { text, path }| {
            let name = format!("the chat template {path:?}");
            // Exports get a copy of it, which a file that is something else must not give away.
            ensure_config!(text.contains("messages"), "{name} makes no use of `messages`");
            Compiled::new(name, text)
        };
        Ok(Self {
            default: compile(sources.default)?,
            tool_use: sources.tool_use.map(compile).transpose()?,
            special_tokens,
            date: USUAL_DATE,
        })
    }

    /// Its Jinja text.
    pub fn text(&self) -> &str {
        &self.default.text
    }

    /// That of the template for chats with tools, if that is another.
    pub fn tool_use_text(&self) -> Option<&str> {
        self.tool_use.as_ref().map(|compiled| compiled.text.as_str())
    }

    /// Whether it asks for the date.
    pub(crate) fn is_dated(&self) -> bool {
        [&self.default]
            .into_iter()
            .chain(&self.tool_use)
            .any(|one| one.text.contains("strftime_now"))
    }

    fn chosen(&self, tools: &Value) -> &Compiled {
        self.tool_use.as_ref().filter(|_| !tools.is_null()).unwrap_or(&self.default)
    }

    /// What errors call the template for a chat with these `tools`.
    pub(super) fn name(&self, tools: &Value) -> &str {
        &self.chosen(tools).name
    }

    /// The text of a chat. `tools` are the functions that the assistant may call, or null. With
    /// `add_generation_prompt` it ends where the assistant's next answer starts.
    pub fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let context = Context { tools, variables: &Map::new(), add_generation_prompt };
        Ok(self.trace(messages, context)?.text)
    }

    pub(super) fn trace(&self, messages: &[Value], context: Context) -> Result<Rendering> {
        let Context { tools, variables, add_generation_prompt } = context;
        let Compiled { environment, name, has_generation_marks, .. } = self.chosen(tools);
        let mut size = Size::default();
        messages.iter().chain([tools]).chain(variables.values()).for_each(|value| size.add(value));
        let mut environment = environment.clone();
        environment
            .set_fuel(Some((FUEL_PER_CHAT + FUEL_PER_VALUE * size.values + size.bytes) as u64));

        let tracer = Tracer::default();
        let mut globals = BTreeMap::from([
            ("documents", minijinja::Value::from(())),
            ("strftime_now", python::strftime_on(self.date)),
        ]);
        globals.extend(self.special_tokens.iter().map(|(key, token)| (&**key, token.into())));
        globals.extend(variables.iter().map(|(key, value)| (&**key, values::to_jinja(value))));
        globals.extend([
            ("messages", tracer.messages(messages)),
            ("tools", tracer.tools(tools)),
            ("add_generation_prompt", add_generation_prompt.into()),
            (tags::TRACER, minijinja::Value::from_object(tracer.clone())),
        ]);
        let template = environment.get_template("chat").map_err(Error::other)?;
        let globals = minijinja::Value::from_pairs(globals);
        template.render_captured_to(globals, tracer.clone()).map_err(|error| {
            Error::Data(match error.kind() {
                ErrorKind::OutOfFuel => {
                    format!("{name} takes far more time or memory than a chat of this size needs")
                }
                _ => format!("{name} refuses it: {error}"),
            })
        })?;
        let rendering = tracer.finish(*has_generation_marks);
        if rendering.text.len() > TEXT_BYTES_PER_CHAT + TEXT_BYTES_PER_BYTE * size.bytes {
            return Err(Error::Data(format!(
                "{name} makes a text of {} bytes from a chat of {}",
                rendering.text.len(),
                size.bytes
            )));
        }
        Ok(rendering)
    }
}

impl Compiled {
    fn new(name: String, text: String) -> Result<Self> {
        ensure_config!(
            text.len() <= MAX_BYTES,
            "{name} has {} bytes, but at most {MAX_BYTES} are allowed",
            text.len()
        );
        let tags = tags::tags(&text);
        ensure_config!(
            tags.iter().all(|tag| tag.size <= MAX_TAG_BYTES),
            "{name} has a tag with more than {MAX_TAG_BYTES} bytes of code"
        );
        let tags::Instrumented { source, has_generation_marks } = tags::instrument(&text, &tags);
        let mut environment = python::environment().map_err(Error::other)?;
        environment.add_filter(tags::MARK_FILTER, trace::mark);
        let compile = || environment.add_template_owned("chat", source);
        let compiler =
            thread::Builder::new().stack_size((1024 + text.len()) * COMPILER_STACK_PER_BYTE);
        let compiled = thread::scope(|scope| {
            compiler.spawn_scoped(scope, compile).map(|thread| thread.join())
        });
        let why = match compiled {
            Ok(Ok(Ok(()))) => return Ok(Self { environment, text, name, has_generation_marks }),
            Ok(Ok(Err(fault))) => fault.to_string(),
            Ok(Err(_)) => "the compiler has panicked".into(),
            Err(error) => format!("there is no thread to compile it on: {error}"),
        };
        Err(Error::Config(format!("{name} is not understood: {why}")))
    }
}
