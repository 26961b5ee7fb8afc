//! YAML and JSON, from files and from flags, as assignments that remember where they stood.

use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};
use serde_saphyr::Spanned;

use super::tree::{APPEND, Assignment};
use crate::{Error, Result, ensure_config};

const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) fn read_file(path: &Path) -> Result<Vec<Assignment>> {
    let (name, mut bytes) = (format!("{path:?}"), Vec::new());
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| Error::Config(format!("cannot read {name}: {error}")))?;
    ensure_config!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{name} is larger than 1 MiB, so it is hardly a configuration"
    );
    let text = decode(&bytes).map_err(|line| {
        Error::Config(format!("{name}, line {line}: this is not UTF-8; save the file as UTF-8"))
    })?;
    read_text(&name, &text)
}

pub(super) fn read_text(name: &str, text: &str) -> Result<Vec<Assignment>> {
    let mut document =
        Document { text, origin: &|line| format!("{name}, line {line}"), assignments: Vec::new() };
    match document.parse(name)? {
        Node::Map(entries) => document.add_entries(&[], entries),
        Node::Scalar(Value::Null) => {}
        _ => {
            return Err(Error::Config(format!(
                "{name} must hold sections such as `trainer:`, not a list or a single value"
            )));
        }
    }
    Ok(document.assignments)
}

/// UTF-8, or UTF-16 with a byte order mark, as PowerShell writes. An error is the number of a line.
fn decode(bytes: &[u8]) -> Result<String, usize> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>())
            .map_err(|_| 1)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
            Err(error) => {
                Err(1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count())
            }
        },
    }
}

/// `--key=VALUE`. Only lists and maps are read as YAML, so a `#` or a `:` in a path stays text.
pub(super) fn read_flag(key: &str, value: Option<&str>) -> Result<Vec<Assignment>> {
    let origin = format!("--{key}{}", value.map(|value| format!("={value}")).unwrap_or_default());
    let mut path: Vec<_> = key.trim_end_matches('+').split('.').map(String::from).collect();
    path.extend(key.ends_with('+').then(|| APPEND.to_owned()));
    let Some(text) = value else {
        return Ok(vec![Assignment { path, readings: vec![json!(true)], origin }]);
    };
    let mut document = Document { text, origin: &|_| origin.clone(), assignments: Vec::new() };
    match text.starts_with(['[', '{']).then(|| document.parse(&origin)) {
        // A file name such as `{epoch}` looks like a map without values.
        Some(Ok(node)) if !matches!(&node, Node::Map(entries) if entries.iter().any(|(_, value)| value.value.is_absent(text))) =>
        {
            if key.ends_with('+') && matches!(node, Node::Map(_)) {
                document.assignments.push(Assignment {
                    path: path.clone(),
                    readings: vec![Value::Null],
                    origin: origin.clone(),
                });
                path.last_mut().into_iter().for_each(|last| *last = "-1".into());
            }
            document.add(path, node, (1, text));
        }
        _ => document.assignments.push(Assignment {
            path,
            readings: readings(scalar(text), text),
            origin: origin.clone(),
        }),
    }
    Ok(document.assignments)
}

/// What plain text most likely means.
fn scalar(text: &str) -> Value {
    let digits = text.trim().replace('_', "");
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" => json!(true),
        "false" | "no" | "off" => json!(false),
        "null" | "~" | "" => Value::Null,
        _ => (digits.parse::<u64>().map(Value::from).ok())
            .or(digits.parse::<i64>().map(Value::from).ok())
            .or(digits.parse::<f64>().ok().filter(|number| number.is_finite()).map(Value::from))
            .unwrap_or_else(|| json!(text)),
    }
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
    [Some(value), unquoted, whole, as_text, pythonic].into_iter().flatten().collect()
}

enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

impl Node {
    fn is_absent(&self, source: &str) -> bool {
        matches!(self, Self::Scalar(Value::Null)) && !source.contains("null")
    }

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

    /// `type` goes first, since it resets the others.
    fn add_entries(&mut self, path: &[String], mut entries: Vec<(Spanned<String>, Spanned<Node>)>) {
        entries.sort_by_key(|(key, _)| key.value != "type");
        // A place for anchors, as in Compose files.
        for (key, node) in
            entries.into_iter().filter(|(key, _)| !(path.is_empty() && key.value.starts_with("x-")))
        {
            let path = path.iter().cloned().chain(key.value.split('.').map(String::from)).collect();
            self.add_spanned(path, key.defined.line(), node);
        }
    }

    fn add_spanned(&mut self, path: Vec<String>, line: u64, node: Spanned<Node>) {
        let span = node.defined.span();
        let text: String =
            self.text.chars().skip(span.offset() as usize).take(span.len() as usize).collect();
        self.add(path, node.value, (line, &text));
    }

    fn add(&mut self, path: Vec<String>, node: Node, (line, text): (u64, &str)) {
        let origin = (self.origin)(line);
        match node {
            Node::Map(entries) => self.add_entries(&path, entries),
            Node::Scalar(value) => {
                self.assignments.push(Assignment { path, readings: readings(value, text), origin })
            }
            Node::List(items) => {
                // Item by item, a name can stand for a type and an error has its own line.
                let is_typed = ["callbacks", "loggers"].contains(&path[path.len() - 1].as_str());
                if !is_typed && !items.iter().any(|item| item.value.has_maps()) {
                    return self.assignments.push(Assignment {
                        path,
                        readings: vec![Node::List(items).into_value()],
                        origin,
                    });
                }
                self.assignments.push(Assignment {
                    path: path.clone(),
                    readings: vec![json!([])],
                    origin,
                });
                for (index, item) in items.into_iter().enumerate() {
                    self.add_spanned(
                        [&path[..], &[index.to_string()]].concat(),
                        item.referenced.line(),
                        item,
                    );
                }
            }
        }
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
        Ok(Node::Scalar(if value.is_finite() { value.into() } else { value.to_string().into() }))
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
