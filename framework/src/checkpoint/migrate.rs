//! Reading the headers that earlier releases have written.

use serde::de::Error as _;
use serde_json::{Value, json};

use super::{Header, savers_in};
use crate::json::{self, Misfit};
use crate::tensors::unique_names;

/// Reads the JSON of a header that was written in the format with this `version`.
pub(super) fn read_header(text: &str, version: u32) -> serde_json::Result<Header> {
    let mut header: Value = serde_json::from_str(text)?;
    if version < 2 {
        upgrade_from_1(&mut header);
    }
    if version < 3 {
        // Until then every tensor was in the one file.
        put(Some(&mut header), "shards", Value::Null);
    }
    if header.get("data").is_none() {
        record_goals(&mut header);
    }
    json::deserialize(&header).map_err(|Misfit { path, message }| {
        serde_json::Error::custom(format_args!("{message} at {path}"))
    })
}

/// Format 1 knew only synchronous training, and hashed no content. It also wrote a few structs as arrays, which need
/// no change: serde reads those in the order of the fields.
///
/// It wrote a setting that is not finite as null, which only that setting's type can tell from an absent one. So
/// [`json::differences`] takes null for any such number.
fn upgrade_from_1(header: &mut Value) {
    put(header.pointer_mut("/recipe/strategy"), "algorithm", Value::Null);
    put(header.get_mut("identity"), "content", json!([]));
    put(header.get_mut("training"), "replica_counts", json!({}));
    record_criteria(header);
}

/// The state of early stopping and of the plateau did not say what it is of, but their settings do.
fn record_criteria(header: &mut Value) {
    let list =
        |pointer| header.pointer(pointer).and_then(Value::as_array).cloned().unwrap_or_default();
    let (callbacks, optimizers) = (list("/config/trainer/callbacks"), list("/recipe/optimizers"));
    let mut monitors = Vec::new();
    let names = unique_names(
        callbacks.iter().map(|callback| callback["type"].as_str().unwrap_or_default()),
    );
    for (name, callback) in names.iter().zip(&callbacks) {
        monitors.push((format!("/training/callbacks/{name}"), callback));
    }
    for (index, optimizer) in optimizers.iter().enumerate() {
        for (place, key) in ["scheduler", "weight_decay_scheduler"].into_iter().enumerate() {
            monitors.push((
                format!("/training/optimizers/{index}/schedules/{place}/1"),
                &optimizer[key],
            ));
        }
    }
    for (state, settings) in monitors {
        if settings["type"] == "early_stopping" || settings["type"] == "plateau" {
            put(
                header.pointer_mut(&state),
                "criterion",
                json!([settings["monitor"], settings["mode"]]),
            );
        }
    }
}

/// Before checkpoints recorded their data, the `mode` of a ranking was its goal, and its state did not say it.
fn record_goals(header: &mut Value) {
    let modes: Vec<_> = savers_in(&header["config"]).map(|saver| saver["mode"].clone()).collect();
    for (name, mode) in unique_names(modes.iter().map(|_| "model_checkpoint")).iter().zip(modes) {
        put(header.pointer_mut(&format!("/training/callbacks/{name}")), "goal", mode);
    }
}

/// Adds an entry, if the `map` is one.
fn put(map: Option<&mut Value>, key: &str, value: Value) {
    if let Some(Value::Object(entries)) = map {
        entries.entry(key).or_insert(value);
    }
}
