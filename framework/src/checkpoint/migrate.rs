//! Reading the headers of earlier formats.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{FORMAT_VERSION, Header};

/// Reads the JSON of a header that was written in the format with this `version`.
pub(super) fn read_header(text: &str, version: u32) -> serde_json::Result<Header> {
    if version == FORMAT_VERSION {
        return serde_json::from_str(text);
    }
    let mut header: Value = serde_json::from_str(text)?;
    upgrade_from_1(&mut header);
    Header::deserialize(header)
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
