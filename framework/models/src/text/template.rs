//! A model's chat template, rendered as `transformers` renders it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread;

use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, ensure_config, files};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use super::to_json::to_json;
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

/// The text of a template, and the file that has it.
pub(super) struct Jinja {
    pub text: String,
    pub path: PathBuf,
}

impl Jinja {
    /// That of a Jinja file, or of a model that must have one.
    pub fn at(source: &Path) -> Result<Self> {
        if source.is_file() {
            return Ok(Self { text: files::read_text(source)?, path: source.into() });
        }
        Self::of(&Pretrained::open(source)?)?
            .ok_or_else(|| Error::Config(format!("{source:?} has no chat template")))
    }

    pub fn of(model: &Pretrained) -> Result<Option<Self>> {
        if let Some(path) = model.find(ChatTemplate::FILE)? {
            return Self::at(&path).map(Some);
        }
        let Some(path) = model.find("tokenizer_config.json")? else { return Ok(None) };
        let settings: Value = model.json("tokenizer_config.json")?;
        let template = &settings["chat_template"];
        let mut named = template.as_array().into_iter().flatten();
        let default = named.find(|entry| entry["name"] == "default");
        let text = default.map_or(template, |entry| &entry["template"]).as_str();
        Ok(text.map(|text| Self { text: text.into(), path }))
    }

    pub fn compile(self, special_tokens: BTreeMap<String, String>) -> Result<ChatTemplate> {
        let name = format!("the chat template {:?}", self.path);
        // Exports get a copy of it, which a file that is something else must not give away.
        ensure_config!(self.text.contains("messages"), "{name} makes no use of `messages`");
        ChatTemplate::named(name, self.text, special_tokens)
    }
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

/// Turns messages into the text that a model was trained on.
///
/// Templates are not told the date, so that a run's tokens are the same on every day.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    text: String,
    /// What errors call it.
    name: String,
}

impl ChatTemplate {
    pub(crate) const FILE: &str = "chat_template.jinja";

    /// The template of a folder or a hub id, if it has one.
    pub fn of(source: impl AsRef<Path>) -> Result<Option<Self>> {
        let source = Pretrained::open(source)?;
        let tokens = special_tokens(&source)?;
        Jinja::of(&source)?.map(|jinja| jinja.compile(tokens)).transpose()
    }

    /// From Jinja `text`, and the texts of the special tokens by names such as `bos_token`.
    pub fn new(text: String, special_tokens: BTreeMap<String, String>) -> Result<Self> {
        Self::named("the chat template".into(), text, special_tokens)
    }

    fn named(name: String, text: String, special_tokens: BTreeMap<String, String>) -> Result<Self> {
        ensure_config!(
            text.len() <= MAX_BYTES,
            "{name} has {} bytes, but at most {MAX_BYTES} are allowed",
            text.len()
        );
        ensure_config!(
            longest_tag(&text) <= MAX_TAG_BYTES,
            "{name} has a tag with more than {MAX_TAG_BYTES} bytes of code"
        );
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let mut environment = Environment::new();
        environment.set_syntax(syntax.map_err(Error::other)?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", raise_exception);
        environment.add_filter("tojson", to_json);
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        let compile = || environment.add_template_owned("chat", without_generation_tags(&text));
        let compiler =
            thread::Builder::new().stack_size((1024 + text.len()) * COMPILER_STACK_PER_BYTE);
        let compiled = thread::scope(|scope| {
            compiler.spawn_scoped(scope, compile).map(|thread| thread.join())
        });
        let why = match compiled {
            Ok(Ok(Ok(()))) => return Ok(Self { environment, text, name }),
            Ok(Ok(Err(fault))) => fault.to_string(),
            Ok(Err(_)) => "the compiler has panicked".into(),
            Err(error) => format!("there is no thread to compile it on: {error}"),
        };
        Err(Error::Config(format!("{name} is not understood: {why}")))
    }

    /// What errors call it: "the chat template", with its file.
    pub(super) fn name(&self) -> &str {
        &self.name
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
        let mut size = Size::default();
        size.add(&variables);
        let mut environment = self.environment.clone();
        environment
            .set_fuel(Some((FUEL_PER_CHAT + FUEL_PER_VALUE * size.values + size.bytes) as u64));
        let template = environment.get_template("chat").map_err(Error::other)?;
        let name = &self.name;
        let text = template.render(Serde(&variables)).map_err(|error| {
            Error::Data(match error.kind() {
                ErrorKind::OutOfFuel => {
                    format!("{name} takes far more time or memory than a chat of this size needs")
                }
                _ => format!("{name} refuses it: {error}"),
            })
        })?;
        if text.len() > TEXT_BYTES_PER_CHAT + TEXT_BYTES_PER_BYTE * size.bytes {
            return Err(Error::Data(format!(
                "{name} makes a text of {} bytes from a chat of {}",
                text.len(),
                size.bytes
            )));
        }
        Ok(text)
    }
}

/// The most bytes of code in one tag.
fn longest_tag(template: &str) -> usize {
    let mut longest = 0;
    let mut rest = template.as_bytes();
    // The first byte of the two that end the tag or the comment that is open, and the quote of an open string.
    let (mut closer, mut quote) = (None, None);
    let mut len = 0;
    while let [byte, after @ ..] = rest {
        rest = after;
        match (closer, quote, *byte, after.first().copied()) {
            (None, _, b'{', Some(kind @ (b'{' | b'%' | b'#'))) => {
                closer = Some(if kind == b'{' { b'}' } else { kind });
                len = 0;
            }
            (_, Some(_), b'\\', Some(_)) => rest = &after[1..],
            (_, Some(_), ..) => quote = quote.filter(|quote| quote != byte),
            (Some(end), _, _, Some(b'}')) if end == *byte => closer = None,
            (None | Some(b'#'), ..) => {}
            (_, _, b'"' | b'\'', _) => quote = Some(*byte),
            _ => len += usize::from(!byte.is_ascii_whitespace()),
        }
        longest = longest.max(len);
    }
    longest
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
