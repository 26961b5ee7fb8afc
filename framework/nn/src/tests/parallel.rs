//! The threads of tasks that wait for each other.

use std::cell::Cell;
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::thread::{self, ThreadId};

use rand::RngCore;

use crate::runtime::context::{self, Context};
use crate::runtime::parallel::{self, ThreadPool};
use crate::{Rng, block};

/// The threads of `count` tasks, each of which waits at `barrier`.
fn meet_at(barrier: &Barrier, count: usize) -> Vec<ThreadId> {
    let meet = |()| {
        barrier.wait();
        thread::current().id()
    };
    parallel::map_concurrently(vec![(); count], meet).unwrap()
}

#[test]
fn concurrent_tasks_run_on_the_same_threads_from_call_to_call() {
    ThreadPool::new(1).unwrap().enter(|| {
        let barrier = Barrier::new(3);
        let first = meet_at(&barrier, 3);
        assert_eq!(first.iter().collect::<HashSet<_>>().len(), 3);
        for _ in 0..10 {
            assert_eq!(meet_at(&barrier, 3), first);
        }
    });
}

#[test]
fn calls_at_the_same_time_get_threads_of_their_own() {
    ThreadPool::new(1).unwrap().enter(|| {
        let barrier = Barrier::new(6);
        let mut seen = HashSet::new();
        for _ in 0..10 {
            let calls = parallel::map_concurrently(vec![3, 3], |count| meet_at(&barrier, count));
            seen.extend(calls.unwrap().concat());
        }
        // The two outer tasks have threads too, which may swap places with the inner ones.
        assert!((6..=8).contains(&seen.len()), "{} threads", seen.len());
    });
}

#[test]
fn parked_threads_end_with_their_pool() {
    thread_local! {
        static HELD: Cell<Option<Arc<()>>> = const { Cell::new(None) };
    }
    let witness = Arc::new(());
    let pool = ThreadPool::new(1).unwrap();
    let hold = |witness| HELD.set(Some(witness));
    pool.enter(|| parallel::map_concurrently(vec![witness.clone(); 2], hold)).unwrap();
    assert_eq!(Arc::strong_count(&witness), 3);
    drop(pool);
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn a_panic_resumes_after_all_tasks_and_leaves_the_threads_usable() {
    ThreadPool::new(1).unwrap().enter(|| {
        let barrier = Barrier::new(3);
        let threads = meet_at(&barrier, 3);
        let finished = AtomicUsize::new(0);
        let task = |position| {
            barrier.wait();
            assert!(position != 0, "the first task fails");
            finished.fetch_add(1, Ordering::Relaxed);
        };
        let run = || parallel::map_concurrently(vec![0, 1, 2], task);
        let panic = catch_unwind(AssertUnwindSafe(run)).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"the first task fails"));
        assert_eq!(finished.load(Ordering::Relaxed), 2);
        assert_eq!(meet_at(&barrier, 3), threads);
    });
}

#[test]
fn a_task_finds_nothing_of_the_last_one_on_its_thread() {
    let look_and_litter = |()| {
        assert_eq!(Context::kernels().scratch_limit, None);
        assert!(Context::write(|context| context.own.deep_graph.replace(Box::new(()))).is_none());
        block::limit_scratch(1);
        let draw = context::fork_rng().next_u64();
        (draw, context::is_grad_enabled(), Context::kernels().is_composed, parallel::threads())
    };
    let run = || {
        let call = || parallel::map_concurrently(vec![(); 2], look_and_litter).unwrap();
        context::with_rng(Rng::new(1), call)
    };
    ThreadPool::new(1).unwrap().enter(|| {
        let fresh = run();
        let other = context::no_grad(|| context::composed(|| parallel::with_threads(5, run)));
        assert_ne!(other, fresh);
        assert_eq!(run(), fresh);
    });
}

/// A panic's payload that panics when it is dropped.
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        resume_unwind(Box::new(()));
    }
}

#[test]
fn panics_whose_payloads_panic_leave_the_threads_usable() {
    type Run = fn(&(dyn Fn(usize) + Sync));
    let on_workers: Run = |task| parallel::for_each_part(0..3, task);
    let on_dedicated: Run = |task| drop(parallel::map_concurrently(vec![0, 1, 2], task));
    ThreadPool::new(3).unwrap().enter(|| {
        for run in [on_workers, on_dedicated] {
            let barrier = Barrier::new(3);
            let explode = |_| {
                barrier.wait();
                resume_unwind(Box::new(Bomb))
            };
            let first = catch_unwind(AssertUnwindSafe(|| run(&explode))).unwrap_err();
            assert!(first.is::<Bomb>());
            std::mem::forget(first);
            // This needs all three threads.
            run(&|_| {
                barrier.wait();
            });
        }
    });
}

#[test]
fn nested_jobs_run_each_task_once() {
    ThreadPool::new(3).unwrap().enter(|| {
        let row = |row: usize| {
            parallel::with_threads(2, || parallel::map_parts(0..4, |column| 4 * row + column))
        };
        assert_eq!(parallel::map_parts(0..4, row).concat(), Vec::from_iter(0..16));
    });
}
