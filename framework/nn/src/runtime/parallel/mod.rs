//! Running tasks, and the parts of kernels, on a pool of threads.

mod dedicated;
mod inherit;
mod panics;
mod pool;
mod shares;

use std::cell::RefCell;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use self::inherit::Inheritance;
use super::context::{self, Context, KernelSettings, ThreadState};
use super::local::with_field;

pub use pool::ThreadPool;
pub(crate) use shares::Shares;

/// The stack of every thread that runs a model. Candle drops a graph recursively unless a backward
/// pass has taken it apart, and this fits about a million chained ops. Only the pages that get used
/// cost memory.
pub const STACK_BYTES: usize = 512 << 20;

/// Below this many elementwise operations, handing work to another core costs more than it saves.
/// Tests divide even small tensors.
const MIN_TASK_COST: usize = if cfg!(test) { 8 } else { 12_000 };

thread_local! {
    /// The pool that this thread has entered or works for.
    static POOL: RefCell<Option<Arc<pool::Shared>>> = const { RefCell::new(None) };
}

static DEFAULT_POOL: LazyLock<ThreadPool> =
    LazyLock::new(|| ThreadPool::new(available_cores()).unwrap_or_else(|_| ThreadPool::inline()));

/// The cores that this process may use.
pub fn available_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How many threads kernels called from this thread spread over.
pub fn threads() -> usize {
    Context::kernels().threads.unwrap_or_else(|| DEFAULT_POOL.threads())
}

/// Runs `f` with a budget of `threads`. A task of [`map`] starts with a budget of one.
pub fn with_threads<R>(threads: usize, f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.kernels.threads, Some(threads.max(1)), f)
}

/// Applies `f` to the items in parallel and returns the results in order. A panic in `f` resumes
/// here once every task has ended.
///
/// Each task has the caller's [context](crate::context), and a random stream that depends on the
/// caller's and on its position alone. A task that changes its gradient mode waits until the others
/// have done so too, or have ended.
pub fn map<I: Send, R: Send>(
    items: impl IntoIterator<Item = I>,
    f: impl Fn(I) -> R + Sync,
) -> Vec<R> {
    let tasks: Vec<_> = items.into_iter().enumerate().collect();
    let inheritance = Inheritance::capture();
    let run_task =
        |(position, item)| inheritance.run(position, || context::with_mode_lock(|| f(item)));
    context::without_mode_lock(|| map_parts(tasks, run_task))
}

/// [`map`] for the parts of a kernel, which make no tensors and so inherit only the settings of kernels.
pub fn map_parts<I: Send, R: Send>(
    items: impl IntoIterator<Item = I>,
    f: impl Fn(I) -> R + Sync,
) -> Vec<R> {
    let items: Vec<_> = items.into_iter().collect();
    let mut results = Vec::new();
    results.resize_with(items.len(), || None);
    for_each_part(items.into_iter().zip(&mut results), |(item, result)| *result = Some(f(item)));
    results.into_iter().flatten().collect()
}

/// [`map`] for tasks without a result.
pub fn for_each<I: Send>(items: impl IntoIterator<Item = I>, f: impl Fn(I) + Sync) {
    map(items, f);
}

/// [`map_parts`] for parts without a result.
pub fn for_each_part<I: Send>(items: impl IntoIterator<Item = I>, f: impl Fn(I) + Sync) {
    let mut items = items.into_iter();
    run_parts(&mut || items.next(), &f);
}

/// It takes trait objects so that it is compiled once for each type of item, and not for each kernel.
#[inline(never)]
fn run_parts<I: Send>(next: &mut dyn FnMut() -> Option<I>, f: &(dyn Fn(I) + Sync)) {
    let threads = threads();
    if threads == 1 {
        while let Some(item) = next() {
            f(item);
        }
        return;
    }
    let Some(first) = next() else { return };
    let Some(second) = next() else { return f(first) };
    let mut tasks = Vec::with_capacity(4 * threads);
    tasks.push(Mutex::new(Some(first)));
    tasks.push(Mutex::new(Some(second)));
    while let Some(item) = next() {
        tasks.push(Mutex::new(Some(item)));
    }
    current_pool().run(tasks.len(), threads, &|index| {
        let item = tasks[index].lock().take();
        f(item.expect("each task is claimed once"));
    });
}

/// [`map`] for tasks that wait for each other: each gets a thread of its own, with this one's pool,
/// budget and context. `f` must release the others if it fails.
///
/// The threads are kept for the next call, until the [`ThreadPool`] is dropped. Each task starts
/// with a fresh context, but thread-locals of your own keep their values, as they do in [`map`].
pub fn map_concurrently<I: Send, R: Send>(
    items: Vec<I>,
    f: impl Fn(I) -> R + Sync,
) -> std::io::Result<Vec<R>> {
    let pool = current_pool();
    let kernels = KernelSettings { threads: Some(threads()), ..Context::kernels() };
    let inheritance = Inheritance::capture();
    let tasks = items.into_iter().enumerate().collect();
    // Each of these settings is undone when the task ends, so none reaches the thread's next task.
    pool.dedicated.map(tasks, |(position, item)| {
        let task = || inheritance.run(position, || context::with_own_timeline(|| f(item)));
        let task = || Context::with(|context| &mut context.kernels, kernels, task);
        let task = || Context::with(|context| &mut context.own, ThreadState::default(), task);
        with_pool(pool.clone(), task)
    })
}

/// The pool that this thread has entered, or else the process-wide one.
fn current_pool() -> Arc<pool::Shared> {
    POOL.with_borrow(Clone::clone).unwrap_or_else(|| DEFAULT_POOL.shared())
}

fn with_pool<R>(pool: Arc<pool::Shared>, f: impl FnOnce() -> R) -> R {
    with_field(&POOL, |pool| pool, Some(pool), f)
}

/// How many tasks are worth making of `cost` elementwise operations.
pub fn task_count(cost: usize) -> usize {
    (cost / MIN_TASK_COST).clamp(1, threads())
}

/// How many of `items` each task should take when one costs `cost` operations; at least 1. Long work
/// makes several tasks for each thread, so that one that is ahead can help the others.
pub fn items_per_task(items: usize, cost: usize) -> usize {
    let total_cost = items.saturating_mul(cost);
    let busy_threads = task_count(total_cost);
    let most = if busy_threads > 1 { 8 } else { 1 };
    let tasks_per_thread = (total_cost / busy_threads / (4 * MIN_TASK_COST)).clamp(1, most);
    items.div_ceil(busy_threads * tasks_per_thread).max(1)
}
