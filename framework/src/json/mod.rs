//! Helpers for configuration and state held as JSON values.

mod convert;
mod differences;
mod floats;

use std::fmt;

pub(crate) use convert::{Misfit, deserialize, from_value, to_value};
pub(crate) use differences::{Keys, differences, differences_by};
pub(crate) use floats::{Float, spell_float};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result, redact};

/// What a `T` that was saved as `value` is now, with the defaults of the fields that it has gained.
pub(crate) fn modernise<T: Serialize + DeserializeOwned>(value: &Value) -> Option<Value> {
    to_value(&from_value::<T>(value).ok()?).ok()
}

pub(crate) fn to_yaml(value: &Value) -> Result<String> {
    serde_saphyr::to_string(value).map_err(Error::other)
}

/// Every value that is not a filled map, under its dotted key.
pub(crate) fn leaves(value: &Value) -> Vec<(String, &Value)> {
    match value {
        Value::Object(map) if !map.is_empty() => map
            .iter()
            .flat_map(|(key, value)| {
                leaves(value).into_iter().map(move |(rest, leaf)| (join(key, &rest), leaf))
            })
            .collect(),
        _ => vec![(String::new(), value)],
    }
}

/// Every text in `value`, under its dotted key.
pub(crate) fn texts(value: &Value) -> Vec<(String, &str)> {
    let parts: Vec<_> = match value {
        Value::String(text) => return vec![(String::new(), text)],
        Value::Array(items) => {
            items.iter().enumerate().map(|(i, item)| (i.to_string(), item)).collect()
        }
        Value::Object(map) => map.iter().map(|(key, value)| (key.clone(), value)).collect(),
        _ => Vec::new(),
    };
    let within = |(key, part): (String, _)| {
        texts(part).into_iter().map(move |(rest, text)| (join(&key, &rest), text))
    };
    parts.into_iter().flat_map(within).collect()
}

/// The value under a dotted key.
pub(crate) fn at_key<'a>(value: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let pointer: String = key.split_terminator('.').map(|part| format!("/{part}")).collect();
    value.pointer_mut(&pointer)
}

/// `value` as it may be stored or shown: without the secrets of any URLs.
pub(crate) fn redacted(value: &Value) -> Value {
    match value {
        Value::String(text) => redact(text).into(),
        Value::Array(items) => items.iter().map(redacted).collect(),
        Value::Object(map) => {
            map.iter().map(|(key, value)| (key.clone(), redacted(value))).collect()
        }
        other => other.clone(),
    }
}

/// Puts each of the leaves of `changes` into `target`.
pub(crate) fn merge(target: &mut Value, changes: &Value) {
    match (target, changes) {
        (Value::Object(target), Value::Object(changes)) => {
            for (key, change) in changes {
                merge(target.entry(key).or_insert(Value::Null), change);
            }
        }
        (target, _) => *target = changes.clone(),
    }
}

/// Leaves only what lies at or below one of these paths of keys.
pub(crate) fn retain_paths(value: &mut Value, paths: &[&[String]]) {
    if let Some(entries) =
        value.as_object_mut().filter(|_| paths.iter().all(|path| !path.is_empty()))
    {
        entries.retain(|key, value| {
            let below: Vec<_> =
                paths.iter().filter(|path| path[0] == *key).map(|path| &path[1..]).collect();
            retain_paths(value, &below);
            !below.is_empty()
        });
    }
}

pub(crate) fn join(prefix: &str, key: &str) -> String {
    let dot = if prefix.is_empty() || key.is_empty() { "" } else { "." };
    format!("{prefix}{dot}{key}")
}

/// The first few `items`, and how many more there are.
pub(crate) fn abridged(items: &[impl fmt::Display], separator: &str) -> String {
    const SHOWN: usize = 12;
    let mut shown: Vec<_> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    if items.len() > SHOWN {
        shown.push(format!("and {} more", items.len() - SHOWN));
    }
    shown.join(separator)
}
