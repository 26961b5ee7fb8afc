//! Sending a bucket while the backward pass computes the next.
//!
//! A gradient is complete when its last term has been added, and nothing announces which is the last.
//! So we expect as many terms as the previous update had. If that was wrong, the buckets are sent again.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use candle_core::Tensor;
use parking_lot::Mutex;

use super::{Bucket, Group, Pending};
use crate::nn::Gradients;
use crate::nn::flat::Exchange;
use crate::nn::internal::gradients::{self, SumWatcher};
use crate::{Error, Result};

/// Watches one update's gradients grow, in a set on each device.
pub(super) struct Overlap {
    group: Group,
    buckets: Arc<[Bucket]>,
    /// By bucket, the parameters that it has a piece of.
    positions: Vec<Vec<usize>>,
    /// By device and parameter, the terms that complete a gradient. The first update has nothing to go by.
    expected_terms: Option<Vec<Vec<usize>>>,
    /// The one that talks to other processes.
    thread: ThreadId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By device.
    sets: Vec<Watched>,
    /// The sums of the first so many buckets.
    started: Vec<Pending>,
    failure: Option<Error>,
}

#[derive(Clone, Default)]
struct Watched {
    /// By parameter, the terms so far.
    terms: Vec<usize>,
    /// The buckets after the started ones that are complete on this device.
    packed: Vec<Tensor>,
}

/// What came of watching an update.
#[derive(Default)]
pub(super) struct HeadStart {
    /// The sums of the first so many buckets.
    pub started: Vec<Pending>,
    /// Whether one of those left with values that were not final.
    pub is_stale: bool,
    /// By device and parameter, the terms that a gradient had.
    pub terms: Option<Vec<Vec<usize>>>,
}

/// The buffer of a `bucket` of these `gradients`, on the `group`'s device with the number `local`.
pub(super) fn pack(
    group: &Group,
    local: usize,
    bucket: &Bucket,
    gradients: &Gradients,
) -> Result<Tensor> {
    let buffer = group.buffer(local, bucket.floats())?;
    gradients.pack(&bucket.pieces(), &buffer)?;
    Ok(buffer)
}

impl Overlap {
    /// Starts to watch the `sets`.
    pub fn watch(
        sets: &mut [Gradients],
        group: &Group,
        buckets: &Arc<[Bucket]>,
        expected_terms: Option<Vec<Vec<usize>>>,
    ) -> Arc<Self> {
        let watched = Watched { terms: vec![0; sets[0].len()], packed: Vec::new() };
        let positions_in = |bucket: &Bucket| bucket.pieces_of(0).map(|one| one.position).collect();
        let overlap = Arc::new(Self {
            group: group.clone(),
            buckets: buckets.clone(),
            positions: buckets.iter().map(positions_in).collect(),
            expected_terms,
            thread: thread::current().id(),
            state: Mutex::new(State { sets: vec![watched; sets.len()], ..State::default() }),
        });
        for (local, set) in sets.iter_mut().enumerate() {
            gradients::watch(set, Arc::new(Watcher { overlap: overlap.clone(), local }));
        }
        overlap
    }

    /// Stops watching.
    pub fn finish(&self, sets: &mut [Gradients]) -> Result<HeadStart> {
        let saw_all: Vec<_> = sets.iter_mut().map(gradients::unwatch).collect();
        let State { sets, started, failure } = std::mem::take(&mut *self.state.lock());
        let terms: Vec<_> = sets.into_iter().map(|set| set.terms).collect();
        let is_stale = self.positions[..started.len()].iter().flatten().any(|&position| {
            let mut by_device = terms.iter().zip(self.expected_terms.iter().flatten());
            saw_all.contains(&false) || by_device.any(|(had, due)| had[position] != due[position])
        });
        failure.map_or(Ok(HeadStart { started, is_stale, terms: Some(terms) }), Err)
    }

    /// Every process must start the sums in the same order, so a full bucket waits for earlier ones.
    fn send_full_buckets(
        &self,
        state: &mut State,
        local: usize,
        gradients: &Gradients,
    ) -> Result<()> {
        let Some(expected) = &self.expected_terms else { return Ok(()) };
        let own = &mut state.sets[local];
        for index in state.started.len() + own.packed.len()..self.buckets.len() {
            if self.positions[index].iter().any(|&at| own.terms[at] < expected[local][at]) {
                break;
            }
            own.packed.push(pack(&self.group, local, &self.buckets[index], gradients)?);
        }
        while state.sets.iter().all(|set| !set.packed.is_empty()) {
            let buffers = state.sets.iter_mut().map(|set| set.packed.remove(0)).collect();
            state.started.push(self.group.start(Exchange::AllReduce, buffers)?);
        }
        // One poll moves all of them along.
        if let Some(newest) = state.started.last_mut() {
            newest.poll();
        }
        Ok(())
    }
}

/// Watches the set of the device with the number `local`.
struct Watcher {
    overlap: Arc<Overlap>,
    local: usize,
}

impl SumWatcher for Watcher {
    fn added(&self, gradients: &Gradients, position: usize) {
        let Self { overlap, local } = self;
        let state = &mut *overlap.state.lock();
        state.sets[*local].terms[position] += 1;
        let may_send = overlap.group.takes_any_thread() || thread::current().id() == overlap.thread;
        if may_send && state.failure.is_none() {
            state.failure = overlap.send_full_buckets(state, *local, gradients).err();
        }
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
