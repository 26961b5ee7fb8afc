//! From the words of a command line to assignments.
//!
//! Parsers such as clap need every flag in advance. Here a flag is any key of the user's own types,
//! and which keys exist depends on the `type`s given before it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::tree::{Assignment, at_home};
use super::{suggest, yaml};
use crate::{Error, Result, ensure_config};

/// What a command line asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Command {
    /// `fit`, or no command.
    Fit,
    /// `validate`.
    Validate,
    /// `test`.
    Test,
    /// `predict`.
    Predict,
    /// `--help`.
    Help,
    /// `--print-config`.
    PrintConfig,
}

const COMMANDS: [(&str, Command); 4] = [
    ("fit", Command::Fit),
    ("validate", Command::Validate),
    ("test", Command::Test),
    ("predict", Command::Predict),
];

pub(super) struct Arguments {
    pub command: Command,
    pub assignments: Vec<Assignment>,
    pub config_files: Vec<PathBuf>,
}

impl Arguments {
    pub fn parse(words: impl Iterator<Item = OsString>, presets: &[(&str, &str)]) -> Result<Self> {
        let as_text = |word: OsString| {
            word.into_string()
                .map_err(|word| Error::Config(format!("the argument {word:?} is not UTF-8")))
        };
        let mut words = words.map(as_text).collect::<Result<Vec<_>>>()?.into_iter().peekable();
        let mut command = None;
        let mut wants_help = false;
        let mut wants_config = false;
        let mut assignments = Vec::new();
        let mut config_files = Vec::new();
        while let Some(word) = words.next() {
            let flag = match word.as_str() {
                "-h" => "help",
                "-c" => "config",
                _ => word.strip_prefix("--").unwrap_or_default(),
            };
            let (key, attached) = match flag.split_once('=') {
                Some((key, value)) => (key, Some(value.to_owned())),
                None => (flag, None),
            };
            let value = || attached.or_else(|| words.next_if(|next| !next.starts_with("--")));
            match key.replace('-', "_").as_str() {
                "" => {
                    let given = parse_command(&word)?;
                    ensure_config!(command.is_none(), "give one command, not several");
                    command = Some(given);
                }
                "help" => wants_help = true,
                "print_config" => wants_config = true,
                "config" => {
                    let Some(name) = value() else {
                        return Err(Error::Config("--config needs a file".into()));
                    };
                    assignments.extend(read_config(&name, presets)?);
                    config_files.push(at_home(&name));
                }
                key => assignments.extend(yaml::read_flag(key, value().as_deref())?),
            }
        }
        if wants_help {
            command = Some(Command::Help);
        } else if wants_config {
            command = Some(Command::PrintConfig);
        }
        Ok(Self { command: command.unwrap_or(Command::Fit), assignments, config_files })
    }
}

/// The file called `name`, or else the preset.
fn read_config(name: &str, presets: &[(&str, &str)]) -> Result<Vec<Assignment>> {
    let path = &at_home(name);
    match presets.iter().find(|(preset, _)| *preset == name) {
        Some((_, text)) if !path.is_file() => yaml::read_text(name, text),
        _ => yaml::read_file(path),
    }
}

fn parse_command(word: &str) -> Result<Command> {
    if let Some((_, command)) = COMMANDS.iter().find(|(name, _)| *name == word) {
        return Ok(*command);
    }
    let hint = if word.contains(['.', '/']) && Path::new(word).is_file() {
        "a file needs a key before it, and a pattern needs quotes: --data.file='train-*.parquet'"
            .into()
    } else if word.contains(['=', '.']) {
        format!("settings start with two dashes: --{}", word.trim_start_matches('-'))
    } else if let Some(name) = suggest::nearest(word, COMMANDS.iter().map(|(name, _)| *name)) {
        format!("did you mean {name}?")
    } else {
        "the commands are fit, validate, test and predict".into()
    };
    Err(Error::Config(format!("unknown command {word:?}; {hint}")))
}
