//! Summing an optimizer's gradients over a group.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::buckets::{Bucket, Sizes};
use super::overlap::{HeadStart, Overlap, pack};
use super::{Group, Pending};
use crate::nn::Gradients;
use crate::nn::flat::Exchange;
use crate::{Error, Result};

/// Enough to hide a network's latency, and few enough that even a small model sends one bucket while it computes the next.
const ON_CPU: Sizes = Sizes { full: 1 << 18, span: 1 << 20 };

/// A GPU's links need larger messages, and each that goes through the host makes that wait.
const ON_GPU: Sizes = Sizes { full: 1 << 23, span: 1 << 23 };

/// Sums a set of gradients on each device of a group, in buckets.
pub(crate) struct GradientSum {
    group: Group,
    sizes: Sizes,
    /// The positions of the parameters that are summed.
    trained: Vec<usize>,
    /// From the last parameter to the first, as the backward pass usually goes.
    buckets: Arc<[Bucket]>,
    /// By device and parameter, the terms that a gradient had in the previous update.
    previous_terms: Option<Vec<Vec<usize>>>,
    overlap: Option<Arc<Overlap>>,
}

/// What a process tells the others of its buckets.
#[derive(Serialize, Deserialize)]
struct Status<M> {
    /// A hash of the positions that it sums.
    trained_hash: u64,
    /// The positions at which it has no gradient.
    missing: Vec<usize>,
    has_sent_stale_values: bool,
    message: M,
}

impl GradientSum {
    /// If it `is_unmerged`, each parameter is summed on its own.
    pub fn new(group: Group, is_unmerged: bool) -> Self {
        let sizes = if group.devices()[0].is_cpu() { ON_CPU } else { ON_GPU };
        Self {
            group,
            sizes: if is_unmerged { Sizes { full: 1, ..sizes } } else { sizes },
            trained: Vec::new(),
            buckets: Arc::default(),
            previous_terms: None,
            overlap: None,
        }
    }

    fn select(&mut self, gradients: &Gradients, trained: &[usize]) {
        if trained != self.trained {
            let parameters: Vec<_> = trained
                .iter()
                .rev()
                .map(|&position| (position, gradients.parameter(position)))
                .collect();
            let tensors = parameters.iter().map(|(at, one)| (*at, one.variable().as_tensor()));
            self.buckets = Bucket::plan(tensors, 1, self.sizes).into();
            self.trained = trained.to_vec();
            self.previous_terms = None;
        }
    }

    /// Sends the buckets of the parameters at the `trained` positions as the backward passes complete them, if the group
    /// can do that meanwhile. [`Self::sum`] must follow.
    pub fn send_early(&mut self, sets: &mut [Gradients], trained: &[usize]) {
        self.select(&sets[0], trained);
        if self.group.exchanges_in_background() && self.buckets.len() > 1 {
            let expected = self.previous_terms.take();
            self.overlap = Some(Overlap::watch(sets, &self.group, &self.buckets, expected));
        }
    }

    /// Replaces the gradients in the set of each device with their sums, and returns each process's `message`. A parameter
    /// has a gradient afterwards if it had one anywhere.
    pub fn sum<M: Serialize + DeserializeOwned>(
        &mut self,
        sets: &mut [Gradients],
        trained: &[usize],
        message: M,
    ) -> Result<Vec<M>> {
        self.select(&sets[0], trained);
        let HeadStart { started, is_stale, terms } = match self.overlap.take() {
            Some(overlap) => overlap.finish(sets)?,
            None => HeadStart::default(),
        };
        self.previous_terms = terms;
        // Starting a sum may wait for the other processes, so all are started before those are asked anything else.
        let mut pending = self.start_rest(sets, started)?;
        let is_missing = |&position: &usize| !sets.iter().any(|set| set.has(position));
        let statuses = self.group.processes().gather_packed(Status {
            trained_hash: hash_positions(trained),
            missing: trained.iter().copied().filter(is_missing).collect(),
            has_sent_stale_values: is_stale,
            message,
        })?;
        require_same_parameters(&Vec::from_iter(statuses.iter().map(|one| one.trained_hash)))?;
        if statuses.iter().any(|status| status.has_sent_stale_values) {
            // A sum cannot be called off, so every process sees this round through and ignores it.
            pending.into_iter().try_for_each(|sum| sum.finish().map(drop))?;
            pending = self.start_rest(sets, Vec::new())?;
        }
        for (bucket, sum) in self.buckets.iter().zip(pending) {
            let mut pieces = bucket.pieces();
            pieces.retain(|piece| {
                statuses.iter().any(|status| status.missing.binary_search(&piece.position).is_err())
            });
            for (set, sums) in sets.iter_mut().zip(sum.finish()?) {
                set.unpack(&pieces, &sums)?;
            }
        }
        Ok(statuses.into_iter().map(|status| status.message).collect())
    }

    /// The sums of all buckets, of which the first have been `started`.
    fn start_rest(&self, sets: &[Gradients], mut started: Vec<Pending>) -> Result<Vec<Pending>> {
        for bucket in &self.buckets[started.len()..] {
            let buffers =
                sets.iter().enumerate().map(|(local, set)| pack(&self.group, local, bucket, set));
            started.push(self.group.start(Exchange::AllReduce, buffers.collect::<Result<_>>()?)?);
        }
        Ok(started)
    }
}

/// Refuses processes whose [hashes](hash_positions) of their trained parameters differ.
pub(crate) fn require_same_parameters(hashes: &[u64]) -> Result<()> {
    if hashes.iter().all(|hash| *hash == hashes[0]) {
        return Ok(());
    }
    Err(Error::Training("the ranks train different parameters; freeze the same ones on all".into()))
}

pub(crate) fn hash_positions(positions: &[usize]) -> u64 {
    let mut hash = Xxh3::new();
    for position in positions {
        hash.update(&position.to_le_bytes());
    }
    hash.digest()
}
