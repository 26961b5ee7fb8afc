//! Noticing changes in the sections of a configuration whose types are the user's.

use std::fs::File;
use std::io::Read;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::checkpoint::Header;
use crate::data::Mode;
use crate::json::{self, Keys};
use crate::trainer::config::TrainerBuilder;

/// The key of the recipe under which [`DataSection::file_hash`] is saved.
pub(super) const FILE_HASH: &str = "data file";

/// How much of a file's start is hashed, together with its length.
const HASHED_BYTES: u64 = 1 << 20;

/// How the section called `name` differs from the one that was `saved`.
///
/// JSON cannot tell a field that a program has gained from an entry that was added to a map. So the
/// saved section is read as its type first, which fills in the defaults of new fields.
pub(super) fn section_changes(
    name: &str,
    saved: &Value,
    current: &Value,
    modernise: impl Fn(&Value) -> Option<Value>,
) -> Option<String> {
    let compare = |saved: &Value, keys| {
        json::differences(&json!({ name: saved }), &json!({ name: current }), keys)
    };
    compare(saved, Keys::All)?;
    match modernise(saved) {
        Some(modern) => compare(&modern, Keys::All),
        None => compare(saved, Keys::Shared),
    }
}

/// The command line's `data` section; null without a command line.
pub(super) struct DataSection {
    keys: Value,
    local_keys: &'static [&'static str],
    modernise: fn(&Value) -> Option<Value>,
    /// Whether the dataset hashes its own content, so that it does not matter which file holds it.
    is_hashed: bool,
    file_hash: Option<String>,
}

impl DataSection {
    pub fn new(config: &TrainerBuilder, is_hashed: bool) -> Self {
        let keys = config.data.clone().unwrap_or_default();
        let file_hash = keys["file"].as_str().filter(|_| !is_hashed).and_then(hash_file);
        let modernise = config.modernise_data.unwrap_or(|_| None);
        Self { keys, local_keys: config.local_data_keys, modernise, is_hashed, file_hash }
    }

    /// A hash of what `data.file` names, if that is a file and the dataset has no hash of its own.
    pub fn file_hash(&self) -> Option<&str> {
        self.file_hash.as_deref()
    }

    pub fn portable(&self) -> Value {
        self.without_local_keys(&self.keys, self.is_hashed || self.file_hash.is_some())
    }

    pub fn changes_since(&self, saved: &Header) -> Option<String> {
        // Checkpoints of format 1 have no hash, and get the benefit of the doubt.
        let is_same_file =
            |hash: &String| saved.recipe.get(FILE_HASH).is_none_or(|saved| saved == hash);
        let is_file_local = self.is_hashed || self.file_hash.as_ref().is_some_and(is_same_file);
        let whole = &saved.config["data"];
        let modernise =
            |_: &Value| Some(self.without_local_keys(&(self.modernise)(whole)?, is_file_local));
        let then = self.without_local_keys(whole, is_file_local);
        section_changes(
            "data",
            &then,
            &self.without_local_keys(&self.keys, is_file_local),
            modernise,
        )
    }

    /// Local keys say where data is and how it is loaded, but not what it is. A key of a usual name
    /// is one only if its value is of the usual kind: a user's own `mode` may be anything.
    fn without_local_keys(&self, section: &Value, is_file_local: bool) -> Value {
        let is_local = |key: &str, value: &Value| match key {
            _ if self.local_keys.contains(&key) => true,
            "file" => is_file_local,
            "dir" | "mirror" => value.is_string() || value.is_null(),
            "download" => value.is_boolean(),
            "workers" => value.is_number() || value.is_null(),
            "mode" => json::from_value::<Mode>(value).is_ok(),
            _ => false,
        };
        let mut section = section.clone();
        if let Value::Object(keys) = &mut section {
            keys.retain(|key, value| !is_local(key, value));
        }
        section
    }
}

fn hash_file(path: &str) -> Option<String> {
    // To read from a pipe would take away its data.
    let len = std::fs::metadata(path).ok().filter(|found| found.is_file())?.len();
    let mut start = Vec::new();
    File::open(path).ok()?.take(HASHED_BYTES).read_to_end(&mut start).ok()?;
    Some(format!("{:016x}", xxh3_64_with_seed(&start, len)))
}
