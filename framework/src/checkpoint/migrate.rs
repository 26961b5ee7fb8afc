//! Reading the headers of earlier formats.

use serde::de::Error as _;
use serde_json::{Value, json};

use super::{FORMAT_VERSION, Header};
use crate::json::{self, Misfit};

/// Reads the JSON of a header that was written in the format with this `version`.
pub(super) fn read_header(text: &str, version: u32) -> serde_json::Result<Header> {
    let mut header: Value = serde_json::from_str(text)?;
    if version != FORMAT_VERSION {
        upgrade_from_1(&mut header);
    }
    json::deserialize(&header).map_err(|Misfit { path, message }| {
        serde_json::Error::custom(format_args!("{message} at {path}"))
    })
}

/// Format 1 knew only synchronous training. It also wrote a few structs as arrays, which need no
/// change: serde reads those in the order of the fields.
fn upgrade_from_1(header: &mut Value) {
    if let Some(Value::Object(strategy)) = header.pointer_mut("/recipe/strategy") {
        strategy.insert("algorithm".into(), Value::Null);
    }
    if let Some(Value::Object(training)) = header.get_mut("training") {
        training.insert("replica_counts".into(), json!({}));
    }
}
