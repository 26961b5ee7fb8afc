//! Helpers for configuration and state held as JSON values.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};

pub(crate) fn to_value(value: &impl Serialize) -> Result<Value> {
    // Through text, so that an f32 of 0.1 stays 0.1 and does not become 0.10000000149.
    serde_json::to_string(value).and_then(|text| serde_json::from_str(&text)).map_err(Error::other)
}

pub(crate) fn from_value<T: DeserializeOwned>(value: &Value) -> Result<T> {
    T::deserialize(value).map_err(Error::other)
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

/// Says where two values differ, if they do. Keys that only one has are passed over, so that a
/// setting added later does not lock out what was saved before it.
pub(crate) fn differences(saved: &Value, current: &Value) -> Option<String> {
    differences_by(saved, current, &|key, saved, current| {
        format!("{key} was {saved} and is now {current}")
    })
}

type Wording<'a> = &'a dyn Fn(&str, &Value, &Value) -> String;

/// [`differences`] in other words.
pub(crate) fn differences_by(first: &Value, second: &Value, say: Wording) -> Option<String> {
    fn find(key: &str, first: &Value, second: &Value, say: Wording) -> Vec<String> {
        let within =
            |(name, (first, second)): (String, _)| find(&join(key, &name), first, second, say);
        match (first, second) {
            (Value::Object(first), Value::Object(second)) => first
                .iter()
                .filter_map(|(name, value)| Some((name.clone(), (value, second.get(name)?))))
                .flat_map(within)
                .collect(),
            (Value::Array(first), Value::Array(second)) if first.len() == second.len() => (0..)
                .map(|index: usize| index.to_string())
                .zip(first.iter().zip(second))
                .flat_map(within)
                .collect(),
            _ => (first != second).then(|| say(key, first, second)).into_iter().collect(),
        }
    }
    let found = find("", first, second, say);
    (!found.is_empty()).then(|| abridged(&found, "; "))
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

/// A float that survives JSON, which has no NaN or infinity, by writing those as text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "NumberOrText", try_from = "NumberOrText")]
pub(crate) struct Float(pub f64);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum NumberOrText {
    Number(f64),
    Text(String),
}

impl From<Float> for NumberOrText {
    fn from(Float(value): Float) -> Self {
        if value.is_finite() { Self::Number(value) } else { Self::Text(value.to_string()) }
    }
}

impl TryFrom<NumberOrText> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(value: NumberOrText) -> Result<Self, Self::Error> {
        match value {
            NumberOrText::Number(value) => Ok(Self(value)),
            NumberOrText::Text(text) => text.parse().map(Self),
        }
    }
}
