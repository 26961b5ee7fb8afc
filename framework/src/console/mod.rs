//! Messages for the user, which leave a progress bar intact.
//!
//! If the program has installed a logger of the [`log`] crate, they go to that under the target
//! `candle_lightning`. Otherwise they go to standard error. Control characters are escaped, so that
//! a name or a path cannot steer the terminal, and secrets in URLs are redacted.
//!
//! ```
//! candle_lightning::console::warn(format_args!("{} rows have no label", 3));
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod progress;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::WeakProgressBar;
use log::{Level, LevelFilter};
use parking_lot::Mutex;
pub use progress::Progress;

use crate::error::{Error, redact, shorten};

const TARGET: &str = "candle_lightning";

static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Zero unless this process is one of several.
static RANK_PLUS_ONE: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn set_rank(rank: usize) {
    RANK_PLUS_ONE.store(rank + 1, Ordering::Relaxed);
}

/// `None` unless this process is one of several.
fn rank() -> Option<usize> {
    RANK_PLUS_ONE.load(Ordering::Relaxed).checked_sub(1)
}

/// False on all ranks of a job but the first.
pub(crate) fn is_speaker() -> bool {
    matches!(rank(), None | Some(0))
}

pub(crate) fn set_bar(bar: WeakProgressBar) {
    *BAR.lock() = Some(bar);
}

/// Reports progress. Only the first rank of a job does so.
pub fn info(message: impl Display) {
    if is_speaker() {
        report(Level::Info, None, message);
    }
}

/// Warns, from any rank. Ranks other than the first give their number.
pub fn warn(message: impl Display) {
    report(Level::Warn, rank().filter(|&rank| rank > 0), message);
}

/// [`warn`] of something that is the same on all ranks, such as a setting. Only the first says it.
pub fn warn_on_first_rank(message: impl Display) {
    if is_speaker() {
        warn(message);
    }
}

/// [`warn_on_first_rank`], unless this process has said the same before. Data is often opened twice.
pub(crate) fn warn_once(message: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(message.clone()) {
        warn_on_first_rank(message);
    }
}

/// Says why a program ends, from any rank. If a logger does not take it, it is printed.
pub fn error(error: &Error) {
    match error {
        // All ranks stop together, and nothing has gone wrong.
        Error::Interrupted { .. } => info(error),
        _ if log::log_enabled!(target: TARGET, Level::Error) => report(Level::Error, rank(), error),
        _ => print(Level::Error, rank(), error),
    }
    // The job may be aborted next.
    log::logger().flush();
}

fn report(level: Level, rank: Option<usize>, message: impl Display) {
    if !has_logger() {
        print(level, rank, message);
    } else if log::log_enabled!(target: TARGET, level) {
        let text = presentable(level, message);
        above_bar(|| match rank {
            Some(rank) => log::log!(target: TARGET, level, "rank {rank}: {text}"),
            None => log::log!(target: TARGET, level, "{text}"),
        });
    }
}

/// `log` has no call for this. Without a logger its level is `Off`, but so is that of a logger that
/// was told to be silent. Such a logger holds its filter, while `log`'s stand-in holds nothing.
fn has_logger() -> bool {
    log::max_level() != LevelFilter::Off || size_of_val(log::logger()) > 0
}

fn print(level: Level, rank: Option<usize>, message: impl Display) {
    let text = presentable(level, message);
    let place = rank.map(|rank| format!(" on rank {rank}")).unwrap_or_default();
    let line = match level {
        Level::Error => format!("error{place}: {text}\n"),
        Level::Warn => format!("warning{place}: {text}\n"),
        _ => format!("{text}\n"),
    };
    above_bar(|| {
        // A closed standard error is no reason to stop training.
        let _ = std::io::stderr().write_all(line.as_bytes());
    });
}

/// Information may be long by right, as a table or a generated text is.
fn presentable(level: Level, message: impl Display) -> String {
    let text = escape_controls(&redact(&message.to_string()), &['\n']);
    if level == Level::Info { text } else { shorten(text) }
}

/// Hides the progress bar while `write` runs, and draws it again below what was written.
fn above_bar(write: impl FnOnce()) {
    let bar = BAR.lock().as_ref().and_then(WeakProgressBar::upgrade);
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

pub(crate) fn escape_controls(text: &str, allowed: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !allowed.contains(&character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// A metric with four significant digits.
pub(crate) fn number(value: f64) -> String {
    match value.abs() {
        size if size.fract() == 0. && size < 1e9 => format!("{value:.0}"),
        size if (0.001..1e5).contains(&size) => {
            format!("{value:.*}", (3. - size.log10().floor()).clamp(0., 5.) as usize)
        }
        _ => format!("{value:.3e}"),
    }
}

pub(crate) fn rate(per_second: f64) -> String {
    if per_second < 100. {
        format!("{per_second:.1}")
    } else {
        indicatif::HumanCount(per_second as u64).to_string()
    }
}

/// Lines up `rows` in columns: the first to the left, the others to the right.
pub(crate) fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line =
        |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).enumerate();
            let padded = cells.map(|(i, (cell, &width))| {
                if i == 0 { format!("{cell:width$}") } else { format!("  {cell:>width$}") }
            });
            padded.collect::<String>().trim_end().to_owned()
        };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
