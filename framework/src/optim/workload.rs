//! Spreading the pieces of many tensors over the threads.

use crate::nn::internal::parallel;

/// A smaller piece is not worth handing to another core.
const MIN_PIECE_LEN: usize = 4096;

/// A list of pieces for each thread.
///
/// A large tensor is split evenly, as the kernels that wrote its gradient split it, so that each core
/// finds its piece in its cache. Small tensors go to the threads in turn.
pub(super) struct Workload<T> {
    by_thread: Vec<Vec<T>>,
    added: usize,
}

impl<T: Send> Workload<T> {
    /// With as many threads as this many elementwise operations are worth.
    pub fn new(cost: usize) -> Self {
        let by_thread = (0..parallel::task_count(cost)).map(|_| Vec::new()).collect();
        Self { by_thread, added: 0 }
    }

    /// The length of the pieces to split a tensor of `len` elements into.
    pub fn piece_len(&self, len: usize) -> usize {
        len.div_ceil(self.by_thread.len()).next_multiple_of(16).max(MIN_PIECE_LEN)
    }

    /// Adds the pieces of one tensor.
    pub fn add(&mut self, pieces: impl ExactSizeIterator<Item = T>) {
        let threads = self.by_thread.len();
        let first_thread = if pieces.len() == threads { 0 } else { self.added };
        self.added += pieces.len();
        for (index, piece) in pieces.enumerate() {
            self.by_thread[(first_thread + index) % threads].push(piece);
        }
    }

    /// Applies `f` to every piece. The results that it has come back in an order that repeats.
    pub fn run<R: Send>(&mut self, f: impl Fn(&mut T) -> Option<R> + Sync) -> Vec<R> {
        let run_own = |pieces: &mut Vec<T>| pieces.iter_mut().filter_map(&f).collect::<Vec<_>>();
        match &mut self.by_thread[..] {
            [only] => run_own(only),
            several => parallel::map_parts(several, run_own).into_iter().flatten().collect(),
        }
    }
}
