//! Applying assignments to a typed value, one at a time, so that an error can name its origin.
//!
//! After each assignment the value is deserialised and serialised again. That checks it, fills in
//! a new type's defaults, and shows which keys exist, all without a schema.
//!
//! Layering crates such as figment and config merge all sources and deserialise once. They cannot
//! reset a section whose `type` changes, reach into a list, or give the line of a bad value.

use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::problem::{Kind, Problem, deserialize};
use super::suggest;
use crate::data::FileSet;
use crate::{Error, Result, json};

/// As a part of a path, a new item of a list.
pub(super) const APPEND: &str = "+";
/// As a part of a path, the last item of a list.
pub(super) const LAST: &str = "-1";

const MOST_ITEMS_IN_TURN: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Assignment {
    pub path: Vec<String>,
    /// The ways to read the value; the first that fits is taken.
    pub readings: Vec<Value>,
    /// The flag, or the file and the line.
    pub origin: String,
    /// If its value is a list or a map, the assignments that make it up piece by piece. Then that is
    /// the first way to read it, and the `readings` are the last resort.
    pub parts: Vec<Assignment>,
}

impl Assignment {
    pub fn new(path: Vec<String>, readings: Vec<Value>, origin: String) -> Self {
        Self { path, readings, origin, parts: Vec::new() }
    }

    /// The paths of all that it sets.
    pub fn paths(&self) -> Vec<&[String]> {
        match &self.parts[..] {
            [] => vec![&self.path],
            parts => parts.iter().flat_map(Self::paths).collect(),
        }
    }

    fn is_flag(&self) -> bool {
        self.origin.starts_with("--")
    }

    /// The first part of a list empties it.
    fn is_long_list(&self) -> bool {
        self.parts.len() > MOST_ITEMS_IN_TURN && self.parts[0].path == self.path
    }

    /// Makes `optimizer.lr` and its like apply to each of a module's optimizers.
    pub fn for_each_optimizer(self, count: usize) -> Vec<Self> {
        if self.path[0] == "optimizers" {
            return vec![self];
        }
        (0..count).map(|index| self.under_optimizer(index)).collect()
    }

    fn under_optimizer(&self, index: usize) -> Self {
        Self {
            path: [&["optimizers".into(), index.to_string()], &self.path[..]].concat(),
            readings: self.readings.clone(),
            origin: self.origin.clone(),
            parts: self.parts.iter().map(|part| part.under_optimizer(index)).collect(),
        }
    }

    /// The key as users write it.
    fn key(&self) -> String {
        let is_for_each_optimizer = self.path[0] == "optimizers"
            && self.path.len() > 2
            && !self.origin.contains("optimizers");
        self.path[if is_for_each_optimizer { 2 } else { 0 }..].join(".")
    }
}

/// Applies assignments to a value that stands under `key`, or at the top level.
pub(super) fn resolve<T: Serialize + DeserializeOwned>(
    key: Option<&str>,
    default: &T,
    assignments: &[Assignment],
    all: &Value,
) -> Result<T> {
    let mut tree = Tree {
        value: json::to_value(default)?,
        round_trip: round_trip::<T>,
        depth: usize::from(key.is_some()),
        all,
        flags: Vec::new(),
        last_set_by_flags: Vec::new(),
        unchecked: Vec::new(),
    };
    for assignment in assignments {
        tree.apply(assignment)?;
    }
    deserialize(&tree.value).map_err(|problem| tree.blame(problem))
}

/// `value` as a `T` writes it, if it is one.
fn round_trip<T: Serialize + DeserializeOwned>(value: &Value) -> Result<Value, Problem> {
    let typed: T = deserialize(value)?;
    json::to_value(&typed).map_err(|error| Problem::new(Kind::BadValue, &[], error))
}

