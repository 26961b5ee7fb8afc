//! What can go wrong, and how it is put.

mod secrets;

use std::fmt;
use std::iter::successors;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use crate::nn::internal::context;

#[cfg(feature = "hub")]
pub(crate) use secrets::REDACTED;
pub(crate) use secrets::redact;

/// A longer message quotes a whole input, such as a row of data, which no one wants to see.
const MAX_MESSAGE_BYTES: usize = 8000;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names the value, and the remedy where there is one.
///
/// A message includes its cause. So that a report of the whole chain says nothing twice,
/// [`source`](std::error::Error::source) gives only what the message leaves out. Secrets in URLs are
/// redacted, and a very long message loses its middle.
#[non_exhaustive]
pub enum Error {
    /// A setting is invalid, or does not go with another.
    Config(String),
    /// A dataset or one of its files is not what it should be.
    Data(String),
    /// Training cannot sensibly go on: a loss is not finite, say, or gradients are missing.
    Training(String),
    /// A file or folder could not be used.
    Io {
        /// What was attempted, such as "write".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        source: std::io::Error,
    },
    /// A checkpoint or a file of weights is damaged, or does not fit.
    Checkpoint {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A step failed on one replica.
    Replica {
        /// The replica's number.
        replica: usize,
        /// The module's method.
        step: &'static str,
        /// What it returned, or its panic.
        source: Box<Error>,
    },
    /// A sample could not be loaded.
    Sample {
        /// Its index in the dataset, or its position in the stream.
        index: usize,
        /// What the dataset returned, or its panic.
        source: Box<Error>,
    },
    /// Code that the framework called has panicked with this message.
    Panic(String),
    /// A signal stopped the run.
    Interrupted {
        /// The signal's number.
        signal: i32,
        /// Where the run was saved, unless checkpoints are off.
        checkpoint: Option<PathBuf>,
    },
    /// Candle or a layer refused an operation.
    Candle(candle_core::Error),
    /// An error of the user's own; see [`Error::other`].
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&shorten(redact(&self.whole_message())))
    }
}

/// `message` with its start, which says what failed, and its end, which has the remedy.
pub(crate) fn shorten(message: String) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message;
    }
    let kept = MAX_MESSAGE_BYTES / 8;
    let start = &message[..message.floor_char_boundary(kept)];
    let end = &message[message.ceil_char_boundary(message.len() - kept)..];
    format!("{start} [{} bytes left out] {end}", message.len() - start.len() - end.len())
}

// Not derived: thiserror would return each field named `source`, which the message already shows.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let first_cause = match self {
            Self::Io { source, .. } => source.source(),
            Self::Replica { source, .. } | Self::Sample { source, .. } => source.source(),
            Self::Candle(error) => error.source(),
            Self::Other(error) => error.source(),
            _ => None,
        };
        // Some errors that we wrap, such as those of safetensors, show their own causes too.
        let message = self.whole_message();
        successors(first_cause, |&cause| cause.source())
            .find(|cause| !message.contains(&cause.to_string()))
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Candle(error)
    }
}

/// The message, since that is what a `main` that returns an error should print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    fn whole_message(&self) -> String {
        match self {
            Self::Config(message) | Self::Data(message) | Self::Training(message) => {
                message.clone()
            }
            Self::Io { action, path, source } => format!("cannot {action} {path:?}: {source}"),
            Self::Checkpoint { path, reason } => format!("cannot use {path:?}: {reason}"),
            Self::Replica { replica, step, source } => {
                format!("replica {replica} failed in {step}: {}", source.whole_message())
            }
            Self::Sample { index, source } => {
                format!("cannot load sample {index}: {}", source.whole_message())
            }
            Self::Panic(message) => format!("panicked: {message}"),
            Self::Interrupted { signal, checkpoint: Some(path) } => {
                format!("stopped by signal {signal} after saving {path:?}")
            }
            Self::Interrupted { signal, checkpoint: None } => format!("stopped by signal {signal}"),
            Self::Candle(error) if context::is_about_absent_weight(error) => context::ABSENT.into(),
            Self::Candle(error) => error.to_string(),
            Self::Other(error) => error.to_string(),
        }
    }

    /// Wraps a message or any other error.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    /// For `map_err`: the failure to `action` the file at `path`.
    pub fn io(action: &'static str, path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::Io { action, path: path.to_owned(), source }
    }

    pub(crate) fn checkpoint(path: &Path, reason: impl fmt::Display) -> Self {
        Self::Checkpoint { path: path.to_owned(), reason: reason.to_string() }
    }

    /// A program's exit status: 2 for bad configuration, 128 plus the number of a signal, else 1.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Config(_) => 2,
            Self::Interrupted { signal, .. } => u8::try_from(128 + signal).unwrap_or(1),
            Self::Replica { source, .. } => source.exit_code(),
            _ => 1,
        }
    }
}

/// Returns an [`Error::Config`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure_config {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Config(format!($($message)+)));
        }
    }};
}

/// Refuses a count, named by its configuration `key`, that is zero or above `max`.
pub fn check_count(key: &str, value: usize, max: usize) -> Result<()> {
    ensure_config!((1..=max).contains(&value), "{key} must be between 1 and {max}, got {value}");
    Ok(())
}

/// Turns a panic in `f` into an error.
pub(crate) fn catch<T>(f: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(f)).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Error::Panic(text.unwrap_or("no message").to_owned()))
    })
}
