//! Applying assignments to a typed value, one at a time, so that an error can name its origin.
//!
//! After each assignment the value is deserialised and serialised again. That checks it, fills in
//! a new type's defaults, and shows which keys exist, all without a schema.

use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Result, console, json};

/// As the last part of a path, a new item of a list. `-1` is its last item.
pub(super) const APPEND: &str = "+";

#[derive(Clone, Debug)]
pub(super) struct Assignment {
    pub path: Vec<String>,
    /// The ways to read the value; the first that fits is taken.
    pub readings: Vec<Value>,
    /// The flag, or the file and the line.
    pub origin: String,
}

impl Assignment {
    /// Makes `optimizer.lr` and its like apply to each of a module's optimizers.
    pub fn for_each_optimizer(self, count: usize) -> Vec<Self> {
        if self.path[0] == "optimizers" {
            return vec![self];
        }
        let under = |index: usize| Self {
            path: [&["optimizers".into(), index.to_string()], &self.path[..]].concat(),
            ..self.clone()
        };
        (0..count).map(under).collect()
    }

    /// The key as users write it.
    fn key(&self) -> String {
        let is_hoisted = self.path[0] == "optimizers"
            && self.path.len() > 2
            && !self.origin.contains("optimizers");
        self.path[if is_hoisted { 2 } else { 0 }..].join(".")
    }
}

pub(super) struct Tree<'a, T> {
    value: Value,
    /// The parts of a path that lead to this tree.
    depth: usize,
    /// The whole default configuration, for suggestions.
    all: &'a Value,
    /// Flags that have been applied.
    flags: Vec<Assignment>,
    /// The first assignment since which a required key has been missing.
    unfinished: Option<Assignment>,
    typed: PhantomData<T>,
}

impl<'a, T: Serialize + DeserializeOwned> Tree<'a, T> {
    pub fn new(key: Option<&str>, default: &T, all: &'a Value) -> Result<Self> {
        let (value, depth) = (json::to_value(default)?, usize::from(key.is_some()));
        Ok(Self { value, depth, all, flags: Vec::new(), unfinished: None, typed: PhantomData })
    }

    pub fn apply(&mut self, assignment: &Assignment) -> Result<()> {
        let path = &assignment.path[self.depth..];
        // A bare name stands for a type: `--strategy=ipu`, or `callbacks: [timer]`.
        let typed = [path, &["type".into()]].concat();
        let as_given = assignment.readings.iter().map(|reading| (path, reading));
        let as_type = assignment
            .readings
            .iter()
            .filter(|reading| reading.is_string())
            .map(|name| (&typed[..], name));
        let mut problems = Vec::new();
        for (path, reading) in as_given.chain(as_type) {
            match self.attempt(assignment, path, reading) {
                Ok(()) => {
                    self.flags
                        .extend(assignment.origin.starts_with("--").then(|| assignment.clone()));
                    return Ok(());
                }
                Err(problem) => problems.push(problem),
            }
        }
        let problem = problems
            .iter()
            .find(|problem| problem.starts_with("unknown variant"))
            .unwrap_or(&problems[0]);
        Err(Error::Config(match problem.strip_prefix("unknown field") {
            Some(_) => format!("{}: {}", assignment.origin, self.unknown_key(assignment)),
            None => format!("{}: bad value for {}: {problem}", assignment.origin, assignment.key()),
        }))
    }

    fn attempt(
        &mut self,
        assignment: &Assignment,
        path: &[String],
        reading: &Value,
    ) -> Result<(), String> {
        let mut value = self.value.clone();
        let (mut is_reset, mut is_empty_section) = (false, false);
        match path.split_last() {
            Some((last, section)) if last == "type" => {
                let section = slot(&mut value, section)?;
                is_reset = section.get("type") != Some(reading);
                if is_reset {
                    *section = json!({ "type": reading });
                }
            }
            _ => {
                let target = slot(&mut value, path)?;
                // A section with nothing under it changes nothing, unless it can be left out altogether.
                is_empty_section = reading.is_null() && target.is_object();
                *target = reading.clone();
            }
        }
        match T::deserialize(&value).map_err(|error| error.to_string()) {
            Ok(typed) => {
                value = json::to_value(&typed).map_err(|error| error.to_string())?;
                if !reading.is_null() && find(&value, path).is_none() {
                    return Err("unknown field".into());
                }
                self.unfinished = None;
            }
            Err(_) if is_empty_section => return Ok(()),
            Err(problem)
                if (problem.starts_with("missing field") && !problem.ends_with("`type`"))
                    || (reading.is_null() && path.last().is_some_and(|last| last == APPEND)) =>
            {
                self.unfinished.get_or_insert_with(|| assignment.clone());
            }
            Err(problem) => return Err(problem),
        }
        if is_reset {
            self.warn_of_reset(assignment, self.depth + path.len() - 1);
        }
        self.value = value;
        Ok(())
    }