struct Tree<'a> {
    value: Value,
    /// All that it knows of its type, so that it is compiled once and not in every program.
    round_trip: fn(&Value) -> Result<Value, Problem>,
    /// The parts of a path that lead to this tree.
    depth: usize,
    /// The whole default configuration, for suggestions.
    all: &'a Value,
    /// Flags that have been applied.
    flags: Vec<Assignment>,
    /// The paths whose values come from flags, and not from a file or the defaults.
    last_set_by_flags: Vec<Vec<String>>,
    /// The assignments since which a required key has been missing. serde stops at that key, so it
    /// may not have seen their values.
    unchecked: Vec<Assignment>,
}

/// What an assignment has set.
enum Change {
    Value,
    /// A section's type, which gives its other keys their defaults.
    Type,
}

impl Tree<'_> {
    fn apply(&mut self, assignment: &Assignment) -> Result<()> {
        if assignment.parts.is_empty() {
            return self.apply_one(assignment);
        }
        // Checking the whole value after each item of a long list takes the square of its length.
        if assignment.is_long_list() && self.apply_at_once(assignment) {
            return Ok(());
        }
        let before = self.value.clone();
        let Err(error) = assignment.parts.iter().try_for_each(|part| self.apply(part)) else {
            return Ok(());
        };
        self.value = before;
        // Some values make sense only together, as a model's width and its number of heads do.
        if self.apply_at_once(assignment) {
            return Ok(());
        }
        let path = self.path_of(assignment);
        let fits = assignment
            .readings
            .iter()
            .any(|reading| self.attempt(assignment, path, reading).is_ok());
        if fits { Ok(()) } else { Err(error) }
    }

    /// Tries the first readings of all parts together, which cannot trace a fault to one of them.
    fn apply_at_once(&mut self, assignment: &Assignment) -> bool {
        let mut value = self.value.clone();
        let mut parts = vec![assignment];
        let mut leaves = Vec::new();
        while let Some(part) = parts.pop() {
            parts.extend(part.parts.iter().rev());
            if part.parts.is_empty() {
                let Ok(target) = slot(&mut value, self.path_of(part)) else { return false };
                *target = part.readings[0].clone();
                leaves.push(part);
            }
        }
        let Ok(value) = (self.round_trip)(&value) else { return false };
        let is_kept = |leaf: &&Assignment| {
            leaf.readings[0].is_null() || find(&value, self.path_of(leaf)).is_some()
        };
        let are_all_kept = leaves.iter().all(is_kept);
        if are_all_kept {
            self.value = value;
            self.unchecked.clear();
            self.flags.extend(leaves.into_iter().filter(|leaf| leaf.is_flag()).cloned());
        }
        are_all_kept
    }

    /// Shells expand `~/` at the start of a word, but not after `=` or in a file. Other text stays as it is.
    fn expand_home(&self, path: &[String], reading: &Value) -> Option<Value> {
        let text = reading.as_str().filter(|text| text.starts_with("~/"))?;
        let mut trial = self.value.clone();
        *slot(&mut trial, path).ok()? = json!(false);
        let wants_path = (self.round_trip)(&trial).err()?.wants_path() || path == ["resume"];
        at_home(text).to_str().filter(|_| wants_path).map(Value::from)
    }

    /// If `assignment` is to a [`FileSet`], one that gives all of its files: a flag adds to those of earlier flags,
    /// and `+=` to any.
    fn with_earlier_files(&self, assignment: &Assignment) -> Option<Assignment> {
        let appends = assignment.path.last()? == APPEND;
        let whole_path = &assignment.path[..assignment.path.len() - usize::from(appends)];
        let path = whole_path.get(self.depth..)?;
        let is_set = FileSet::is_type_at(|list| {
            let mut trial = self.value.clone();
            *slot(&mut trial, path).ok()? = list;
            find(&(self.round_trip)(&trial).ok()?, path).cloned()
        });
        let is_repeated = assignment.is_flag() && self.last_set_by_flags.contains(&assignment.path);
        let earlier =
            find(&self.value, path).filter(|files| (appends || is_repeated) && !files.is_null());
        let all_files = |reading: &Value| match earlier {
            Some(earlier) if !reading.is_null() => json!([earlier, all_at_home(reading)]),
            _ => all_at_home(reading),
        };
        let readings = is_set.then(|| assignment.readings.iter().map(all_files).collect())?;
        Some(Assignment::new(whole_path.to_vec(), readings, assignment.origin.clone()))
    }

    fn apply_one(&mut self, assignment: &Assignment) -> Result<()> {
        let to_files = self.with_earlier_files(assignment);
        let assignment = to_files.as_ref().unwrap_or(assignment);
        let path = self.path_of(assignment);
        let at_home = self.expand_home(path, &assignment.readings[0]);
        let as_given = at_home.iter().chain(&assignment.readings).map(|reading| (path, reading));
        // A bare name stands for a type, as in `--optimizer=sgd` or `callbacks: [timer]`.
        let path_of_type = [path, &["type".into()]].concat();
        let names = assignment.readings.iter().filter(|reading| reading.is_string());
        let as_type = names.map(|name| (&path_of_type[..], name));

        let mut problems = Vec::new();
        for (path, reading) in as_given.chain(as_type) {
            match self.attempt(assignment, path, reading) {
                Ok(Change::Value) => {}
                Ok(Change::Type) => {
                    self.repeat_flags(&assignment.path[..self.depth + path.len() - 1])?
                }
                Err(problem) => {
                    problems.push(problem);
                    continue;
                }
            }
            self.last_set_by_flags.retain(|path| *path != assignment.path);
            if assignment.is_flag() {
                self.flags.push(assignment.clone());
                self.last_set_by_flags.push(assignment.path.clone());
            }
            return Ok(());
        }
        // An unknown name is the most helpful problem, since its message lists the known ones.
        let unknown_name = problems.iter().find(|problem| problem.kind == Kind::UnknownName);
        Err(self.explain(assignment, unknown_name.unwrap_or(&problems[0])))
    }

    /// The error for a problem that is left after the last assignment.
    fn blame(&self, problem: Problem) -> Error {
        let culprit = self.unchecked.iter().find(|other| self.touches(other, &problem));
        Error::Config(match culprit.or(self.unchecked.first()) {
            Some(assignment) => format!(
                "{}: the section of {} is incomplete: {}",
                assignment.origin,
                assignment.key(),
                problem.message
            ),
            None => problem.message,
        })
    }

    fn path_of<'b>(&self, assignment: &'b Assignment) -> &'b [String] {
        &assignment.path[self.depth..]
    }

    /// Puts `reading` at `path`, unless the result is not of the type.
    fn attempt(
        &mut self,
        assignment: &Assignment,
        path: &[String],
        reading: &Value,
    ) -> Result<Change, Problem> {
        let bad_value = |message: String| Problem::new(Kind::BadValue, path, message);
        let mut value = self.value.clone();
        let mut is_reset = false;
        let mut is_empty_section = false;
        if let [section @ .., last] = path
            && last == "type"
        {
            let section = slot(&mut value, section).map_err(bad_value)?;
            is_reset = section.get("type") != Some(reading);
            if is_reset {
                *section = json!({ "type": reading });
            }
        } else {
            let target = slot(&mut value, path).map_err(bad_value)?;
            is_empty_section = reading.is_null() && target.is_object();
            *target = reading.clone();
        }

        let is_blank_item = reading.is_null() && path.last().is_some_and(|last| last == APPEND);
        match (self.round_trip)(&value) {
            Ok(filled) => {
                value = filled;
                // A type that does not deny unknown keys drops them.
                if !reading.is_null() && find(&value, path).is_none() {
                    return Err(Problem::new(Kind::UnknownKey, path, ""));
                }
                self.unchecked.clear();
            }
            // A section with nothing under it changes nothing, unless it can be left out altogether.
            Err(_) if is_empty_section => return Ok(Change::Value),
            // Later assignments may bring the rest.
            Err(problem) if problem.kind == Kind::MissingKey || is_blank_item => {
                self.unchecked.push(assignment.clone());
            }
            Err(problem) => return Err(problem),
        }
        self.value = value;
        Ok(if is_reset { Change::Type } else { Change::Value })
    }

    /// A new type resets its `section`, but a flag for one of its keys counts wherever it stands.
    fn repeat_flags(&mut self, section: &[String]) -> Result<()> {
        let is_within = |flag: &mut Assignment| {
            flag.path.len() > section.len() && flag.path.starts_with(section)
        };
        let lost: Vec<_> = self.flags.extract_if(.., is_within).collect();
        lost.iter()
            .filter(|flag| flag.path[section.len()] != "type")
            .try_for_each(|flag| self.apply_one(flag))
    }

    /// Whether `assignment` is to the place of `problem`, or to one above or below it.
    fn touches(&self, assignment: &Assignment, problem: &Problem) -> bool {
        let mut parts = self.path_of(assignment).iter().zip(&problem.path);
        parts.all(|(given, found)| given == found || given == APPEND || given == LAST)
    }

    /// The error for a `problem` that showed when `latest` was applied.
    fn explain(&self, latest: &Assignment, problem: &Problem) -> Error {
        let mut suspects = std::iter::once(latest).chain(self.unchecked.iter().rev());
        let culprit = suspects.find(|suspect| self.touches(suspect, problem)).unwrap_or(latest);
        let message = if problem.kind == Kind::UnknownKey {
            self.describe_unknown_key(culprit)
        } else {
            // The fault may lie within the value, in an item of a list.
            let within = problem.path.get(self.path_of(culprit).len()..).unwrap_or_default();
            let key = json::join(&culprit.key(), &within.join("."));
            format!("bad value for {key}: {}", problem.message)
        };
        Error::Config(format!("{}: {message}", culprit.origin))
    }

    fn describe_unknown_key(&self, assignment: &Assignment) -> String {
        let key = assignment.key();
        let path = self.path_of(assignment);
        let mut siblings = Vec::new();
        let mut of_type = String::new();
        // The innermost section on the path that does exist.
        let mut section_key = key.as_str();
        for len in (0..path.len()).rev() {
            section_key = section_key.rsplit_once('.').map_or("", |(outer, _)| outer);
            if let Some(Value::Object(section)) = find(&self.value, &path[..len]) {
                siblings.extend(section.keys().map(|name| json::join(section_key, name)));
                if let Some(Value::String(name)) = section.get("type") {
                    of_type = format!(" for type {name}");
                }
                break;
            }
        }
        let hint = match suggest::key(&key, &siblings, self.all) {
            Some(other) => format!("did you mean {other}?"),
            None => format!("the keys there are {}", json::abridged(&siblings, ", ")),
        };
        format!("unknown key {key}{of_type}; {hint}")
    }
}

