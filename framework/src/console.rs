//! Messages on standard error that leave a progress bar intact.
//!
//! ```
//! candle_lightning::console::warn(format_args!("{} rows have no label", 3));
//! # Ok::<(), candle_lightning::Error>(())
//! ```

use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use indicatif::WeakProgressBar;
use parking_lot::Mutex;

use crate::Error;

static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Zero unless this process is one of several.
static RANK_PLUS_ONE: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn set_rank(rank: usize) {
    RANK_PLUS_ONE.store(rank + 1, Ordering::Relaxed);
}

/// False on all ranks of a job but the first.
pub fn is_speaker() -> bool {
    RANK_PLUS_ONE.load(Ordering::Relaxed) <= 1
}

pub(crate) fn set_bar(bar: WeakProgressBar) {
    *BAR.lock() = Some(bar);
}

/// Prints a line above the progress bar. Control characters are escaped, so that a name or a path
/// cannot steer the terminal.
pub fn info(message: impl Display) {
    if is_speaker() {
        print(message);
    }
}

/// Prints why a program ends. Unlike the other messages, it comes from any rank.
pub fn error(error: &Error) {
    match (error, RANK_PLUS_ONE.load(Ordering::Relaxed)) {
        (Error::Interrupted { .. }, _) => info(error),
        (_, 0) => print(format_args!("error: {error}")),
        (_, rank) => print(format_args!("error on rank {}: {error}", rank - 1)),
    }
}

fn print(message: impl Display) {
    let text = escape_controls(&message.to_string(), &['\n']);
    // A closed standard error is no reason to stop training.
    let print = || drop(std::io::stderr().write_all(format!("{text}\n").as_bytes()));
    let bar = BAR.lock().as_ref().and_then(WeakProgressBar::upgrade);
    match bar {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

/// [`info`], marked as a warning.
pub fn warn(message: impl Display) {
    info(format_args!("warning: {message}"));
}

pub(crate) fn escape_controls(text: &str, allowed: &[char]) -> String {
    let escape = |c: char| {
        if c.is_control() && !allowed.contains(&c) {
            c.escape_default().collect()
        } else {
            c.to_string()
        }
    };
    text.chars().map(escape).collect()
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
