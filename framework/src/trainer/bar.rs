//! Progress on standard error: a bar on a terminal, and otherwise an occasional line.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::run::Run;
use crate::console;

const REDRAW_EVERY: Duration = Duration::from_millis(100);
const LINE_EVERY: Duration = Duration::from_secs(30);

pub(super) struct Bar {
    is_enabled: bool,
    terminal: Option<ProgressBar>,
    shown: Instant,
    /// The step and the samples at which this process started.
    origin: (usize, usize),
    /// The step at which the run will end, if that is known, and the time.
    end: (Option<usize>, Duration),
}

impl Bar {
    pub fn new(is_enabled: bool) -> Self {
        let terminal = Some(ProgressBar::no_length()).filter(|bar| is_enabled && !bar.is_hidden());
        if let Some(bar) = &terminal {
            bar.set_style(
                ProgressStyle::with_template("")
                    .expect("the template is valid")
                    .progress_chars("━╸─"),
            );
            console::set_bar(bar.downgrade());
        }
        Self {
            is_enabled,
            terminal,
            shown: Instant::now(),
            origin: (0, 0),
            end: (None, Duration::MAX),
        }
    }

    pub fn start(&mut self, run: &Run, last_step: Option<usize>, max_time: Duration) {
        (self.origin, self.end) = ((run.global_step(), run.samples()), (last_step, max_time));
    }

    fn is_due(&mut self) -> bool {
        let is_due = self.is_enabled
            && self.shown.elapsed()
                >= if self.terminal.is_some() { REDRAW_EVERY } else { LINE_EVERY };
        if is_due {
            self.shown = Instant::now();
        }
        is_due
    }

    pub fn show_training(&mut self, run: &Run) {
        if self.is_due() {
            let (speed, left) = self.speed_and_time_left(run);
            let left = left.map(|left| format!("{} left", clock(left)));
            let details =
                format!("step {}  {}", run.global_step(), values(run, shown_metrics(run)));
            self.show(
                epoch_title(run),
                (run.progress.epoch_steps, run.steps_per_epoch),
                speed.into_iter().chain(left),
                &details,
            );
        }
    }

    pub fn show_evaluation(&mut self, title: &str, done: usize, total: Option<usize>) {
        if self.is_due() {
            self.show(title.to_owned(), (done, total), std::iter::empty(), "");
        }
    }

    /// On a terminal the details get a line of their own, so that 80 columns are enough.
    fn show(
        &self,
        title: String,
        (done, total): (usize, Option<usize>),
        pace: impl Iterator<Item = String>,
        details: &str,
    ) {
        let count = total.map_or(done.to_string(), |total| format!("{done}/{total}"));
        let pace = std::iter::once(count).chain(pace).collect::<Vec<_>>().join("  ");
        let Some(bar) = &self.terminal else {
            return console::info(format!("{title}  {pace}  {details}").trim_end());
        };
        let template = format!("{{prefix:.bold}} {{bar:24.cyan/dim}} {pace}\n{{wide_msg}}");
        bar.set_style(bar.style().template(&template).expect("the template is valid"));
        bar.update(|state| {
            state.set_len(total.unwrap_or(usize::MAX) as u64);
            state.set_pos(done as u64);
        });
        bar.set_prefix(title);
        bar.set_message(console::escape_controls(details, &[]));
        bar.force_draw();
    }

    /// Leaves a line with the metrics that this step has logged.
    pub fn print_epoch(&mut self, run: &Run) {
        if self.is_enabled {
            let is_fresh = |name: &&str| {
                run.metrics().with_step(name).is_some_and(|(_, step)| step == run.global_step())
            };
            let fresh = run.metrics().iter().map(|(name, _)| name).filter(is_fresh).take(8);
            let speed = self.speed_and_time_left(run).0.unwrap_or_default();
            console::info(
                format!(
                    "{}  step {}  {}  {speed}",
                    epoch_title(run),
                    run.global_step(),
                    values(run, fresh)
                )
                .trim_end(),
            );
        }
    }

    fn speed_and_time_left(&self, run: &Run) -> (Option<String>, Option<Duration>) {
        let (steps, samples) = (run.global_step() - self.origin.0, run.samples() - self.origin.1);
        if steps == 0 {
            return (None, None);
        }
        let speed = console::rate(samples as f64 / run.training_time().as_secs_f64());
        let per_step = run.started.elapsed().as_secs_f64() / steps as f64;
        let by_steps = self.end.0.and_then(|last| {
            Duration::try_from_secs_f64(last.saturating_sub(run.global_step()) as f64 * per_step)
                .ok()
        });
        let by_time =
            (self.end.1 < Duration::MAX).then(|| self.end.1.saturating_sub(run.elapsed()));
        (Some(format!("{speed} samples/s")), by_steps.into_iter().chain(by_time).min())
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.terminal.iter().for_each(ProgressBar::finish_and_clear);
    }
}

fn epoch_title(run: &Run) -> String {
    let total = run.max_epochs.map(|total| format!("/{total}")).unwrap_or_default();
    format!("Epoch {}{total}", run.current_epoch() + 1)
}

fn shown_metrics(run: &Run) -> impl Iterator<Item = &str> {
    run.logs.shown.iter().map(String::as_str)
}

fn values<'a>(run: &Run, metrics: impl Iterator<Item = &'a str>) -> String {
    let lr =
        run.updaters.first().and_then(|updater| updater.learning_rates().next()).map(|(_, lr)| lr);
    let own = [("loss", run.loss()), ("lr", lr)].into_iter();
    let all = own.chain(metrics.map(|name| (name, run.metrics().get(name))));
    all.filter_map(|(name, value)| Some(format!("{name} {}", console::number(value?))))
        .collect::<Vec<_>>()
        .join("  ")
}

fn clock(time: Duration) -> String {
    match time.as_secs_f64().ceil() as u64 {
        seconds @ ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}
