//! The threads behind [`super::map`].
//!
//! Rayon's workers go to sleep between the kernels of a step, and waking one costs as much as a
//! kernel. Ours poll for a moment first, unless another thread wants the core. A job never
//! waits for a worker that has not joined it, so a busy machine only makes it serial.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::{Condvar, Mutex};

use super::dedicated::DedicatedThreads;
use super::panics::FirstPanic;
use super::shares::Shares;
use super::{STACK_BYTES, with_pool, with_threads};
use crate::runtime::context::{Context, KernelSettings};

/// How long a thread polls before it sleeps.
const POLL_TIME: Duration = Duration::from_millis(1);

/// How long it polls before it starts to yield, since a thread inside a system call joins a job late.
const BETWEEN_KERNELS: Duration = Duration::from_micros(50);

/// The stack of a thread that enters a pool. There Windows would commit all of a worker's at once.
const ENTERED_STACK_BYTES: usize = if cfg!(windows) { 32 << 20 } else { STACK_BYTES };

/// A fixed number of compute threads, counting the one that enters it.
#[derive(Debug)]
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    /// Starts `threads - 1` workers.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self::with_slots(threads);
        for index in 1..threads {
            let shared = pool.shared();
            let worker = thread::Builder::new()
                .name(format!("compute-{index}"))
                .stack_size(STACK_BYTES)
                .spawn(move || with_pool(shared.clone(), || shared.serve(index)))?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    /// A pool without workers, whose jobs run on the calling thread.
    pub(super) fn inline() -> Self {
        Self::with_slots(1)
    }

    fn with_slots(threads: usize) -> Self {
        // Every thread may publish a job from inside the one that spreads the replicas.
        let slots = (0..=threads).map(|_| CachePadded::default()).collect();
        Self { shared: Arc::new(Shared { slots, ..Shared::default() }), workers: Vec::new() }
    }

    /// The number of threads, counting the caller's.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs `f` on this thread, with the whole pool as its budget and a deep stack.
    pub fn enter<R>(&self, f: impl FnOnce() -> R) -> R {
        stacker::maybe_grow(ENTERED_STACK_BYTES / 2, ENTERED_STACK_BYTES, || {
            with_pool(self.shared(), || with_threads(self.threads(), f))
        })
    }

    pub(super) fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.announce();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
        self.shared.dedicated.stop();
    }
}

/// What a pool's threads have in common.
#[derive(Debug, Default)]
pub(super) struct Shared {
    slots: Vec<CachePadded<Slot>>,
    /// Counts the jobs offered and the order to stop. Idle workers watch it for a change.
    announcements: CachePadded<AtomicUsize>,
    /// How many workers wait on `wake`.
    sleepers: AtomicUsize,
    stopping: AtomicBool,
    sleep: Mutex<()>,
    wake: Condvar,
    /// For tasks that wait for each other, and so cannot run on the workers.
    pub(super) dedicated: DedicatedThreads,
}

/// Where a job is offered. `state` is `OWNED | OPEN` plus `HELPER` for each worker inside it.
#[derive(Debug, Default)]
struct Slot {
    state: AtomicUsize,
    job: AtomicPtr<()>,
}

/// A thread has taken the slot for its job.
const OWNED: usize = 1;

/// Workers may join the job.
const OPEN: usize = 2;

const HELPER: usize = 4;

/// One call of [`Shared::run`]: numbered tasks, for whichever threads join in.
struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    shares: Shares,
    kernels: KernelSettings,
    panic: FirstPanic,
}

impl Job<'_> {
    fn work(&self, thread: usize) {
        let run_tasks = || {
            for index in self.shares.claims(thread) {
                (self.task)(index);
            }
        };
        self.panic.catch(|| Context::with(|context| &mut context.kernels, self.kernels, run_tasks));
    }
}

impl Shared {
    /// Runs `task(0..tasks)` here and on whichever workers are free.
    pub(super) fn run(&self, tasks: usize, threads: usize, task: &(dyn Fn(usize) + Sync)) {
        let job = Job {
            task,
            shares: Shares::new(tasks, threads),
            kernels: KernelSettings { threads: Some(1), ..Context::kernels() },
            panic: FirstPanic::default(),
        };
        // If no slot is free, this thread does the whole job.
        let offer = self.slots.iter().find_map(|slot| slot.offer(&job));
        if offer.is_some() {
            self.announce();
        }
        job.work(0);
        drop(offer);
        job.panic.resume();
    }

    fn announce(&self) {
        self.announcements.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            let _no_one_is_falling_asleep = self.sleep.lock();
            self.wake.notify_all();
        }
    }

    /// The loop of the worker with this index.
    fn serve(&self, thread: usize) {
        loop {
            let seen = self.announcements.load(SeqCst);
            if self.stopping.load(SeqCst) {
                return;
            }
            for slot in &self.slots {
                slot.help(thread);
            }
            let has_news = || self.announcements.load(SeqCst) != seen;
            if !poll(has_news) {
                let mut sleep = self.sleep.lock();
                self.sleepers.fetch_add(1, SeqCst);
                self.wake.wait_while(&mut sleep, |()| !has_news());
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }
}

impl Slot {
    /// Opens `job` to the workers, if the slot is free.
    fn offer<'a>(&'a self, job: &'a Job) -> Option<Offer<'a>> {
        self.state.compare_exchange(0, OWNED, Acquire, Relaxed).ok()?;
        self.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        self.state.store(OWNED | OPEN, Release);
        Some(Offer { slot: self, job: PhantomData })
    }

    /// Works on the slot's job, if one is open.
    fn help(&self, thread: usize) {
        let join = |state| (state & OPEN != 0).then_some(state + HELPER);
        if self.state.fetch_update(Acquire, Relaxed, join).is_err() {
            return;
        }
        let _helper = Helper { slot: self };
        // SAFETY: the job was stored before the slot opened. Its `Offer` borrows it, and cannot be
        // dropped before the `Helper` is.
        unsafe { &*self.job.load(Relaxed).cast::<Job>() }.work(thread);
    }
}

/// Keeps a job alive for as long as workers can reach it, on a panic too.
struct Offer<'a> {
    slot: &'a Slot,
    job: PhantomData<&'a Job<'a>>,
}

impl Drop for Offer<'_> {
    /// Admits no more helpers, waits for those inside to leave, and frees the slot.
    fn drop(&mut self) {
        let state = &self.slot.state;
        state.fetch_and(!OPEN, Relaxed);
        let all_have_left = || state.load(Acquire) == OWNED;
        if !poll(all_have_left) {
            while !all_have_left() {
                thread::sleep(Duration::from_micros(20));
            }
        }
        state.store(0, Release);
    }
}

/// A worker that a slot counts as inside its job.
struct Helper<'a> {
    slot: &'a Slot,
}

impl Drop for Helper<'_> {
    fn drop(&mut self) {
        self.slot.state.fetch_sub(HELPER, Release);
    }
}

/// Offers the core to other threads, such as Candle's, and says whether one took it.
fn is_core_wanted() -> bool {
    let offered = Instant::now();
    thread::yield_now();
    offered.elapsed() > BETWEEN_KERNELS
}

/// Waits for `ready` without sleeping; false if [`POLL_TIME`] ran out first, or the core is wanted.
fn poll(ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..128 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > POLL_TIME => return false,
            waited if waited > BETWEEN_KERNELS && is_core_wanted() => return false,
            _ => {}
        }
    }
}
