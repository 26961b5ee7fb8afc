//! What an answer is worth.

use std::fmt;
use std::io::{BufRead, BufReader, Seek, Write};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_lightning::{Error, Result, ensure_config};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What the model has written for a prompt.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Answer<'a> {
    /// As the model got it, with any chat template.
    pub prompt: &'a str,
    /// Without the token that ended it.
    pub completion: String,
    /// False if it was cut off.
    pub has_stopped: bool,
    /// The prompt's row, with all its columns.
    pub row: &'a Value,
}

type Score = dyn Fn(&[Answer]) -> Result<Vec<f64>> + Send + Sync;

/// A function from answers to numbers, of which more is better. Replicas call it at the same time.
#[derive(Clone)]
pub struct Reward(Arc<Score>);

impl fmt::Debug for Reward {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Reward")
    }
}

/// A cell as an answer would spell it.
pub(super) fn expected_in(row: &Value, column: &str) -> Result<String> {
    match &row[column] {
        Value::String(text) => Ok(text.trim().into()),
        plain @ (Value::Number(_) | Value::Bool(_)) => Ok(plain.to_string()),
        _ => Err(Error::Data(format!(
            "the row {:.200} has no text or number under {column:?}",
            row.to_string()
        ))),
    }
}

fn compile(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        Error::Config(format!("the reward's pattern is not a regular expression: {error}"))
    })
}

impl Reward {
    /// One that looks at each answer by itself.
    pub fn new(score: impl Fn(&Answer) -> f64 + Send + Sync + 'static) -> Self {
        Self::of_batch(move |answers| Ok(answers.iter().map(&score).collect()))
    }

    /// One that gets all answers of a micro batch, and may fail.
    pub fn of_batch(score: impl Fn(&[Answer]) -> Result<Vec<f64>> + Send + Sync + 'static) -> Self {
        Self(Arc::new(score))
    }

    /// 1 for an answer that is the text in this `column` of its row, apart from spaces at the ends, and otherwise 0.
    pub fn exact(column: impl Into<String>) -> Self {
        Self::exact_part(column.into(), None)
    }

    /// [`Self::exact`] for what the group `answer` of the last match of a `pattern` has, if there is one.
    fn exact_part(column: String, pattern: Option<Regex>) -> Self {
        let score = move |Answer { completion, row, .. }: &Answer| {
            let part = match &pattern {
                Some(pattern) => pattern
                    .captures_iter(completion)
                    .last()
                    .and_then(|found| found.name("answer"))
                    .map(|part| part.as_str()),
                None => Some(completion.as_str()),
            };
            Ok(f64::from(part.map(str::trim) == Some(&expected_in(row, &column)?)))
        };
        Self::of_batch(move |answers| answers.iter().map(&score).collect())
    }

    /// 1 for an answer in which this regular expression finds a match, and otherwise 0.
    pub fn pattern(pattern: &str) -> Result<Self> {
        let pattern = compile(pattern)?;
        Ok(Self::new(move |answer| f64::from(pattern.is_match(&answer.completion))))
    }

    /// Runs a program with its arguments for each micro batch, without a shell. It reads an [`Answer`] on each line as JSON, and
    /// writes a line for each: a number, or an object with a `reward`.
    pub fn program(command: Vec<String>, timeout: Duration) -> Result<Self> {
        ensure_config!(!command.is_empty(), "the reward's program has no name");
        Ok(Self::of_batch(move |answers| {
            let failed =
                |why| Error::Training(format!("the reward's program {:?} {why}", command[0]));
            run(&command, answers, timeout).map_err(failed)
        }))
    }

    /// One finite number for each of the `answers`.
    pub fn score(&self, answers: &[Answer]) -> Result<Vec<f64>> {
        let scores = self.0(answers)?;
        if scores.len() != answers.len() {
            return Err(Error::Training(format!(
                "a reward has given {} numbers for {} answers",
                scores.len(),
                answers.len()
            )));
        }
        match scores.iter().zip(answers).find(|(score, _)| !score.is_finite()) {
            Some((score, answer)) => Err(Error::Training(format!(
                "a reward is {score} for the answer {:.200?}",
                answer.completion
            ))),
            None => Ok(scores),
        }
    }
}

/// It talks through files, so neither side can be left waiting for the other to read.
fn run(command: &[String], answers: &[Answer], timeout: Duration) -> Result<Vec<f64>, String> {
    const POLL: Duration = Duration::from_millis(2);
    let exchange = || -> std::io::Result<_> {
        let (mut input, mut output) = (tempfile::tempfile()?, tempfile::tempfile()?);
        for answer in answers {
            writeln!(input, "{}", serde_json::to_string(answer)?)?;
        }
        input.rewind()?;
        let mut child = Command::new(&command[0])
            .args(&command[1..])
            .stdin(input)
            .stdout(output.try_clone()?)
            .spawn()?;
        let started = Instant::now();
        while child.try_wait()?.is_none() && started.elapsed() < timeout {
            std::thread::sleep(POLL);
        }
        let status = child.try_wait()?;
        child.kill().and(child.wait())?;
        output.rewind()?;
        Ok((status, BufReader::new(output).lines().collect::<Result<Vec<_>, _>>()?))
    };
    let (status, lines) = exchange().map_err(|error| format!("cannot be run: {error}"))?;
    let status = status.ok_or_else(|| format!("has not ended within {timeout:?}"))?;
    if !status.success() {
        return Err(format!("has failed with {status}"));
    }
    let number = |line: &String| {
        let value: Value = serde_json::from_str(line).unwrap_or_default();
        let reward = value.get("reward").unwrap_or(&value);
        let unfit = || {
            format!(
                "has written {line:.200?}, which is neither a number nor an object with a \"reward\""
            )
        };
        reward.as_f64().or(reward.as_bool().map(f64::from)).ok_or_else(unfit)
    };
    lines.iter().filter(|line| !line.trim().is_empty()).map(number).collect()
}

/// The rewards that the command line has. An answer gets the sum of those that are given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RewardKeys {
    /// The column with the exact answer. If `pattern` has a group called `answer`, only that is compared.
    pub answer: Option<String>,
    /// A regular expression that must match somewhere in the answer.
    pub pattern: Option<String>,
    /// A program, or a list of one and its arguments, that reads and writes JSON Lines.
    pub program: Option<Program>,
    /// How long that may take for a micro batch.
    pub timeout_seconds: u64,
}

/// What to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Program {
    /// Its path.
    Alone(String),
    /// That, and its arguments.
    WithArguments(Vec<String>),
}

impl Default for RewardKeys {
    fn default() -> Self {
        Self { answer: None, pattern: None, program: None, timeout_seconds: 600 }
    }
}

impl RewardKeys {
    pub(super) fn rewards(&self) -> Result<Vec<Reward>> {
        let mut rewards = Vec::from_iter(self.pattern.as_deref().map(Reward::pattern).transpose()?);
        if let Some(column) = &self.answer {
            let pattern = self.pattern.as_deref().map(compile).transpose()?;
            let has_group =
                |pattern: &Regex| pattern.capture_names().any(|name| name == Some("answer"));
            rewards.push(Reward::exact_part(column.clone(), pattern.filter(has_group)));
        }
        if let Some(program) = self.program.clone() {
            let command = match program {
                Program::Alone(path) => vec![path],
                Program::WithArguments(command) => command,
            };
            rewards.push(Reward::program(command, Duration::from_secs(self.timeout_seconds))?);
        }
        Ok(rewards)
    }
}
