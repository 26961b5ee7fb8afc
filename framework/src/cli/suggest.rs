//! What was meant by a key or a command that does not exist.

use serde_json::Value;

use crate::json;

/// Where Lightning's keys have gone.
const LIGHTNING_KEYS: [(&str, &str); 7] = [
    ("trainer.accumulate_grad_batches", "strategy.gradient_accumulation"),
    ("trainer.strategy", "strategy.type"),
    ("trainer.default_root_dir", "trainer.root_dir"),
    ("trainer.logger", "trainer.loggers"),
    ("lr_scheduler", "scheduler"),
    ("seed_everything", "trainer.seed"),
    ("ckpt_path", "resume"),
];

/// The key meant by `key`, among its `siblings` and the other sections of the configuration `all`.
pub(super) fn key(key: &str, siblings: &[String], all: &Value) -> Option<String> {
    for (theirs, ours) in LIGHTNING_KEYS {
        if key == theirs || key.starts_with(&format!("{theirs}.")) {
            return Some(ours.to_owned());
        }
    }
    let mut candidates = siblings.to_vec();
    for (other, _) in json::leaves(all) {
        if other.split('.').next() != key.split('.').next() {
            candidates.push(other);
        }
    }
    candidates.extend(["config".into(), "print_config".into()]);

    let is_in_another_section =
        |other: &&String| *other != key && other.rsplit('.').next() == key.rsplit('.').next();
    match candidates.iter().find(is_in_another_section) {
        Some(other) => Some(other.clone()),
        None => nearest(key, candidates.iter().map(String::as_str)).map(String::from),
    }
}

/// The candidate that `word` is a misspelling of, if any is close enough.
pub(super) fn nearest<'a>(
    word: &str,
    candidates: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let distance = |candidate: &&str| strsim::damerau_levenshtein(word, candidate);
    let max_distance = (word.len() / 4).max(2);
    candidates.min_by_key(distance).filter(|nearest| distance(nearest) <= max_distance)
}
