//! Where the time goes.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use serde_json::json;

use crate::nn::context::OpCosts;
use crate::strategy::Outcome;
use crate::{Result, console, files};

/// The trace keeps the first so many; the table counts all.
const MAX_EVENTS: usize = 500_000;

/// How many of the costliest ops are listed.
const LISTED_OPS: usize = 12;

/// Whether the ops of this update are timed. Candle's have to be run again for that, so most updates
/// are left alone, and so is the first, which is being checked.
pub(super) fn times_ops(global_step: usize) -> bool {
    global_step % 10 == 1
}

pub(super) struct Profiler(Option<Recording>);

struct Recording {
    started: Instant,
    totals: IndexMap<&'static str, (usize, Duration)>,
    events: Vec<Event>,
    ops: OpCosts,
    /// The micro batches whose ops were timed.
    timed_steps: usize,
}

struct Event {
    name: &'static str,
    row: Row,
    batch: Option<usize>,
    times: [Instant; 2],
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

    pub fn time<R>(&mut self, name: &'static str, f: impl FnOnce() -> R) -> R {
        let Some(recording) = &mut self.0 else { return f() };
        let (start, result) = (Instant::now(), f());
        recording.add(name, Row::Trainer, None, [start, Instant::now()]);
        result
    }

    pub fn add_steps(&mut self, outcomes: &[Outcome], is_training: bool) {
        let Some(recording) = &mut self.0 else { return };
        for Outcome { replica, spans, op_costs, times: [start, middle, end], .. } in outcomes {
            let replayed = recording.add_ops(op_costs);
            let row = Row::Replica(*replica);
            if !spans.is_empty() {
                spans.iter().for_each(|span| {
                    recording.add(span.name, Row::Device(span.device), Some(span.batch), span.times)
                });
            } else if is_training {
                recording.add("forward", row, None, [*start, *middle]);
                recording.add("backward", row, None, [*middle, *end - replayed]);
            } else {
                recording.add("evaluation", row, None, [*start, *middle]);
            }
        }
    }

    /// Prints the table and, given a folder, writes the trace.
    pub fn report(&self, dir: Option<&Path>) -> Result<()> {
        let Some(recording @ Recording { started, totals, events, .. }) = &self.0 else {
            return Ok(());
        };
        let (all, mut rows) = (started.elapsed().as_secs_f64(), Vec::new());
        rows.push(["Profile", "Calls", "Mean ms", "Total s", "Share"].map(String::from).to_vec());
        for (name, (calls, total)) in totals {
            let total = total.as_secs_f64();
            let (mean, share) = (1e3 * total / *calls as f64, 100. * total / all);
            rows.push(vec![
                name.to_string(),
                calls.to_string(),
                format!("{mean:.3}"),
                format!("{total:.3}"),
                format!("{share:.1}%"),
            ]);
        }
        console::info(format_args!(
            "{}\nShares are of {all:.3} s; replicas that run at once each count.",
            console::table(&rows)
        ));
        if recording.timed_steps > 0 {
            console::info(recording.op_table());
        }
        let Some(dir) = dir else { return Ok(()) };
        let rows: Vec<_> =
            events.iter().map(|event| event.row).collect::<BTreeSet<_>>().into_iter().collect();
        let titles = rows.iter().enumerate().map(|(tid, row)| {
            let name = match row {
                Row::Trainer => "trainer".into(),
                Row::Replica(replica) => format!("replica {replica}"),
                Row::Device(device) => format!("IPU {device}"),
            };
            json!({ "ph": "M", "pid": 0, "tid": tid, "name": "thread_name", "args": { "name": name } })
        });
        let microseconds = |from: Instant, to: Instant| (to - from).as_nanos() as f64 / 1e3;
        let spans = events.iter().map(|&Event { name, row, batch, times: [start, end] }| {
            let (tid, ts, dur) = (rows.binary_search(&row).ok(), microseconds(*started, start), microseconds(start, end));
            json!({ "ph": "X", "pid": 0, "tid": tid, "name": name, "ts": ts, "dur": dur, "args": { "batch": batch } })
        });
        files::write_atomically(&dir.join("trace.json"), |file| {
            let mut separators = std::iter::once('[').chain(std::iter::repeat(','));
            titles
                .chain(spans)
                .zip(&mut separators)
                .try_for_each(|(event, before)| writeln!(file, "{before}{event}"))?;
            writeln!(file, "]")
        })
    }
}

impl Recording {
    /// Returns the time that went into running ops again.
    fn add_ops(&mut self, costs: &OpCosts) -> Duration {
        self.timed_steps += usize::from(!costs.is_empty());
        for (name, cost) in costs {
            let total = self.ops.entry(name).or_default();
            total.calls += cost.calls;
            total.forward += cost.forward;
            total.backward += cost.backward;
            total.faster = cost.faster;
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

    fn add(&mut self, name: &'static str, row: Row, batch: Option<usize>, times: [Instant; 2]) {
        let (calls, total) = self.totals.entry(name).or_default();
        (*calls, *total) = (*calls + 1, *total + (times[1] - times[0]));
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { name, row, batch, times });
        }
    }
}
