//! Messages on standard error that leave a progress bar intact.

use std::fmt::Display;
use std::io::Write;

use indicatif::WeakProgressBar;
use parking_lot::Mutex;

static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

pub(crate) fn set_bar(bar: WeakProgressBar) {
    *BAR.lock() = Some(bar);
}

/// Prints a line above the progress bar. Control characters are escaped, so that a name or a path
/// cannot steer the terminal.
pub fn info(message: impl Display) {
    let text = escape_controls(&message.to_string(), &['\n']);
    // A closed standard error is no reason to stop training.
    let print = || drop(writeln!(std::io::stderr(), "{text}"));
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
