//! What the threads of a process share of a sharded model.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_lightning::strategy::Group;
use candle_lightning::{Error, Result};

use super::blocks::{BlockSet, Blocks};
use super::lease::{History, Holdings};
use super::rounds::Wish;
use super::sums::Sums;

pub(super) struct State {
    pub blocks: Blocks,
    pub sums: Sums,
    /// By the number of the lease.
    pub leases: BTreeMap<usize, Holdings>,
    pub history: History,
    pub workers: Workers,
    /// Why a round has failed, after which the processes are out of step.
    failure: Option<String>,
}

/// The threads of all devices but the first.
#[derive(Default)]
pub(super) struct Workers {
    pub running: usize,
    /// Those that have asked for the next round.
    pub waiting: usize,
    /// How many rounds there have been.
    pub rounds: u64,
}

impl State {
    pub fn new(group: &Group) -> Self {
        Self {
            blocks: Blocks::new(group.clone()),
            sums: Sums::new(group.clone()),
            leases: BTreeMap::new(),
            history: History::new(),
            workers: Workers::default(),
            failure: None,
        }
    }

    pub fn held(&self) -> BlockSet {
        self.leases.values().flat_map(Holdings::held).collect()
    }

    pub fn expected(&self) -> BlockSet {
        self.leases.values().flat_map(|lease| lease.expected(&self.history)).collect()
    }

    pub fn wanted(&self) -> BlockSet {
        &self.held() | &self.expected()
    }

    /// Starts the exchanges of a round, the most urgent first. Those of the round before have had their time, and are finished.
    pub fn grant(&mut self, Wish { needed, expected, gradients }: Wish) -> Result<()> {
        self.blocks.finish_unwanted()?;
        self.sums.finish()?;
        let wanted = self.wanted();
        for &block in needed.iter().chain(expected.difference(&needed)) {
            self.blocks.start_gathering(block, wanted.contains(&block))?;
        }
        self.sums.start(gradients)
    }

    pub fn settle(&mut self) -> Result<()> {
        self.guarded(|state| state.blocks.finish_unwanted().and_then(|()| state.sums.finish()));
        self.check()
    }

    /// Makes `exchanges` unless earlier ones have failed, and notes if these do.
    pub fn guarded(&mut self, exchanges: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none() {
            self.failure = match catch_unwind(AssertUnwindSafe(|| exchanges(self))) {
                Ok(result) => result.err().map(|error| error.to_string()),
                Err(_) => Some("it has panicked".into()),
            };
        }
    }

    pub fn check(&self) -> Result<()> {
        let failed = |why| Err(Error::Training(format!("an exchange of shards has failed: {why}")));
        self.failure.as_ref().map_or(Ok(()), failed)
    }
}
