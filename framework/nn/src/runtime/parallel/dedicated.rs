//! The threads behind [`super::map_concurrently`].
//!
//! Tasks that wait for each other cannot share a pool's workers, so each has a thread dedicated to
//! it. A pipeline runs such tasks for every update, so the threads are parked in between.

#![allow(unsafe_code)]

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use crossbeam_utils::sync::WaitGroup;
use parking_lot::Mutex;

use super::STACK_BYTES;
use super::panics::FirstPanic;

/// As many threads as have ever been needed at once.
#[derive(Debug, Default)]
pub(super) struct DedicatedThreads {
    parked: Mutex<Vec<DedicatedThread>>,
}

#[derive(Debug)]
struct DedicatedThread {
    /// The thread ends when this is dropped.
    jobs: Sender<Job>,
    handle: JoinHandle<()>,
}

/// A task that never unwinds.
type Task<'a> = Box<dyn FnOnce() + Send + 'a>;

struct Job {
    task: Task<'static>,
    /// Dropped once the task has run and is gone.
    running: WaitGroup,
}

impl DedicatedThreads {
    /// Runs `f` on all items at once, and returns the results in order. If a thread cannot be
    /// started, no task is. A panic in `f` resumes here once all tasks have ended.
    pub fn map<I: Send, R: Send>(
        &self,
        items: Vec<I>,
        f: impl Fn(I) -> R + Sync,
    ) -> io::Result<Vec<R>> {
        let threads = self.take(items.len())?;
        let mut results: Vec<_> = items.iter().map(|_| None).collect();
        let panic = FirstPanic::default();
        let mut tasks: Vec<Task> = Vec::new();
        for (item, result) in items.into_iter().zip(&mut results) {
            let (f, panic) = (&f, &panic);
            tasks.push(Box::new(move || panic.catch(|| *result = Some(f(item)))));
        }
        run_to_end(&threads, tasks);
        self.parked.lock().extend(threads);
        panic.resume();
        Ok(results.into_iter().flatten().collect())
    }

    /// Takes `count` threads for one caller alone, and starts those that are lacking.
    fn take(&self, count: usize) -> io::Result<Vec<DedicatedThread>> {
        let mut parked = self.parked.lock();
        while parked.len() < count {
            parked.push(DedicatedThread::start()?);
        }
        let first = parked.len() - count;
        Ok(parked.split_off(first))
    }

    /// Ends the parked threads, and waits for them.
    pub fn stop(&self) {
        let parked = std::mem::take(&mut *self.parked.lock());
        for DedicatedThread { jobs, handle } in parked {
            drop(jobs);
            // Tasks catch their own panics, so there is nothing to report.
            let _ = handle.join();
        }
    }
}

impl DedicatedThread {
    fn start() -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let serve = move || {
            for Job { task, running } in inbox {
                task();
                drop(running);
            }
        };
        let builder = thread::Builder::new().name("dedicated".to_owned()).stack_size(STACK_BYTES);
        Ok(Self { jobs, handle: builder.spawn(serve)? })
    }
}

/// Runs each task on one of the `threads`, and returns when all have ended.
fn run_to_end(threads: &[DedicatedThread], tasks: Vec<Task<'_>>) {
    let jobs = RunningJobs::default();
    for (thread, task) in threads.iter().zip(tasks) {
        // SAFETY: only the lifetime changes. Dropping `jobs` waits until every job has dropped its
        // `running`, which it does after its task.
        let task = unsafe { std::mem::transmute::<Task<'_>, Task<'static>>(task) };
        // This cannot fail, since a thread lives as long as its sender.
        let _ = thread.jobs.send(Job { task, running: jobs.running.clone() });
    }
}

/// Waits for some jobs when it is dropped, on a panic too.
#[derive(Default)]
struct RunningJobs {
    running: WaitGroup,
}

impl Drop for RunningJobs {
    fn drop(&mut self) {
        std::mem::take(&mut self.running).wait();
    }
}
