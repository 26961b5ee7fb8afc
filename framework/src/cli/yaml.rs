//! YAML and JSON, from files and from flags, as assignments that remember where they stood.

use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};
use serde_saphyr::Spanned;

use super::tree::{APPEND, Assignment, LAST};
use crate::{Error, Result, ensure_config, files, json};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Each part of a key is a level of recursion.
const MAX_KEY_PARTS: usize = 64;

pub(super) fn read_file(path: &Path) -> Result<Vec<Assignment>> {
    let name = format!("{path:?}");
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| Error::Config(format!("cannot read {name}: {error}")))?;
    ensure_config!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{name} is larger than 1 MiB, so it is hardly a configuration"
    );
    let text = files::decode(path, &bytes).map_err(|error| Error::Config(error.to_string()))?;
    read_text(&name, &text)
}

pub(super) fn read_text(name: &str, text: &str) -> Result<Vec<Assignment>> {
    let mut document =
        Document { text, origin: &|line| format!("{name}, line {line}"), assignments: Vec::new() };
    match document.parse(name)? {
        Node::Map(entries) => document.add_entries(&[], entries)?,
        Node::Scalar(Value::Null) => {}
        _ => {
            return Err(Error::Config(format!(
                "{name} must hold sections such as `trainer:`, not a list or a single value"
            )));
        }
    }
    Ok(document.assignments)
}

/// `--key=VALUE`. Only lists and maps are read as YAML, so a `#` or a `:` in a path stays text.
pub(super) fn read_flag(key: &str, value: Option<&str>) -> Result<Vec<Assignment>> {
    let mut path = path_within(&[], key.trim_end_matches('+'), || "the command line".into())?;
    let appends = key.ends_with('+');
    if appends {
        path.push(APPEND.to_owned());
    }
    let Some(text) = value else {
        return Ok(vec![Assignment::new(path, vec![json!(true)], format!("--{key}"))]);
    };
    let origin = format!("--{key}={text}");
    let mut document = Document { text, origin: &|_| origin.clone(), assignments: Vec::new() };
    let Some(node) = document.parse_collection() else {
        return Ok(vec![Assignment::new(path, readings(scalar(text), text), origin)]);
    };
    // It may be a text after all, such as the prompt `[the film]`.
    let as_text = Assignment::new(path.clone(), vec![json!(text)], origin.clone());
    if appends && matches!(node, Node::Map(_)) {
        // One assignment makes the new item, and those of the map's keys fill it.
        document.assign(path.clone(), vec![Value::Null], 1);
        path.pop();
        path.push(LAST.to_owned());
    }
    document.add(path, node, 1, text)?;
    Ok(match document.assignments {
        parts if parts.is_empty() => parts,
        parts => vec![Assignment { parts, ..as_text }],
    })
}

/// The path of a dotted `key` that stands within `section`.
fn path_within(section: &[String], key: &str, origin: impl Fn() -> String) -> Result<Vec<String>> {
    let parts = section.len() + key.split('.').count();
    ensure_config!(
        parts <= MAX_KEY_PARTS,
        "{}: the key {key:.40} has {parts} parts, but at most {MAX_KEY_PARTS} are allowed",
        origin()
    );
    Ok(section.iter().cloned().chain(key.split('.').map(String::from)).collect())
}

/// What plain text most likely means.
fn scalar(text: &str) -> Value {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" => json!(true),
        "false" | "no" | "off" => json!(false),
        "null" | "~" | "" => Value::Null,
        _ => number(text).unwrap_or_else(|| json!(text)),
    }
}

fn number(text: &str) -> Option<Value> {
    let digits = text.trim().replace('_', "");
    if let Ok(unsigned) = digits.parse::<u64>() {
        return Some(unsigned.into());
    }
    if let Ok(signed) = digits.parse::<i64>() {
        return Some(signed.into());
    }
    digits.parse::<f64>().ok().filter(|float| float.is_finite()).map(Value::from)
}

/// The ways to read a value that was written as `text`, the likeliest first. The key's type picks:
/// a folder may be called 2024, a count may be 1e3, and a number may be in quotes.
fn readings(value: Value, text: &str) -> Vec<Value> {
    let unquoted = value.as_str().map(scalar);
    let number = unquoted.as_ref().unwrap_or(&value).as_f64();
    let whole = number
        .filter(|number| number.fract() == 0. && number.abs() < 2f64.powi(53))
        .map(|number| json!(number as i64));
    let as_text = (!value.is_string() && !value.is_null()).then(|| json!(text));
    let pythonic = (value == "None").then_some(Value::Null);
    let special =
        value.as_str().and_then(|text| json::spell_float(text.parse().ok()?)).map(Value::from);
    [Some(value), unquoted, whole, as_text, pythonic, special].into_iter().flatten().collect()
}

enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

