//! The JSON text of one record.

use std::fmt;

use indexmap::IndexSet;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

pub(super) type Fields = Map<String, Value>;

/// Tells the bytes of a JSON text that lie between its strings from those within them.
#[derive(Default)]
pub(super) struct Strings {
    is_inside: bool,
    is_escaped: bool,
}

impl Strings {
    /// Takes the text's next `byte`.
    pub fn is_outside(&mut self, byte: u8) -> bool {
        let was_inside = self.is_inside;
        self.is_inside ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = was_inside && byte == b'\\' && !self.is_escaped;
        !was_inside
    }
}

/// Python writes floats that JSON does not have. They become null, as they do from Parquet.
fn without_non_finite(mut json: &[u8]) -> Vec<u8> {
    let mut strings = Strings::default();
    let mut standard = Vec::with_capacity(json.len());
    while let [byte, rest @ ..] = json {
        let words = ["NaN", "Infinity", "-Infinity"];
        let after_word = || words.iter().find_map(|word| json.strip_prefix(word.as_bytes()));
        let after_word = strings.is_outside(*byte).then(after_word).flatten();
        standard.extend(after_word.map_or(std::slice::from_ref(byte), |_| b"null"));
        json = after_word.unwrap_or(rest);
    }
    standard
}

/// The error is what to tell the user of the record.
fn read<T>(
    json: &[u8],
    mut parse: impl FnMut(&[u8]) -> serde_json::Result<T>,
) -> Result<T, String> {
    parse(json).or_else(|_| parse(&without_non_finite(json))).map_err(|error| {
        if str::from_utf8(json).is_err() {
            return "the file is not UTF-8 text; save it as UTF-8".into();
        }
        let why = error.to_string().replace(" at line 1 column", " at column");
        format!("it is not one whole JSON object: {why:.200}")
    })
}

pub(super) fn parse(json: &[u8]) -> Result<Fields, String> {
    read(json, |json| serde_json::from_slice(json))
}

#[cfg(feature = "parquet")]
pub(super) fn parse_value(json: &[u8]) -> Result<Value, String> {
    read(json, |json| serde_json::from_slice(json))
}

/// Refuses what [`parse`] refuses, but keeps only the `names` of the fields.
pub(super) fn check(json: &[u8], names: &mut IndexSet<String>) -> Result<(), String> {
    read(json, |json| {
        let mut reader = serde_json::Deserializer::from_slice(json);
        reader.deserialize_map(Names(names))?;
        reader.end()
    })
}

struct Names<'a>(&'a mut IndexSet<String>);

impl<'de> Visitor<'de> for Names<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key()? {
            fields.next_value_seed(Checked)?;
            self.0.insert(name);
        }
        Ok(())
    }
}

/// Any value. serde's `IgnoredAny` would let bad text, huge numbers and deep nesting through.
struct Checked;

impl<'de> DeserializeSeed<'de> for Checked {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($($type:ty)?)),+) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )+};
}

impl<'de> Visitor<'de> for Checked {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    accept!(visit_unit(), visit_bool(bool), visit_str(&str));
    accept!(visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_entry_seed(Self, Self)?.is_some() {}
        Ok(())
    }
}
