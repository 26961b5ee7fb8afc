//! The `tojson` filter of chat templates: Python's `json.dumps`. Jinja's own is for HTML, and gives other tokens.

use std::fmt::Write;

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::values::{Float, named, refusal};

/// As deep as a record can be.
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;
const BYTES_PER_FUEL: usize = 64;

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text: String,
    is_ascii: bool,
    sorts_keys: bool,
    /// Without one, all is on one line.
    indent: Option<String>,
    after_item: String,
    after_key: String,
}

pub(super) fn to_json(
    state: &State,
    value: &Value,
    options: Rest<ValueOrKwargs>,
) -> Result<String, Error> {
    let options = named(options, &["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let option = |name| options.get::<Option<Value>>(name).map(|value| value.unwrap_or(().into()));
    let is_ascii = option("ensure_ascii")?.is_true();
    let indent = match option("indent")? {
        none if none.is_none() => None,
        text if text.kind() == ValueKind::String => Some(text.to_string()),
        spaces => Some(" ".repeat(usize::try_from(spaces)?.min(MAX_INDENT))),
    };
    let [after_item, after_key] = match option("separators")? {
        none if none.is_none() => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
        pair => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
    };
    let sorts_keys = option("sort_keys")?.is_true();
    options.assert_all_used()?;
    let text = String::new();
    let mut writer = Writer { state, text, is_ascii, sorts_keys, indent, after_item, after_key };
    writer.value(value, 0)?;
    Ok(writer.text)
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(refusal(format!("tojson takes values of up to {MAX_DEPTH} levels")));
        }
        match (Float::of(value), value.kind()) {
            (Some(float), _) => self.push(&float.to_string()),
            (_, ValueKind::Number) => self.push(&value.to_string()),
            (_, ValueKind::None) => self.push("null"),
            (_, ValueKind::Bool) => self.push(&value.is_true().to_string()),
            (_, ValueKind::String) => self.string(value.as_str().unwrap_or_default()),
            (_, ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => self.items(value, depth),
            (_, other) => Err(refusal(format!("tojson cannot write a value that is {other}"))),
        }
    }

    fn items(&mut self, container: &Value, depth: usize) -> Result<(), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(container.try_iter()?);
        if is_map && self.sorts_keys {
            let mut keys = Vec::from_iter(items);
            keys.sort();
            items = Box::new(keys.into_iter());
        }
        self.push(if is_map { "{" } else { "[" })?;
        let mut is_empty = true;
        for mut item in items {
            if !std::mem::take(&mut is_empty) {
                self.push(&self.after_item.clone())?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.to_string())?;
                self.push(&self.after_key.clone())?;
                item = container.get_item(&item)?;
            }
            self.value(&item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.push(if is_map { "}" } else { "]" })
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent.clone() else { return Ok(()) };
        self.push("\n")?;
        (0..depth).try_for_each(|_| self.push(&indent))
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.is_ascii {
            return self.push(&quoted);
        }
        let mut escaped = String::new();
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => escaped.push(byte.into()),
                _ => write!(escaped, "\\u{unit:04x}")?,
            }
        }
        self.push(&escaped)
    }

    /// It costs fuel, since a value may refer to one thing many times.
    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel((1 + text.len() / BYTES_PER_FUEL) as u64)?;
        self.text.push_str(text);
        Ok(())
    }
}
