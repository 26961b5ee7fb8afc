//! Threads that run numbered jobs, whose results come back in order.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::error::catch;
use crate::nn::parallel;
use crate::{Error, Result};

pub(super) type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;
pub(super) type Jobs<T> = Box<dyn FnMut() -> Planned<T> + Send>;

pub(super) struct Planned<T> {
    pub job: Job<T>,
    /// Whether no further job may be planned until the workers are [resumed](Workers::resume).
    pub pauses: bool,
}

pub(super) struct Workers<T> {
    shared: Arc<Shared<T>>,
    is_inline: bool,
    received: usize,
}

struct Shared<T> {
    /// Held while a job is numbered and planned, so that the two happen in the same order.
    jobs: Mutex<Jobs<T>>,
    state: Mutex<State<T>>,
    may_start: Condvar,
    finished: Condvar,
}

struct State<T> {
    started: usize,
    allowed: usize,
    results: BTreeMap<usize, Result<T>>,
    failed_start: Option<Error>,
    is_paused: bool,
    is_closed: bool,
}

impl<T: Send + 'static> Workers<T> {
    /// Each thread first runs `init` with its number. With no threads, the caller is number 0.
    /// They start paused.
    pub fn start(
        threads: usize,
        jobs: Jobs<T>,
        init: Arc<dyn Fn(usize) -> Result<()> + Send + Sync>,
    ) -> Result<Self> {
        let state = State {
            started: 0,
            allowed: 0,
            results: BTreeMap::new(),
            failed_start: None,
            is_paused: true,
            is_closed: false,
        };
        let shared = Shared {
            jobs: jobs.into(),
            state: state.into(),
            may_start: Condvar::new(),
            finished: Condvar::new(),
        };
        let workers = Self { shared: Arc::new(shared), is_inline: threads == 0, received: 0 };
        if workers.is_inline {
            catch(|| init(0))?;
        }
        for number in 0..threads {
            let (shared, init) = (workers.shared.clone(), init.clone());
            let work = move || match catch(|| init(number)) {
                Ok(()) => shared.serve(),
                Err(error) => {
                    shared.state.lock().failed_start =
                        Some(Error::Data(format!("worker {number} failed to start: {error}")));
                    shared.finished.notify_one();
                }
            };
            // Never joined: one that waits on a stream would hang whoever drops the loader.
            std::thread::Builder::new()
                .name(format!("loader-{number}"))
                .spawn(|| parallel::with_threads(1, work))
                .map_err(|error| Error::Data(format!("cannot start worker {number}: {error}")))?;
        }
        Ok(workers)
    }

    pub fn resume(&self) {
        self.shared.state.lock().is_paused = false;
        self.shared.may_start.notify_all();
    }

    /// Lets `ahead` jobs run beyond those received, but only once at most `low` are left. Waking a
    /// worker for every job would cost more than a small one takes.
    pub fn allow(&self, ahead: usize, low: usize) {
        let mut state = self.shared.state.lock();
        if state.allowed <= self.received + low {
            state.allowed = state.allowed.max(self.received + ahead);
            self.shared.may_start.notify_all();
        }
    }

    /// The result of the next job, which must have been allowed.
    pub fn receive(&mut self) -> Result<T> {
        let number = self.received;
        self.received += 1;
        if self.is_inline {
            return catch(self.shared.jobs.lock()().job);
        }
        let mut state = self.shared.state.lock();
        loop {
            if let Some(result) =
                state.failed_start.take().map(Err).or_else(|| state.results.remove(&number))
            {
                return result;
            }
            self.shared.finished.wait(&mut state);
        }
    }
}

impl<T> Drop for Workers<T> {
    fn drop(&mut self) {
        self.shared.state.lock().is_closed = true;
        self.shared.may_start.notify_all();
    }
}

impl<T> Shared<T> {
    fn serve(&self) {
        loop {
            let mut jobs = self.jobs.lock();
            let mut state = self.state.lock();
            self.may_start.wait_while(&mut state, |state| {
                (state.is_paused || state.started == state.allowed) && !state.is_closed
            });
            if state.is_closed {
                return;
            }
            let number = state.started;
            state.started += 1;
            drop(state);
            let planned = catch(|| Ok(jobs()));
            if planned.as_ref().is_ok_and(|planned| planned.pauses) {
                self.state.lock().is_paused = true;
            }
            drop(jobs);
            let result = planned.and_then(|planned| catch(planned.job));
            self.state.lock().results.insert(number, result);
            self.finished.notify_one();
        }
    }
}
