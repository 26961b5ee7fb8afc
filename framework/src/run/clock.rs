//! How long a run has taken.

use std::time::{Duration, Instant};

pub(crate) struct Clock {
    /// What the run had taken at the checkpoint that it resumes.
    before_resume: Duration,
    started: Instant,
    /// Of the calls that have ended.
    training_time: Duration,
    call_started: Option<Instant>,
}

impl Clock {
    pub fn new(seconds_before_resume: f64) -> Self {
        Self {
            before_resume: Duration::try_from_secs_f64(seconds_before_resume).unwrap_or_default(),
            started: Instant::now(),
            training_time: Duration::ZERO,
            call_started: None,
        }
    }

    /// Leaves out the time so far, which went into getting ready.
    pub fn restart(&mut self) {
        self.started = Instant::now();
    }

    pub fn start_call(&mut self) {
        self.call_started.get_or_insert_with(Instant::now);
    }

    pub fn end_call(&mut self) {
        self.training_time = self.training_time();
        self.call_started = None;
    }

    /// The time in this process.
    pub fn since_start(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn elapsed(&self) -> Duration {
        self.before_resume + self.since_start()
    }

    pub fn training_time(&self) -> Duration {
        self.training_time + self.call_started.map_or(Duration::ZERO, |started| started.elapsed())
    }
}
