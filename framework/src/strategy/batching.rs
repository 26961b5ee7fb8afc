use crate::{Result, check_count};

/// A strategy's batch arithmetic. An update takes G·R micro batches, of which number k goes to
/// replica k mod R, and a call makes D updates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batching {
    accumulation: usize,
    replicas: usize,
    device_iterations: usize,
    strict: bool,
    /// The processes that each have this many replicas.
    instances: usize,
}

impl Batching {
    /// G of at most 65,536 and R of at most 1,024, with one update in each call.
    pub fn new(gradient_accumulation: usize, replicas: usize) -> Result<Self> {
        check_count("strategy.gradient_accumulation", gradient_accumulation, 1 << 16)?;
        check_count("strategy.replicas", replicas, 1 << 10)?;
        Ok(Self {
            accumulation: gradient_accumulation,
            replicas,
            device_iterations: 1,
            strict: false,
            instances: 1,
        })
    }

    /// Makes D updates, at most a million, in each call. If `strict`, they share one learning rate,
    /// only whole calls run, and all batches must have the shapes of the first.
    pub fn with_calls(self, device_iterations: usize, strict: bool) -> Result<Self> {
        check_count("strategy.device_iterations", device_iterations, 1_000_000)?;
        Ok(Self { device_iterations, strict, ..self })
    }

    /// The same in each of this many processes.
    pub(crate) fn over_instances(self, instances: usize) -> Self {
        Self { instances, ..self }
    }

    /// G: the micro batches that each replica takes in an update.
    pub fn gradient_accumulation(&self) -> usize {
        self.accumulation
    }

    /// R: the replicas of one process.
    pub fn replicas(&self) -> usize {
        self.replicas
    }

    /// D: the updates in a call.
    pub fn device_iterations(&self) -> usize {
        self.device_iterations
    }

    /// Whether calls are [strict](Self::with_calls).
    pub fn is_strict(&self) -> bool {
        self.strict
    }

    /// The replicas of all processes.
    pub(crate) fn all_replicas(&self) -> usize {
        self.replicas * self.instances
    }

    /// The replica, counted over all processes, that takes this micro batch of an epoch.
    pub(crate) fn replica_of(&self, batch_idx: usize) -> usize {
        batch_idx % self.all_replicas()
    }

    /// The process that has that replica.
    pub(crate) fn rank_of(&self, batch_idx: usize) -> usize {
        self.replica_of(batch_idx) / self.replicas
    }

    /// G·R.
    pub fn batches_per_update(&self) -> usize {
        self.accumulation * self.all_replicas()
    }

    /// G·R·D.
    pub fn batches_per_call(&self) -> usize {
        self.batches_per_update().saturating_mul(self.device_iterations)
    }
}
