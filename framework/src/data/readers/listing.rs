//! Picking the data out of what a folder holds or a pattern matches.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::{Error, Result, console};

const COMPRESSIONS: [&str; 5] = ["gz", "bz2", "xz", "zst", "lz4"];
const RECORDS: [&str; 7] = ["jsonl", "json", "ndjson", "parquet", "pq", "csv", "tsv"];
const TEXTS: [&str; 3] = ["txt", "text", "md"];

/// What `datasets`, Spark, operating systems and our own runs leave beside data, in lower case.
const BY_PRODUCTS: [&str; 11] = [
    "dataset_info.json",
    "dataset_infos.json",
    "dataset-metadata.json",
    "_success",
    "_metadata",
    "_common_metadata",
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "desktop.ini",
    "lightning_logs",
];
/// The stems of the files that describe a dataset.
const NOTES: [&str; 5] = ["readme", "license", "licence", "citation", "changelog"];

/// The files that a file, a folder or a pattern stands for. A name that exists is never a pattern.
pub(super) fn files_of(entry: &Path) -> Result<Vec<PathBuf>> {
    let is_pattern = !entry.exists() && entry.to_string_lossy().contains(['*', '?', '[']);
    let files = if is_pattern {
        matches_of(entry)?
    } else if entry.is_dir() {
        data_among(entry, walk(entry)?)?
    } else {
        return Ok(vec![entry.into()]);
    };
    refuse_mixed_splits(entry, &files)?;
    Ok(files)
}

/// The extension in lower case, before any that stands for compression.
pub(super) fn format_of(path: &Path) -> String {
    split_name(path).1
}

/// A file's stem and its [format](format_of).
fn split_name(path: &Path) -> (String, String) {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let unpacked = name.rsplit_once('.').filter(|(_, last)| COMPRESSIONS.contains(last));
    let name = unpacked.map_or(&*name, |(rest, _)| rest);
    let (stem, format) = name.rsplit_once('.').unwrap_or((name, ""));
    (stem.into(), format.into())
}

fn has_records(path: &Path) -> bool {
    RECORDS.contains(&&*format_of(path))
}

fn is_by_product(name: &std::ffi::OsStr) -> bool {
    let name = name.to_string_lossy().to_lowercase();
    // Office marks an open file with one whose name starts with `~$`.
    name.starts_with('.') || name.starts_with("~$") || BY_PRODUCTS.contains(&&*name)
}

fn walk(folder: &Path) -> Result<Vec<PathBuf>> {
    let has = |name| folder.join(name).is_file();
    let is_dict = has("dataset_dict.json");
    if is_dict || (has("state.json") && has("dataset_info.json")) {
        let split = if is_dict { "[\"train\"]" } else { "" };
        return Err(Error::Data(format!(
            "{folder:?} was written by `save_to_disk`, in Arrow's format; convert it with \
             datasets.load_from_disk(FOLDER){split}.to_parquet(\"data.parquet\")"
        )));
    }
    let entries = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    let mut files = Vec::new();
    for entry in entries.into_iter().filter_entry(|entry| !is_by_product(entry.file_name())) {
        match entry {
            Ok(entry) => files.extend(entry.file_type().is_file().then(|| entry.into_path())),
            // An editor's lock is a hidden link to nothing.
            Err(error) if error.path().and_then(Path::file_name).is_some_and(is_by_product) => {}
            Err(error) => return Err(Error::Data(format!("cannot list {folder:?}: {error}"))),
        }
    }
    Ok(files)
}

fn matches_of(pattern: &Path) -> Result<Vec<PathBuf>> {
    // The folders that exist are taken literally, whatever their names have in them.
    let base = pattern.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    let rest = pattern.strip_prefix(base).unwrap_or(pattern);
    let escaped = Path::new(&glob::Pattern::escape(&base.to_string_lossy())).join(rest);
    let no_match =
        |why: &str| Error::Data(format!("there is no file {pattern:?}, and as a pattern it {why}"));
    let found = glob::glob(&escaped.to_string_lossy())
        .map_err(|error| no_match(&format!("is not valid: {}", error.msg)))?;
    let depth = |path: &Path| path.iter().filter(|name| *name != ".").count();
    let mut files = Vec::new();
    let mut has_folders = false;
    for path in found {
        let path =
            path.map_err(|error| Error::Data(format!("cannot list {pattern:?}: {error}")))?;
        if path.iter().rev().take(depth(&path).saturating_sub(depth(base))).any(is_by_product) {
            continue;
        }
        has_folders |= path.is_dir();
        files.extend(if path.is_dir() { walk(&path)? } else { vec![path] });
    }
    if files.is_empty() {
        return Err(no_match("matches none"));
    }
    // `**` finds a file again through each folder above it.
    files.sort();
    files.dedup();
    let takes_any_name = has_folders || pattern.ends_with("*") || pattern.ends_with("*.*");
    if takes_any_name { data_among(pattern, files) } else { Ok(files) }
}

