//! Saying where two configurations differ.

use serde_json::{Map, Value};

use super::floats::read_float;
use super::{abridged, join};

/// What to make of a key that only one side has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keys {
    /// It is a difference.
    All,
    /// It is a difference if the second side has it.
    OfSecond,
    /// It is passed over, so that a setting added later does not lock out what was saved before. But
    /// if each side has keys that the other lacks, they are different things, such as two variants.
    Shared,
}

/// Words a difference from its key and the two values.
type Wording<'a> = &'a dyn Fn(&str, &Value, &Value) -> String;

/// Says where two values differ, if they do.
pub(crate) fn differences(saved: &Value, current: &Value, keys: Keys) -> Option<String> {
    differences_by(saved, current, keys, &|key, saved, current| {
        format!("{key} was {saved} and is now {current}")
    })
}

/// [`differences`] in other words.
pub(crate) fn differences_by(
    first: &Value,
    second: &Value,
    keys: Keys,
    say: Wording,
) -> Option<String> {
    let mut search = Search { keys, say, found: Vec::new() };
    search.compare("", first, second);
    (!search.found.is_empty()).then(|| abridged(&search.found, "; "))
}

struct Search<'a> {
    keys: Keys,
    say: Wording<'a>,
    found: Vec<String>,
}

impl Search<'_> {
    fn compare(&mut self, key: &str, first: &Value, second: &Value) {
        match (first, second) {
            (Value::Object(first), Value::Object(second)) if !self.are_unlike(first, second) => {
                self.compare_maps(key, first, second);
            }
            (Value::Array(first), Value::Array(second)) if first.len() == second.len() => {
                for (index, (first, second)) in first.iter().zip(second).enumerate() {
                    self.compare(&join(key, &index.to_string()), first, second);
                }
            }
            // Checkpoints of format 1 hold a float that is not finite as null.
            (Value::Null, Value::String(text)) if read_float(text).is_some() => {}
            _ if first != second => self.found.push((self.say)(key, first, second)),
            _ => {}
        }
    }

    fn are_unlike(&self, first: &Map<String, Value>, second: &Map<String, Value>) -> bool {
        let has_own_keys =
            |this: &Map<_, _>, other: &Map<_, _>| this.keys().any(|key| !other.contains_key(key));
        let is_variant = first.len() == 1 && second.len() == 1;
        (is_variant || self.keys == Keys::Shared)
            && has_own_keys(first, second)
            && has_own_keys(second, first)
    }

    fn compare_maps(&mut self, key: &str, first: &Map<String, Value>, second: &Map<String, Value>) {
        for (name, value) in first {
            match second.get(name) {
                Some(other) => self.compare(&join(key, name), value, other),
                None if self.keys == Keys::All => {
                    self.compare(&join(key, name), value, &Value::Null)
                }
                None => {}
            }
        }
        for (name, value) in second {
            if self.keys != Keys::Shared && !first.contains_key(name) {
                self.compare(&join(key, name), &Value::Null, value);
            }
        }
    }
}
