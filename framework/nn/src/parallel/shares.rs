//! Handing numbered tasks out to threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

/// The next task and the end of each thread's share. A thread starts on its own, so that
/// consecutive kernels find their part of a tensor in its cache, and then helps the others.
pub(crate) struct Shares(Vec<CachePadded<(AtomicUsize, usize)>>);

impl Shares {
    pub fn new(tasks: usize, threads: usize) -> Self {
        let parts = threads.min(tasks);
        let share = |part| (AtomicUsize::new(part * tasks / parts), (part + 1) * tasks / parts);
        Self((0..parts).map(|part| share(part).into()).collect())
    }

    /// Each task comes to exactly one of all callers.
    pub fn claims(&self, thread: usize) -> impl Iterator<Item = usize> {
        (0..self.0.len()).flat_map(move |turn| {
            let (next, end) = &*self.0[(thread + turn) % self.0.len()];
            std::iter::from_fn(move || Some(next.fetch_add(1, Relaxed)).filter(|task| task < end))
        })
    }
}
