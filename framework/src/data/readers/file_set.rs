//! The files that a key such as `data.file` names.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::listing;
use crate::{Error, Result, json};

/// A file, a folder of files, a pattern such as `train-*.parquet`, or a list of those.
///
/// As the type of a key on the command line, it takes the files of all flags for that key.
#[derive(Clone, Debug, PartialEq)]
pub struct FileSet(Vec<PathBuf>);

impl FileSet {
    /// All that these files, folders and patterns name; `None` if there are none.
    pub fn of(entries: impl IntoIterator<Item: Into<PathBuf>>) -> Option<Self> {
        let entries: Vec<_> = entries.into_iter().map(Into::into).collect();
        (!entries.is_empty()).then_some(Self(entries))
    }

    /// The files, each once and in the order of their names. There is at least one.
    ///
    /// A folder gives the data files at any depth in it. A folder or a pattern that mixes splits, such as
    /// `train` and `test`, is refused.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        let mut paths = BTreeMap::new();
        for entry in &self.0 {
            for path in listing::files_of(entry)? {
                let absolute = std::path::absolute(&path).map_err(Error::io("open", &path))?;
                paths.entry(absolute).or_insert(path);
            }
        }
        Ok(paths.into_values().collect())
    }

    /// What messages call it: the path as the user gave it, or the first of several.
    pub fn name(&self) -> &Path {
        &self.0[0]
    }

    /// Whether both have a file in common, under any path. This set may have been named in another folder, so an
    /// entry that is not there counts if the other has one of its name.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let has_name =
            |entry: &PathBuf| other.0.iter().any(|own| own.file_name() == entry.file_name());
        let real_paths = |set: &Self| -> BTreeSet<_> {
            let files = set.0.iter().flat_map(|entry| listing::files_of(entry).unwrap_or_default());
            files.filter_map(|file| file.canonicalize().ok()).collect()
        };
        self.0.iter().filter(|entry| !entry.exists()).any(has_name)
            || !real_paths(self).is_disjoint(&real_paths(other))
    }

    /// The set under a dotted `key` of a `section` of the configuration, if that is the key's type.
    /// `read` reads the section as its type and writes it again.
    pub(crate) fn at_key(
        section: &Value,
        key: &str,
        read: impl Fn(&Value) -> Option<Value>,
    ) -> Option<Self> {
        let mut trial = section.clone();
        let given = json::at_key(&mut trial, key)?.take();
        let is_set = Self::is_type_at(|list| {
            *json::at_key(&mut trial, key)? = list;
            json::at_key(&mut read(&trial)?, key).map(Value::take)
        });
        json::from_value(&given).ok().filter(|_| is_set)
    }

    /// Whether a value of the configuration is a set. Only a set, given a list of one path, is written back
    /// as that path by `round_trip`.
    pub(crate) fn is_type_at(round_trip: impl FnOnce(Value) -> Option<Value>) -> bool {
        round_trip(json!(["path"])) == Some(json!("path"))
    }
}

impl<P: AsRef<Path>> From<P> for FileSet {
    fn from(path: P) -> Self {
        Self(vec![path.as_ref().into()])
    }
}

impl fmt::Display for FileSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().map(|entry| entry.display()).collect();
        f.write_str(&json::abridged(&entries, ", "))
    }
}

impl Serialize for FileSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [only] => only.serialize(serializer),
            several => several.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for FileSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Entries)
    }
}

struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = FileSet;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a file, a folder, a pattern or a list of them")
    }

    fn visit_str<E: serde::de::Error>(self, path: &str) -> Result<FileSet, E> {
        Ok(path.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<FileSet, A::Error> {
        let mut entries = Vec::new();
        while let Some(FileSet(more)) = items.next_element()? {
            entries.extend(more);
        }
        FileSet::of(entries).ok_or_else(|| A::Error::invalid_length(0, &self))
    }
}
