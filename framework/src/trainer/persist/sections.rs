//! Noticing changes in the sections of a configuration whose types are the user's.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::checkpoint::Header;
use crate::data::{FileSet, Mode};
use crate::json::{self, Keys};
use crate::trainer::config::TrainerBuilder;

/// The key of the recipe under which [`DataSection::file_hash`] is saved.
pub(super) const FILE_HASH: &str = "data file";

/// A file is hashed in pieces of this size, together with its length.
const PIECE_BYTES: u64 = 1 << 20;
/// Of a file that has more, this many are hashed.
const MAX_PIECES: u64 = 32;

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
    /// What `data.file` names, if the dataset has no hash.
    files: Vec<PathBuf>,
    file_hash: Option<String>,
}

impl DataSection {
    pub fn new(config: &TrainerBuilder, is_hashed: bool) -> Self {
        let keys = config.data.clone().unwrap_or_default();
        let modernise = config.modernise_data.unwrap_or(|_| None);
        let files = match FileSet::at_key(&keys, "file", modernise) {
            _ if is_hashed => Vec::new(),
            Some(set) => set.paths().unwrap_or_default(),
            None => Vec::from_iter(keys["file"].as_str().map(PathBuf::from)),
        };
        let file_hash = hash_files(&files, 1).map(|hash| format!("{hash:016x}"));
        Self { keys, local_keys: config.local_data_keys, modernise, is_hashed, files, file_hash }
    }

    /// A hash of the start of each file that `data.file` names, if the dataset has no hash of its own.
    pub fn file_hash(&self) -> Option<&str> {
        self.file_hash.as_deref()
    }

    /// The same for all of the files or, if they are large, for pieces from all over them.
    pub fn wide_file_hash(&self) -> Option<u64> {
        hash_files(&self.files, MAX_PIECES)
    }

    pub fn has_other_file(&self, saved: &Header) -> bool {
        saved.recipe[FILE_HASH]
            .as_str()
            .zip(self.file_hash())
            .is_some_and(|(then, now)| then != now)
    }

    pub fn is_given(&self) -> bool {
        !self.keys.is_null()
    }

    pub fn portable(&self) -> Value {
        self.without_local_keys(&self.keys, self.is_hashed || self.file_hash.is_some())
    }

    pub fn changes_since(&self, saved: &Header) -> Option<String> {
        let is_file_local =
            self.is_hashed || (self.file_hash.is_some() && !self.has_other_file(saved));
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
        for dotted in self.local_keys {
            json::at_key(&mut section, dotted).map(Value::take);
        }
        section
    }
}

/// The files share the `pieces`, but each gets at least one. `None` if there are no files.
fn hash_files(paths: &[PathBuf], pieces: u64) -> Option<u64> {
    let hashes = paths.iter().map(|path| hash_file(path, pieces.div_ceil(paths.len() as u64)));
    let hashes: Vec<_> = hashes.collect::<Option<_>>()?;
    hashes.into_iter().reduce(|earlier, next| xxh3_64_with_seed(&next.to_le_bytes(), earlier))
}

/// Hashes up to this many `pieces`, which are evenly spread from the file's start on.
fn hash_file(path: &Path, pieces: u64) -> Option<u64> {
    // To read from a pipe would take away its data.
    let len = std::fs::metadata(path).ok().filter(|found| found.is_file())?.len();
    let stride = len.div_ceil(pieces).max(PIECE_BYTES);
    let mut file = File::open(path).ok()?;
    let mut hash = Xxh3::with_seed(len);
    let mut piece = Vec::new();
    for start in (0..len.div_ceil(stride)).map(|number| number * stride) {
        piece.clear();
        file.seek(SeekFrom::Start(start)).ok()?;
        (&mut file).take(PIECE_BYTES).read_to_end(&mut piece).ok()?;
        hash.update(&piece);
    }
    Some(hash.digest())
}
