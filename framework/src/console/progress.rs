//! Progress of a long job other than training.

use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

/// A job that is over by then shows nothing.
const FIRST_BAR_AFTER: Duration = Duration::from_millis(500);
const FIRST_LINE_AFTER: Duration = Duration::from_secs(2);
const LINE_EVERY: Duration = Duration::from_secs(10);

/// Shows how much of a job is done: with a bar on a terminal, and otherwise with an occasional line.
///
/// ```
/// let mut progress = candle_lightning::console::Progress::new("Reading the rows", 1000);
/// progress.advance(10);
/// ```
#[derive(Debug)]
pub struct Progress {
    title: String,
    done: u64,
    total: u64,
    started: Instant,
    next_line: Duration,
    terminal: Option<ProgressBar>,
}

impl Progress {
    /// For a job of `total` units, such as rows or bytes.
    pub fn new(title: impl Display, total: u64) -> Self {
        let style =
            ProgressStyle::with_template("{bar:24.cyan/dim} {percent}%  {eta} left  {wide_msg}");
        let style = style.expect("the template is valid").progress_chars("━╸─");
        let bar = ProgressBar::new(total).with_style(style);
        Self {
            title: title.to_string(),
            done: 0,
            total,
            started: Instant::now(),
            next_line: FIRST_LINE_AFTER,
            terminal: Some(bar).filter(|bar| super::is_speaker() && !bar.is_hidden()),
        }
    }

    /// Says that this many more units are done.
    pub fn advance(&mut self, units: u64) {
        self.done += units;
        let elapsed = self.started.elapsed();
        match &self.terminal {
            Some(bar) if elapsed >= FIRST_BAR_AFTER => {
                if bar.position() == 0 {
                    bar.set_message(super::presentable(log::Level::Info, &self.title));
                    super::set_bar(bar.downgrade());
                }
                bar.set_position(self.done);
            }
            None if elapsed >= self.next_line => {
                self.next_line = elapsed + LINE_EVERY;
                let percent = 100 * self.done / self.total.max(self.done).max(1);
                super::info(format_args!("{}: {percent}%", self.title));
            }
            _ => {}
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.terminal.iter().for_each(ProgressBar::finish_and_clear);
    }
}
