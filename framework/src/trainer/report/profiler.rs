//! Where the time goes.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use serde_json::json;

use crate::nn::internal::context::OpCosts;
use crate::strategy::{Outcome, Timed};
use crate::{Result, console, files};

/// The trace keeps the first so many; the table counts all.
const MAX_EVENTS: usize = 500_000;

/// How many of the costliest ops are listed.
const LISTED_OPS: usize = 12;

/// Whether the ops of this update are timed. Candle's have to be run again for that, so most updates
/// are left alone, and so is the first, which is being checked.
pub fn times_ops(global_step: usize) -> bool {
    global_step % 10 == 1
}

pub struct Profiler(Option<Recording>);

struct Recording {
    started: Instant,
    totals: IndexMap<&'static str, Total>,
    events: Vec<Event>,
    ops: OpCosts,
    /// The micro batches whose ops were timed.
    timed_steps: usize,
}

struct Event {
    name: &'static str,
    row: Row,
    batch: Option<usize>,
    start: Instant,
    end: Instant,
}

#[derive(Default)]
struct Total {
    calls: usize,
    time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Row {
    Trainer,
    Replica(usize),
    Device(usize),
}

impl Profiler {
    pub fn new(is_enabled: bool) -> Self {
        Self(is_enabled.then(|| Recording {
            started: Instant::now(),
            totals: IndexMap::new(),
            events: Vec::new(),
            ops: OpCosts::new(),
            timed_steps: 0,
        }))
    }

    pub fn time<R>(&mut self, name: &'static str, work: impl FnOnce() -> R) -> R {
        if self.0.is_none() {
            return work();
        }
        let start = Instant::now();
        let result = work();
        self.add(Timed { name, start, end: Instant::now() });
        result
    }

    /// Adds work that was done on the Trainer's thread.
    pub fn add(&mut self, Timed { name, start, end }: Timed) {
        if let Some(recording) = &mut self.0 {
            recording.add(Event { name, row: Row::Trainer, batch: None, start, end });
        }
    }

    pub fn add_steps(&mut self, outcomes: &[Outcome], is_training: bool) {
        if let Some(recording) = &mut self.0 {
            for outcome in outcomes {
                recording.add_step(outcome, is_training);
            }
        }
    }

    /// Prints the tables and, given a folder, writes the trace.
    pub fn report(&self, dir: Option<&Path>) -> Result<()> {
        let Some(recording) = &self.0 else { return Ok(()) };
        console::info(recording.time_table());
        if recording.timed_steps > 0 {
            console::info(recording.op_table());
        }
        match dir {
            Some(dir) => recording.write_trace(&dir.join("trace.json")),
            None => Ok(()),
        }
    }
}

impl Row {
    fn title(self) -> String {
        match self {
            Self::Trainer => "trainer".into(),
            Self::Replica(replica) => format!("replica {replica}"),
            Self::Device(device) => format!("IPU {device}"),
        }
    }
}

impl Recording {
    fn add(&mut self, event: Event) {
        let total = self.totals.entry(event.name).or_default();
        total.calls += 1;
        total.time += event.end - event.start;
        if self.events.len() < MAX_EVENTS {
            self.events.push(event);
        }
    }

    fn add_step(&mut self, outcome: &Outcome, is_training: bool) {
        // Other processes do not send their times.
        let Some(times) = outcome.times else { return };
        let replayed = self.add_ops(&outcome.op_costs);
        let row = Row::Replica(outcome.replica);
        let on_replica = |name, start, end| Event { name, row, batch: None, start, end };
        if !outcome.spans.is_empty() {
            for span in &outcome.spans {
                let [start, end] = span.times;
                let row = Row::Device(span.device);
                self.add(Event { name: span.name, row, batch: Some(span.batch), start, end });
            }
        } else if is_training {
            self.add(on_replica("forward", times.start, times.forward_end));
            self.add(on_replica("backward", times.forward_end, times.end - replayed));
        } else {
            self.add(on_replica("evaluation", times.start, times.forward_end));
        }
    }

    /// Returns the time that went into running ops again.
    fn add_ops(&mut self, costs: &OpCosts) -> Duration {
        self.timed_steps += usize::from(!costs.is_empty());
        for (name, cost) in costs {
            let total = self.ops.entry(name).or_default();
            total.calls += cost.calls;
            total.forward += cost.forward;
            total.backward += cost.backward;
            total.faster = total.faster.or(cost.faster);
        }
        costs.values().filter(|cost| cost.is_replayed).map(|cost| cost.forward).sum()
    }

    fn op_table(&self) -> String {
        let mut ops: Vec<_> = self.ops.iter().collect();
        ops.sort_by_key(|(_, cost)| std::cmp::Reverse(cost.forward + cost.backward));
        let steps = self.timed_steps as f64;
        let milliseconds = |time: Duration| format!("{:.3}", 1e3 * time.as_secs_f64() / steps);
        let titles = ["Costliest ops", "Calls", "Forward ms", "Backward ms", "Faster"];
        let mut rows = vec![titles.map(String::from).to_vec()];
        for (name, cost) in ops.into_iter().take(LISTED_OPS) {
            rows.push(vec![
                name.to_string(),
                format!("{:.0}", cost.calls as f64 / steps),
                milliseconds(cost.forward),
                milliseconds(cost.backward),
                cost.faster.unwrap_or_default().to_owned(),
            ]);
        }
        format!("{}\nFigures are for one micro batch, the mean of {steps}.", console::table(&rows))
    }

    fn time_table(&self) -> String {
        let all = self.started.elapsed().as_secs_f64();
        let titles = ["Profile", "Calls", "Mean ms", "Total s", "Share"];
        let mut rows = vec![titles.map(String::from).to_vec()];
        for (name, total) in &self.totals {
            let seconds = total.time.as_secs_f64();
            rows.push(vec![
                name.to_string(),
                total.calls.to_string(),
                format!("{:.3}", 1e3 * seconds / total.calls as f64),
                format!("{seconds:.3}"),
                format!("{:.1}%", 100. * seconds / all),
            ]);
        }
        let table = console::table(&rows);
        format!("{table}\nShares are of {all:.3} s; replicas that run at once each count.")
    }

    /// In Chrome's trace event format, where each of our rows is a thread.
    fn write_trace(&self, path: &Path) -> Result<()> {
        let rows = Vec::from_iter(BTreeSet::from_iter(self.events.iter().map(|event| event.row)));
        let titles = rows.iter().enumerate().map(|(thread, row)| {
            let args = json!({ "name": row.title() });
            json!({ "ph": "M", "pid": 0, "tid": thread, "name": "thread_name", "args": args })
        });
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        let spans = self.events.iter().map(|event| {
            json!({
                "ph": "X",
                "pid": 0,
                "tid": rows.binary_search(&event.row).ok(),
                "name": event.name,
                "ts": microseconds(event.start - self.started),
                "dur": microseconds(event.end - event.start),
                "args": { "batch": event.batch },
            })
        });
        files::write_atomically(path, |file| {
            writeln!(file, "[")?;
            for (index, event) in titles.chain(spans).enumerate() {
                writeln!(file, "{}{event}", if index > 0 { "," } else { "" })?;
            }
            writeln!(file, "]")
        })
    }
}
