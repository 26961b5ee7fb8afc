//! From the words of a command line to assignments.

use std::ffi::OsString;
use std::path::Path;

use super::tree::{Assignment, nearest};
use super::yaml;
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
}

impl Arguments {
    pub fn parse(words: impl Iterator<Item = OsString>, presets: &[(&str, &str)]) -> Result<Self> {
        let as_text = |word: OsString| {
            word.into_string()
                .map_err(|word| Error::Config(format!("the argument {word:?} is not UTF-8")))
        };
        let mut words = words.map(as_text).collect::<Result<Vec<_>>>()?.into_iter().peekable();
        let (mut command, mut instead, mut assignments) = (None, None, Vec::new());
        while let Some(word) = words.next() {
            let flag = match word.as_str() {
                "-h" => "help",
                "-c" => "config",
                _ => word.strip_prefix("--").unwrap_or_default(),
            };
            let (key, attached) = flag
                .split_once('=')
                .map_or((flag, None), |(key, value)| (key, Some(value.to_owned())));
            let value = || attached.or_else(|| words.next_if(|next| !next.starts_with("--")));
            match key.replace('-', "_").as_str() {
                "" => {
                    ensure_config!(
                        command.is_none() || !COMMANDS.iter().any(|(name, _)| *name == word),
                        "give one command, not several"
                    );
                    command = Some(parse_command(&word)?);
                }
                "help" => instead = Some(Command::Help),
                "print_config" => instead = instead.or(Some(Command::PrintConfig)),
                "config" => {
                    let path =
                        value().ok_or_else(|| Error::Config("--config needs a file".into()))?;
                    assignments.extend(match presets
                        .iter()
                        .find(|(name, _)| *name == path && !Path::new(name).is_file())
                    {
                        Some((name, text)) => yaml::read_text(name, text),
                        None => yaml::read_file(Path::new(&path)),
                    }?);
                }
                key => assignments.extend(yaml::read_flag(key, value().as_deref())?),
            }
        }
        Ok(Self { command: instead.or(command).unwrap_or(Command::Fit), assignments })
    }
}

fn parse_command(word: &str) -> Result<Command> {
    COMMANDS.iter().find(|(name, _)| *name == word).map(|(_, command)| *command).ok_or_else(|| {
        let hint = match nearest(word, COMMANDS.iter().map(|(name, _)| name.to_string())) {
            _ if word.contains(['=', '.']) => {
                format!("settings start with two dashes: --{}", word.trim_start_matches('-'))
            }
            Some(name) => format!("did you mean {name}?"),
            None => "the commands are fit, validate, test and predict".into(),
        };
        Error::Config(format!("unknown command {word:?}; {hint}"))
    })
}