/// The files of records, or else the plain texts, or else all: their content will say what they are.
fn data_among(entry: &Path, mut files: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    files.retain(|file| has_records(file) || !NOTES.contains(&&*split_name(file).0));
    let (records, others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| has_records(file));
    let (texts, unknown): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|file| TEXTS.contains(&&*format_of(file)));
    if !records.is_empty() && texts.len() > records.len() {
        return Err(Error::Data(format!(
            "{entry:?} has both plain text, such as {:?}, and records, such as {:?}; give a pattern for one of them",
            texts[0], records[0]
        )));
    }
    let mut kinds = [records, texts, unknown].into_iter().filter(|files| !files.is_empty());
    let data = kinds.next().ok_or_else(|| Error::Data(format!("{entry:?} has no data files")))?;
    let passed_over: Vec<_> = kinds.flatten().collect();
    if let Some(first) = passed_over.first() {
        console::warn_once(format!(
            "passed over {} of the files in {entry:?}, such as {first:?}, for being of another kind than {:?}",
            passed_over.len(),
            data[0]
        ));
    }
    refuse_copies(entry, &data)?;
    Ok(data)
}

/// A dataset that is offered in two formats, or is unpacked beside its archive, would count twice.
fn refuse_copies(entry: &Path, files: &[PathBuf]) -> Result<()> {
    let mut by_stem = BTreeMap::new();
    for file in files.iter().filter(|file| has_records(file)) {
        if let Some(twin) = by_stem.insert((file.parent(), split_name(file).0), file) {
            return Err(Error::Data(format!(
                "{entry:?} has both {twin:?} and {file:?}, which may hold the same rows; give a pattern for one format"
            )));
        }
    }
    Ok(())
}

/// The splits that the words in a path name, as `datasets` spells them.
fn splits_in(path: &Path) -> BTreeSet<&'static str> {
    let split_of = |word| match word {
        "train" | "training" => Some("train"),
        "validation" | "valid" | "val" | "dev" => Some("validation"),
        "test" | "testing" | "eval" | "evaluation" => Some("test"),
        _ => None,
    };
    let path = path.to_string_lossy().to_lowercase();
    path.split(|letter: char| !letter.is_alphabetic()).filter_map(split_of).collect()
}

fn refuse_mixed_splits(entry: &Path, files: &[PathBuf]) -> Result<()> {
    // The folders that all are in say nothing about how they differ.
    let holds_all = |folder: &&Path| files.iter().all(|file| file.starts_with(folder));
    let shared = files[0].ancestors().find(holds_all).unwrap_or(Path::new(""));
    let mut by_splits = BTreeMap::new();
    for file in files {
        by_splits.entry(splits_in(file.strip_prefix(shared).unwrap_or(file))).or_insert(file);
    }
    // The titles of texts may have such words by chance, but hardly all of them.
    if !has_records(&files[0]) && by_splits.contains_key(&BTreeSet::new()) {
        return Ok(());
    }
    let is_held_out = |splits: &BTreeSet<_>| splits.iter().any(|split| *split != "train");
    let Some((splits, held_out)) = by_splits.iter().find(|(splits, _)| is_held_out(splits)) else {
        return Ok(());
    };
    match by_splits.iter().find(|(others, _)| *others != splits) {
        None => Ok(()),
        Some((_, other)) => Err(Error::Data(format!(
            "{entry:?} mixes splits: it has {other:?} and {held_out:?}; give a pattern or a folder for one split, \
             or a list with an entry for each"
        ))),
    }
}
