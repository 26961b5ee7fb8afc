//! Handing numbered tasks out to threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The tasks of a job, split into a range for each thread. A thread starts on its own range, so
/// that consecutive kernels find their part of a tensor in its cache, and then helps the others.
pub(crate) struct Shares {
    shares: Vec<Share>,
}

/// The tasks `next..end`, which no thread has claimed yet.
struct Share {
    next: AtomicUsize,
    end: usize,
    /// Keeps the counters on different cache lines. Aligning them would take the allocator's slow path.
    _padding: [u8; 128],
}

impl Shares {
    pub fn new(tasks: usize, threads: usize) -> Self {
        let count = threads.min(tasks);
        let share = |index: usize| Share {
            next: AtomicUsize::new(index * tasks / count),
            end: (index + 1) * tasks / count,
            _padding: [0; 128],
        };
        Self { shares: (0..count).map(share).collect() }
    }

    /// The tasks that `thread` gets to do. Each task comes to exactly one of all callers.
    pub fn claims(&self, thread: usize) -> impl Iterator<Item = usize> {
        let count = self.shares.len();
        (0..count).flat_map(move |turn| {
            let share = &self.shares[(thread + turn) % count];
            std::iter::from_fn(move || share.claim())
        })
    }
}

impl Share {
    fn claim(&self) -> Option<usize> {
        let task = self.next.fetch_add(1, Relaxed);
        (task < self.end).then_some(task)
    }
}
