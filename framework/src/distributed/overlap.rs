//! Sending a bucket while the backward pass computes the next.
//!
//! A gradient is complete when its last term has been added, and nothing announces which is the last.
//! So we expect as many terms as the previous update had. If that was wrong, the buckets are sent again.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::buckets::Bucket;
use super::{Instances, PendingSum};
use crate::Result;
use crate::nn::Gradients;
use crate::nn::internal::gradients;
use crate::nn::internal::gradients::SumWatcher;

/// Watches one update's gradients grow.
pub(super) struct Overlap {
    instances: Instances,
    buckets: Arc<[Bucket]>,
    /// By parameter, the buckets that have a piece of it.
    buckets_of: Vec<Vec<usize>>,
    /// By parameter, the terms that complete its gradient. The first update has nothing to go by.
    expected_terms: Option<Vec<usize>>,
    /// The only thread that may talk to the other processes.
    thread: ThreadId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By parameter, the terms so far.
    terms: Vec<usize>,
    /// By bucket.
    staged: Vec<Staged>,
    /// The sums of the first so many buckets.
    started: VecDeque<Result<Box<dyn PendingSum>>>,
}

/// A bucket that is being filled.
struct Staged {
    values: Vec<f32>,
    missing_pieces: usize,
}

/// What came of watching an update.
#[derive(Default)]
pub(super) struct HeadStart {
    /// The sums of the first so many buckets.
    pub started: VecDeque<Box<dyn PendingSum>>,
    /// Whether one of those left with values that were not final.
    pub is_stale: bool,
    /// By parameter, the terms that its gradient had.
    pub terms: Option<Vec<usize>>,
}

impl Overlap {
    /// Starts to watch `gradients`.
    pub fn watch(
        gradients: &mut Gradients,
        instances: &Instances,
        buckets: &Arc<[Bucket]>,
        expected_terms: Option<Vec<usize>>,
    ) -> Arc<Self> {
        let mut buckets_of = vec![Vec::new(); gradients.len()];
        let mut staged = Vec::new();
        for (index, bucket) in buckets.iter().enumerate() {
            let mut missing_pieces = 0;
            for piece in &bucket.pieces {
                buckets_of[piece.parameter].push(index);
                let is_unused =
                    expected_terms.as_ref().is_some_and(|all| all[piece.parameter] == 0);
                missing_pieces += usize::from(!is_unused);
            }
            staged.push(Staged { values: Vec::new(), missing_pieces });
        }
        let state = State { terms: vec![0; gradients.len()], staged, started: VecDeque::new() };
        let overlap = Arc::new(Self {
            instances: instances.clone(),
            buckets: buckets.clone(),
            buckets_of,
            expected_terms,
            thread: thread::current().id(),
            state: Mutex::new(state),
        });
        gradients::watch(gradients, overlap.clone());
        overlap
    }

    /// Stops watching.
    pub fn finish(&self, gradients: &mut Gradients) -> Result<HeadStart> {
        let saw_every_change = gradients::unwatch(gradients);
        let state = std::mem::take(&mut *self.state.lock());
        let expected = self.expected_terms.as_deref().unwrap_or_default();
        let mut sent = self.buckets[..state.started.len()].iter().flat_map(|bucket| &bucket.pieces);
        let is_stale = sent.any(|piece| {
            !saw_every_change || state.terms[piece.parameter] != expected[piece.parameter]
        });
        let started = state.started.into_iter().collect::<Result<_>>()?;
        Ok(HeadStart { started, is_stale, terms: Some(state.terms) })
    }

    /// Copies a complete gradient into its buckets.
    fn stage(&self, state: &mut State, parameter: usize, gradient: &[f32]) {
        for &index in &self.buckets_of[parameter] {
            let bucket = &self.buckets[index];
            let staged = &mut state.staged[index];
            staged.values.resize(bucket.len, 0.);
            if let Some(piece) = bucket.pieces.iter().find(|piece| piece.parameter == parameter) {
                staged.values[piece.in_bucket()].copy_from_slice(&gradient[piece.elements.clone()]);
                staged.missing_pieces -= 1;
            }
        }
    }

    /// Every process must start the sums in the same order, so a full bucket waits for earlier ones.
    fn send_full_buckets(&self, state: &mut State) {
        for index in state.started.len()..self.buckets.len() {
            let staged = &mut state.staged[index];
            if staged.missing_pieces > 0 {
                break;
            }
            let mut values = std::mem::take(&mut staged.values);
            values.resize(self.buckets[index].len, 0.);
            state.started.push_back(self.instances.start_sum(values));
        }
        // One poll moves all of them along.
        if let Some(Ok(newest)) = state.started.back_mut() {
            newest.poll();
        }
    }
}

impl SumWatcher for Overlap {
    fn added(&self, position: usize, sum: &[f32]) {
        let mut state = self.state.lock();
        state.terms[position] += 1;
        let Some(expected_terms) = &self.expected_terms else { return };
        if thread::current().id() != self.thread {
            return;
        }
        if state.terms[position] == expected_terms[position] {
            self.stage(&mut state, position, sum);
        }
        self.send_full_buckets(&mut state);
    }
}

impl fmt::Debug for Overlap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Overlap").finish_non_exhaustive()
    }
}
