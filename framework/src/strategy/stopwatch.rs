//! Timing the steps of a turn for the profiler.

use std::time::Instant;

/// A piece of work, and when it was done.
pub(crate) struct Timed {
    pub name: &'static str,
    pub start: Instant,
    pub end: Instant,
}

/// Without a profiler it never reads the clock.
pub(super) struct Stopwatch {
    is_running: bool,
    timed: Vec<Timed>,
}

impl Stopwatch {
    pub fn new(is_running: bool) -> Self {
        Self { is_running, timed: Vec::new() }
    }

    pub fn time<R>(&mut self, name: &'static str, work: impl FnOnce() -> R) -> R {
        if !self.is_running {
            return work();
        }
        let start = Instant::now();
        let result = work();
        self.timed.push(Timed { name, start, end: Instant::now() });
        result
    }

    pub fn take(&mut self) -> Vec<Timed> {
        std::mem::take(&mut self.timed)
    }
}