pub(super) fn at_home(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

fn all_at_home(paths: &Value) -> Value {
    match paths {
        Value::String(path) => at_home(path).to_string_lossy().into(),
        Value::Array(paths) => paths.iter().map(all_at_home).collect(),
        other => other.clone(),
    }
}

fn index_in(items: &[Value], part: &str) -> Option<usize> {
    if part == LAST { items.len().checked_sub(1) } else { part.parse().ok() }
}

fn find<'a>(value: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(value, |value, part| match value {
        Value::Array(items) if part == APPEND => items.last(),
        Value::Array(items) => items.get(index_in(items, part)?),
        _ => value.get(part),
    })
}

/// The place at `path`, made if need be.
fn slot<'a>(mut value: &'a mut Value, path: &[String]) -> Result<&'a mut Value, String> {
    for part in path {
        if value.is_null() {
            *value = json!({});
        }
        value = match value {
            Value::Object(section) => section.entry(part).or_insert(Value::Null),
            Value::Array(items) => {
                let index = if part == APPEND { Some(items.len()) } else { index_in(items, part) };
                let Some(index) = index.filter(|&index| index <= items.len()) else {
                    return Err(format!("{part:?} is no place in a list of {}", items.len()));
                };
                if index == items.len() {
                    items.push(Value::Null);
                }
                &mut items[index]
            }
            _ => return Err("it takes a single value, and has no keys under it".into()),
        };
    }
    Ok(value)
}
