//! Where the time goes.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use crate::strategy::Outcome;
use crate::{Result, console, files};

/// The trace keeps the first so many; the table counts all.
const MAX_EVENTS: usize = 500_000;

pub(super) struct Profiler(Option<Recording>);

struct Recording {
    started: Instant,
    totals: IndexMap<&'static str, (usize, Duration)>,
    /// Name, row (the Trainer's is 0), start and end.
    events: Vec<(&'static str, usize, Instant, Instant)>,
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
        recording.add(name, 0, start, Instant::now());
        result
    }

    pub fn add_steps(&mut self, outcomes: &[Outcome], is_training: bool) {
        let Some(recording) = &mut self.0 else { return };
        for &Outcome { replica, times: [start, middle, end], .. } in outcomes {
            recording.add(
                if is_training { "forward" } else { "evaluation" },
                replica + 1,
                start,
                middle,
            );
            if is_training {
                recording.add("backward", replica + 1, middle, end);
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
        files::write_atomically(&dir.join("trace.json"), |file| {
            write!(
                file,
                r#"[{{"ph":"M","pid":0,"tid":0,"name":"thread_name","args":{{"name":"trainer"}}}}"#
            )?;
            for row in 1..=events.iter().map(|event| event.1).max().unwrap_or(0) {
                write!(
                    file,
                    ",\n{{\"ph\":\"M\",\"pid\":0,\"tid\":{row},\"name\":\"thread_name\",\"args\":{{\"name\":\"replica {}\"}}}}",
                    row - 1
                )?;
            }
            for (name, row, start, end) in events {
                let (at, length) =
                    ((*start - *started).as_secs_f64() * 1e6, (*end - *start).as_secs_f64() * 1e6);
                write!(
                    file,
                    ",\n{{\"ph\":\"X\",\"pid\":0,\"tid\":{row},\"name\":\"{name}\",\"ts\":{at:.3},\"dur\":{length:.3}}}"
                )?;
            }
            writeln!(file, "]")
        })
    }
}

impl Recording {
    fn add(&mut self, name: &'static str, row: usize, start: Instant, end: Instant) {
        let (calls, total) = self.totals.entry(name).or_default();
        (*calls, *total) = (*calls + 1, *total + (end - start));
        if self.events.len() < MAX_EVENTS {
            self.events.push((name, row, start, end));
        }
    }
}
