//! A JSON array as JSON Lines. Its items are parsed one at a time, since a parsed one takes many times its text.

use std::fmt;
use std::path::Path;

use serde::de::{Deserializer as _, SeqAccess, Visitor};
use serde_json::{Deserializer, Value};

use crate::data::readers::bytes::Bytes;
use crate::{Error, Result};

struct Lines;

impl<'de> Visitor<'de> for Lines {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<String, A::Error> {
        let mut lines = String::new();
        while let Some(item) = items.next_element::<Value>()? {
            lines += &format!("{item}\n");
        }
        Ok(lines)
    }
}

pub(super) fn to_json_lines(path: &Path, text: &str) -> Result<Bytes> {
    let mut reader = Deserializer::from_str(text);
    let lines = reader.deserialize_seq(Lines).and_then(|lines| reader.end().map(|()| lines));
    let lines = lines
        .map_err(|error| Error::Data(format!("{path:?} is not a whole JSON array: {error}")))?;
    Ok(Bytes::in_memory(path, lines.into_bytes()))
}
