//! Where the time goes.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use indexmap::IndexMap;
use serde_json::json;

use crate::strategy::Outcome;
use crate::{Result, console, files};

/// The trace keeps the first so many; the table counts all.
const MAX_EVENTS: usize = 500_000;

pub(super) struct Profiler(Option<Recording>);

struct Recording {
    started: Instant,
    totals: IndexMap<&'static str, (usize, Duration)>,
    events: Vec<Event>,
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
        for Outcome { replica, spans, times: [start, middle, end], .. } in outcomes {
            let row = Row::Replica(*replica);
            if !spans.is_empty() {
                spans.iter().for_each(|span| {
                    recording.add(span.name, Row::Device(span.device), Some(span.batch), span.times)
                });
            } else if is_training {
                recording.add("forward", row, None, [*start, *middle]);
                recording.add("backward", row, None, [*middle, *end]);
            } else {
                recording.add("evaluation", row, None, [*start, *middle]);
            }
        }
    }

    /// Prints the table and, given a folder, writes the trace.
    pub fn report(&self, dir: Option<&Path>) -> Result<()> {
        let Some(Recording { started, totals, events }) = &self.0 else { return Ok(()) };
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
    fn add(&mut self, name: &'static str, row: Row, batch: Option<usize>, times: [Instant; 2]) {
        let (calls, total) = self.totals.entry(name).or_default();
        (*calls, *total) = (*calls + 1, *total + (times[1] - times[0]));
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { name, row, batch, times });
        }
    }
}
