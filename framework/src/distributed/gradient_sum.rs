//! Summing an optimizer's gradients over the processes.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::buckets::Bucket;
use super::overlap::{HeadStart, Overlap};
use super::trailer::Trailer;
use super::{Instances, PendingSum, decode, encode};
use crate::nn::{Gradients, Parameter};
use crate::{Error, Result};

/// After the backward pass, at most this many sums are under way, since each holds two buckets' memory.
const MAX_PENDING_SUMS: usize = 4;

/// Sums the gradients in buckets, and carries a message from each process along with them.
pub(crate) struct GradientSum {
    instances: Instances,
    /// Whether each parameter is summed on its own.
    is_unmerged: bool,
    /// The positions of the parameters that are summed.
    trained: Vec<usize>,
    /// The buckets that can leave during the backward pass.
    early_buckets: Arc<[Bucket]>,
    /// The bucket that is complete only when the backward pass ends, and has the trailer.
    last_bucket: Bucket,
    trailer: Trailer,
    /// By parameter, the terms that its gradient had in the previous update.
    previous_terms: Option<Vec<usize>>,
    overlap: Option<Arc<Overlap>>,
}

/// What a process tells the others of its buckets.
#[derive(Serialize, Deserialize)]
struct Status {
    /// A hash of the positions that it sums.
    trained_hash: u64,
    /// The positions at which it has no gradient.
    missing: Vec<usize>,
    has_sent_stale_values: bool,
}

impl GradientSum {
    pub fn new(instances: Instances, is_unmerged: bool) -> Self {
        Self {
            instances,
            is_unmerged,
            trained: Vec::new(),
            early_buckets: Arc::default(),
            last_bucket: Bucket::default(),
            trailer: Trailer::new(),
            previous_terms: None,
            overlap: None,
        }
    }

    /// Says which parameters the coming update trains, by their positions.
    pub fn select(&mut self, parameters: &[Parameter], trained: &[usize]) {
        if trained != self.trained {
            let mut buckets = Bucket::plan(parameters, trained, self.is_unmerged);
            self.last_bucket = buckets.pop().unwrap_or_default();
            self.early_buckets = buckets.into();
            self.trained = trained.to_vec();
            self.previous_terms = None;
        }
    }

    /// Sends buckets as the backward pass completes them. [`Self::sum`] must follow.
    pub fn send_early(&mut self, gradients: &mut Gradients) {
        if self.instances.sums_in_background() && !self.early_buckets.is_empty() {
            let expected = self.previous_terms.take();
            let overlap = Overlap::watch(gradients, &self.instances, &self.early_buckets, expected);
            self.overlap = Some(overlap);
        }
    }

    /// Replaces `gradients` with their sums, and returns everyone's `message` by rank. A parameter
    /// has a gradient afterwards if it had one in any process.
    pub fn sum(&mut self, gradients: &mut Gradients, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let head_start = match self.overlap.take() {
            Some(overlap) => overlap.finish(gradients)?,
            None => HeadStart::default(),
        };
        self.previous_terms = head_start.terms;
        let own = Status {
            trained_hash: hash_positions(&self.trained),
            missing: self.trained.iter().copied().filter(|&at| !gradients.has(at)).collect(),
            has_sent_stale_values: head_start.is_stale,
        };

        // The last bucket goes first, since its trailer says what to do with the others.
        let trailer = [encode(&own)?.as_slice(), message].concat();
        let mut values = self.last_bucket.read(gradients, self.trailer.len(&self.instances));
        self.trailer.append(&trailer, &self.instances, &mut values);
        let sums = self.instances.sum(&values)?;
        let slots = &sums[self.last_bucket.len..];
        let mut statuses: Vec<Status> = Vec::new();
        let mut messages = Vec::new();
        for trailer in self.trailer.read(slots, &trailer, &self.instances)? {
            let mut rest = &trailer[..];
            statuses.push(decode(&mut rest)?);
            messages.push(rest.to_vec());
        }
        let hashes: Vec<_> = statuses.iter().map(|status| status.trained_hash).collect();
        require_same_parameters(&hashes)?;

        add_missing(gradients, &own, &statuses)?;
        self.last_bucket.write(&sums, gradients);
        let mut started = head_start.started;
        if statuses.iter().any(|status| status.has_sent_stale_values) {
            // A sum cannot be called off, so every process sees this round through and ignores it.
            self.sum_early_buckets(gradients, std::mem::take(&mut started), false)?;
        }
        self.sum_early_buckets(gradients, started, true)?;
        Ok(messages)
    }

    fn sum_early_buckets(
        &self,
        gradients: &mut Gradients,
        mut pending: VecDeque<Box<dyn PendingSum>>,
        keeps_sums: bool,
    ) -> Result<()> {
        let mut unsent = self.early_buckets[pending.len()..].iter();
        for bucket in self.early_buckets.iter() {
            let room = MAX_PENDING_SUMS.saturating_sub(pending.len());
            for next in unsent.by_ref().take(room) {
                pending.push_back(self.instances.start_sum(next.read(gradients, 0))?);
            }
            let sums = pending.pop_front().expect("this bucket has been sent").finish()?;
            if keeps_sums {
                bucket.write(&sums, gradients);
            }
        }
        Ok(())
    }
}

/// Makes room for the gradients that only other processes have: this one may have had no batch, or
/// none that reached the parameter.
fn add_missing(gradients: &mut Gradients, own: &Status, all: &[Status]) -> Result<()> {
    for &position in &own.missing {
        if all.iter().any(|status| status.missing.binary_search(&position).is_err()) {
            let zeros = gradients.parameter(position).tensor().zeros_like()?;
            gradients.set(position, &zeros)?;
        }
    }
    Ok(())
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
