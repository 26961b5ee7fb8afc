//! The `tojson` filter of chat templates.

use std::io;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::PrettyFormatter;

/// As deep as a record can be.
const MAX_DEPTH: usize = 128;
const BYTES_PER_FUEL: usize = 64;

/// Python's `json.dumps`. Jinja's own filter is for HTML, and would give other tokens.
pub(super) fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refuse("tojson does not take ensure_ascii=true".into()));
    }
    options.assert_all_used()?;
    charge(state, value, 0)?;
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

fn refuse(why: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, why)
}

/// Takes the fuel for writing `value`, which may refer to one thing many times, or to itself.
fn charge(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(refuse(format!("tojson takes values of up to {MAX_DEPTH} levels")));
    }
    state.consume_fuel((1 + depth + value.as_str().map_or(0, str::len) / BYTES_PER_FUEL) as u64)?;
    let kind = value.kind();
    if !matches!(kind, ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        return Ok(());
    }
    for item in value.try_iter()? {
        charge(state, &item, depth + 1)?;
        if kind == ValueKind::Map {
            charge(state, &value.get_item(&item)?, depth + 1)?;
        }
    }
    Ok(())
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
