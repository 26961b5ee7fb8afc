//! Progress on standard error: a bar on a terminal, and otherwise an occasional line.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::console;
use crate::metrics::Metric;
use crate::run::Run;

const REDRAW_EVERY: Duration = Duration::from_millis(100);
const LINE_EVERY: Duration = Duration::from_secs(30);
const METRICS_IN_EPOCH_LINE: usize = 8;

pub struct Bar {
    is_enabled: bool,
    terminal: Option<ProgressBar>,
    shown: Instant,
    /// The step at which this process started.
    first_step: usize,
    /// The samples that had been trained on by then.
    first_samples: usize,
    finish: Finish,
    /// The latest that were shown. They stay while newer ones are on a device.
    values: String,
}

/// When the run will end, as far as that is known.
#[derive(Default)]
pub struct Finish {
    pub step: Option<usize>,
    pub time: Option<Duration>,
}

/// One state of the bar.
struct Frame {
    title: String,
    done: usize,
    total: Option<usize>,
    /// The speed and the time left.
    pace: Vec<String>,
    details: String,
}

impl Bar {
    pub fn new(is_enabled: bool) -> Self {
        let terminal = Some(ProgressBar::no_length()).filter(|bar| is_enabled && !bar.is_hidden());
        if let Some(bar) = &terminal {
            let style = ProgressStyle::with_template("").expect("the template is valid");
            bar.set_style(style.progress_chars("━╸─"));
            console::set_bar(bar.downgrade());
        }
        Self {
            is_enabled,
            terminal,
            shown: Instant::now(),
            first_step: 0,
            first_samples: 0,
            finish: Finish::default(),
            values: String::new(),
        }
    }

    pub fn start(&mut self, run: &Run, finish: Finish) {
        self.first_step = run.global_step();
        self.first_samples = run.samples();
        self.finish = finish;
    }

    pub fn show_training(&mut self, run: &Run) {
        if !self.is_due() {
            return;
        }
        if run.logs.is_at_hand() && run.update.loss.as_ref().is_none_or(Metric::is_at_hand) {
            self.values = values(run, run.logs.shown());
        }
        let time_left = self.time_left(run).map(|left| format!("{} left", clock(left)));
        self.draw(Frame {
            title: epoch_title(run),
            done: run.progress.epoch_steps,
            total: run.outline().steps_per_epoch,
            pace: self.speed(run).into_iter().chain(time_left).collect(),
            details: format!("step {}  {}", run.global_step(), self.values),
        });
    }

    pub fn show_evaluation(&mut self, title: &str, done: usize, total: Option<usize>) {
        if self.is_due() {
            let title = title.to_owned();
            self.draw(Frame { title, done, total, pace: Vec::new(), details: String::new() });
        }
    }

    /// Leaves a line with the metrics that this step has logged.
    pub fn print_epoch(&self, run: &Run) {
        if !self.is_enabled {
            return;
        }
        let step = run.global_step();
        let metrics = run.metrics();
        let is_fresh = |name: &&str| metrics.with_step(name).is_some_and(|(_, at)| at == step);
        let fresh = metrics.iter().map(|(name, _)| name).filter(is_fresh);
        let values = values(run, fresh.take(METRICS_IN_EPOCH_LINE));
        let speed = self.speed(run).unwrap_or_default();
        console::info(format!("{}  step {step}  {values}  {speed}", epoch_title(run)).trim_end());
    }

    fn is_due(&self) -> bool {
        let interval = if self.terminal.is_some() { REDRAW_EVERY } else { LINE_EVERY };
        self.is_enabled && self.shown.elapsed() >= interval
    }

    /// On a terminal the details get a line of their own, so that 80 columns are enough.
    fn draw(&mut self, frame: Frame) {
        let Frame { title, done, total, mut pace, details } = frame;
        self.shown = Instant::now();
        pace.insert(0, total.map_or(done.to_string(), |total| format!("{done}/{total}")));
        let pace = pace.join("  ");
        let Some(bar) = &self.terminal else {
            console::info(format!("{title}  {pace}  {details}").trim_end());
            return;
        };
        let template = format!("{{prefix:.bold}} {{bar:24.cyan/dim}} {pace}\n{{wide_msg}}");
        bar.set_style(bar.style().template(&template).expect("the template is valid"));
        bar.update(|state| {
            state.set_len(total.unwrap_or(usize::MAX) as u64);
            state.set_pos(done as u64);
        });
        bar.set_prefix(title);
        bar.set_message(console::escape_controls(&details, &[]));
        bar.force_draw();
    }

    fn speed(&self, run: &Run) -> Option<String> {
        if run.global_step() == self.first_step {
            return None;
        }
        let rate = |count: usize| console::rate(count as f64 / run.training_time().as_secs_f64());
        Some(match run.tokens {
            0 => format!("{} samples/s", rate(run.samples() - self.first_samples)),
            tokens => format!("{} tokens/s", rate(tokens)),
        })
    }

    fn time_left(&self, run: &Run) -> Option<Duration> {
        let steps_done = run.global_step() - self.first_step;
        let seconds_per_step = run.clock.since_start().as_secs_f64() / steps_done as f64;
        let by_steps = self.finish.step.and_then(|last| {
            let steps_left = last.saturating_sub(run.global_step());
            Duration::try_from_secs_f64(steps_left as f64 * seconds_per_step).ok()
        });
        let by_time = self.finish.time.map(|time| time.saturating_sub(run.elapsed()));
        by_steps.into_iter().chain(by_time).min()
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some(bar) = &self.terminal {
            bar.finish_and_clear();
        }
    }
}

fn epoch_title(run: &Run) -> String {
    let total = run.outline().max_epochs.map(|total| format!("/{total}")).unwrap_or_default();
    format!("Epoch {}{total}", run.current_epoch() + 1)
}

/// The loss, the first learning rate, and these `metrics`.
fn values<'a>(run: &Run, metrics: impl Iterator<Item = &'a str>) -> String {
    let lr = run.learning_rates().first().map(|&(_, lr)| lr);
    let logged = metrics.map(|name| (name, run.metrics().get(name)));
    let mut texts = Vec::new();
    for (name, value) in [("loss", run.loss()), ("lr", lr)].into_iter().chain(logged) {
        if let Some(value) = value {
            texts.push(format!("{name} {}", console::number(value)));
        }
    }
    texts.join("  ")
}

fn clock(time: Duration) -> String {
    match time.as_secs_f64().ceil() as u64 {
        seconds @ ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}