impl Node {
    fn has_maps(&self) -> bool {
        match self {
            Self::Scalar(_) => false,
            Self::List(items) => items.iter().any(|item| item.value.has_maps()),
            Self::Map(_) => true,
        }
    }

    /// The value of a node without maps.
    fn into_value(self) -> Value {
        match self {
            Self::Scalar(value) => value,
            Self::List(items) => items.into_iter().map(|item| item.value.into_value()).collect(),
            Self::Map(_) => json!({}),
        }
    }
}

struct Document<'a> {
    text: &'a str,
    origin: &'a dyn Fn(u64) -> String,
    assignments: Vec<Assignment>,
}

impl Document<'_> {
    fn parse(&self, name: &str) -> Result<Node> {
        serde_saphyr::from_str(self.text).map_err(|error| {
            let message =
                error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Error::Config(format!("{name} is not valid YAML or JSON: {message}"))
        })
    }

    /// The list or map that a flag's value is, if it is one.
    fn parse_collection(&self) -> Option<Node> {
        if !self.text.starts_with(['[', '{']) {
            return None;
        }
        let node = serde_saphyr::from_str(self.text).ok()?;
        // A file name such as `{epoch}` looks like a map without values.
        if let Node::Map(entries) = &node
            && entries.iter().any(|(_, node)| matches!(node.value, Node::Scalar(Value::Null)))
            && !self.text.contains("null")
        {
            return None;
        }
        Some(node)
    }

    /// `type` goes first, since it resets the others.
    fn add_entries(
        &mut self,
        path: &[String],
        mut entries: Vec<(Spanned<String>, Spanned<Node>)>,
    ) -> Result<()> {
        entries.sort_by_key(|(key, _)| key.value != "type");
        for (key, node) in entries {
            // A place for anchors, as in Compose files.
            if path.is_empty() && key.value.starts_with("x-") {
                continue;
            }
            let line = key.defined.line();
            let path = path_within(path, &key.value, || (self.origin)(line))?;
            self.add_spanned(path, line, node)?;
        }
        Ok(())
    }

    fn add_spanned(&mut self, path: Vec<String>, line: u64, node: Spanned<Node>) -> Result<()> {
        let text = self.text_of(&node);
        self.add(path, node.value, line, &text)
    }

    fn text_of(&self, node: &Spanned<Node>) -> String {
        let span = node.defined.span();
        self.text.chars().skip(span.offset() as usize).take(span.len() as usize).collect()
    }

    /// The items of a list as they were written, for a list of names such as `[0, 1]` or `[no, yes]`.
    fn as_texts(&self, items: &[Spanned<Node>]) -> Value {
        let as_text = |item: &Spanned<Node>| match &item.value {
            Node::Scalar(text @ Value::String(_)) => text.clone(),
            Node::List(inner) => self.as_texts(inner),
            _ => json!(self.text_of(item)),
        };
        items.iter().map(as_text).collect()
    }

    /// Adds `node`, which was written as `text` on `line`.
    fn add(&mut self, path: Vec<String>, node: Node, line: u64, text: &str) -> Result<()> {
        let is_list_of_types =
            path.last().is_some_and(|key| key == "callbacks" || key == "loggers");
        let has_maps = node.has_maps();
        let first_part = self.assignments.len();
        match node {
            Node::Map(entries) => {
                self.add_entries(&path, entries)?;
                self.gather(path, first_part, line);
            }
            Node::Scalar(value) => self.assign(path, readings(value, text), line),
            // Item by item, a name can stand for a type and an error has its own line.
            Node::List(items) if is_list_of_types || has_maps => {
                self.assign(path.clone(), vec![json!([])], line);
                for (index, item) in items.into_iter().enumerate() {
                    let item_path = [&path[..], &[index.to_string()]].concat();
                    self.add_spanned(item_path, item.referenced.line(), item)?;
                }
                self.gather(path, first_part, line);
            }
            Node::List(ref items) => {
                let texts = self.as_texts(items);
                self.assign(path, vec![node.into_value(), texts], line);
            }
        }
        Ok(())
    }

    /// Makes the assignments from `first_part` on, if there are any, the parts of one to `path`.
    fn gather(&mut self, path: Vec<String>, first_part: usize, line: u64) {
        let parts = self.assignments.split_off(first_part);
        if !parts.is_empty() {
            let whole = Assignment::new(path, Vec::new(), (self.origin)(line));
            self.assignments.push(Assignment { parts, ..whole });
        }
    }

    fn assign(&mut self, path: Vec<String>, readings: Vec<Value>, line: u64) {
        self.assignments.push(Assignment::new(path, readings, (self.origin)(line)));
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),+) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        }
    )+};
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value, a list or a map")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_str(&str));

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Scalar(json::spell_float(value).map_or(value.into(), Value::from)))
    }

    fn visit_unit<E: de::Error>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Node, E> {
        self.visit_unit()
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Node::Map)
    }
}