    fn warn_of_reset(&mut self, reset: &Assignment, section_len: usize) {
        let section = &reset.path[..section_len];
        let is_lost =
            |flag: &mut Assignment| flag.path.starts_with(section) && flag.path.len() > section_len;
        for lost in
            self.flags.extract_if(.., is_lost).filter(|flag| flag.path[section_len] != "type")
        {
            console::warn(format_args!(
                "{} has no effect, because {} comes later and resets that section",
                lost.origin, reset.origin
            ));
        }
    }

    fn unknown_key(&self, assignment: &Assignment) -> String {
        let (key, path) = (assignment.key(), &assignment.path[self.depth..]);
        let known = (0..path.len())
            .rev()
            .find_map(|len| Some((len, find(&self.value, &path[..len])?.as_object()?)));
        let (siblings, kind) = known.map_or((Vec::new(), None), |(len, section)| {
            let prefix =
                key.rsplitn(path.len() - len + 1, '.').nth(path.len() - len).unwrap_or_default();
            (
                section.keys().map(|name| json::join(prefix, name)).collect(),
                section.get("type").and_then(Value::as_str),
            )
        });
        let section_of = |key: &str| key.split('.').next().map(String::from);
        let elsewhere = json::leaves(self.all)
            .into_iter()
            .map(|(other, _)| other)
            .filter(|other| section_of(other) != section_of(&key));
        let candidates: Vec<_> = siblings
            .iter()
            .cloned()
            .chain(elsewhere)
            .chain(["config".into(), "print_config".into()])
            .collect();
        let last_part = |key: &str| key.rsplit('.').next().map(String::from);
        let moved = candidates
            .iter()
            .find(|other| last_part(other) == last_part(&key) && **other != key)
            .cloned();
        let renamed = LIGHTNING_KEYS
            .iter()
            .find(|(theirs, _)| key == *theirs || key.starts_with(&format!("{theirs}.")))
            .map(|(_, ours)| ours.to_string());
        let of_type = kind.map(|kind| format!(" for type {kind}")).unwrap_or_default();
        match renamed.or(moved).or_else(|| nearest(&key, candidates.into_iter())) {
            Some(other) => format!("unknown key {key}{of_type}; did you mean {other}?"),
            None => format!(
                "unknown key {key}{of_type}; the keys there are {}",
                json::abridged(&siblings, ", ")
            ),
        }
    }

    pub fn finish(self) -> Result<T> {
        T::deserialize(&self.value).map_err(|problem| match &self.unfinished {
            Some(assignment) => Error::Config(format!(
                "{}: the section of {} is incomplete: {problem}",
                assignment.origin,
                assignment.key()
            )),
            None => Error::Config(problem.to_string()),
        })
    }
}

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

pub(super) fn nearest(word: &str, candidates: impl Iterator<Item = String>) -> Option<String> {
    let scored =
        candidates.map(|candidate| (strsim::damerau_levenshtein(word, &candidate), candidate));
    scored
        .min_by_key(|(distance, _)| *distance)
        .filter(|(distance, _)| *distance <= (word.len() / 4).max(2))
        .map(|(_, name)| name)
}

fn index_in(items: &[Value], part: &str) -> Option<usize> {
    if part == "-1" { items.len().checked_sub(1) } else { part.parse().ok() }
}

fn find<'a>(value: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(value, |value, part| match value {
        Value::Array(items) if part == APPEND => items.last(),
        Value::Array(items) => items.get(index_in(items, part)?),
        _ => value.get(part),
    })
}

/// The place at `path`, made if need be.
fn slot<'a>(value: &'a mut Value, path: &[String]) -> Result<&'a mut Value, String> {
    path.iter().try_fold(value, |value, part| {
        if value.is_null() {
            *value = json!({});
        }
        match value {
            Value::Object(section) => Ok(section.entry(part).or_insert(Value::Null)),
            Value::Array(items) => {
                let index = if part == APPEND { Some(items.len()) } else { index_in(items, part) };
                let index = index
                    .filter(|&index| index <= items.len())
                    .ok_or_else(|| format!("{part:?} is no place in a list of {}", items.len()))?;
                items.resize(items.len().max(index + 1), Value::Null);
                Ok(&mut items[index])
            }
            _ => Err("it takes a single value, and has no keys under it".into()),
        }
    })
}
