//! Which replicas train which weights together.

use std::ops::Range;

use candle_core::Device;

use crate::distributed::Instances;
use crate::{Error, Result};

/// Where a strategy's replicas run.
#[derive(Clone)]
#[non_exhaustive]
pub struct Site {
    /// Those of the job.
    pub processes: Instances,
    /// The number of replicas in this process.
    pub replicas: usize,
    /// The CPU, or this process's GPUs. Replica r has number r modulo their count.
    pub devices: Vec<Device>,
    /// Whether every replica is to seem to have a device of its own.
    pub(crate) simulates_devices: bool,
}

/// Replicas that train one set of weights, with one optimizer state and the mean of their gradients.
#[derive(Clone)]
#[must_use]
pub struct Team {
    /// Those of this process.
    pub(crate) replicas: Range<usize>,
    /// The processes that have such a part of it.
    pub(crate) processes: Instances,
    /// For each of its replicas, which of the [copies](crate::nn::Parameter::copies) it trains.
    pub(crate) copies: Vec<usize>,
    pub(crate) min_sharded_elements: Option<usize>,
}

impl Team {
    /// All replicas of the job, on the model's own weights and a copy of those for each further device.
    pub fn of_all(site: &Site) -> Self {
        let copies = if site.simulates_devices { site.replicas } else { site.devices.len() };
        Self {
            replicas: 0..site.replicas,
            processes: site.processes.clone(),
            copies: (0..site.replicas).map(|replica| replica % copies).collect(),
            min_sharded_elements: None,
        }
    }

    /// One `replica` of this process on its own. It trains the copy with the number `replica + 1`, so the model's weights,
    /// which hooks, evaluation and exports see, are the executor's to set.
    pub fn alone(replica: usize) -> Self {
        Self {
            replicas: replica..replica + 1,
            processes: Instances::default(),
            copies: vec![replica + 1],
            min_sharded_elements: None,
        }
    }

    /// Has its replicas take this many copies of the weights in turn. Those on different devices cannot share one.
    pub fn copies(self, count: usize) -> Self {
        let first = self.copies[0];
        Self {
            copies: (0..self.replicas.len()).map(|local| first + local % count.max(1)).collect(),
            ..self
        }
    }

    /// Has each copy, over all processes, keep the optimizer state of its share of every parameter that has at least
    /// `min_elements`, and update only that.
    pub fn sharded_state(self, min_elements: usize) -> Self {
        Self { min_sharded_elements: Some(min_elements), ..self }
    }

    /// The copies that it trains, each once.
    pub(crate) fn distinct_copies(&self) -> &[usize] {
        let first_again = self.copies[1..].iter().position(|&copy| copy == self.copies[0]);
        &self.copies[..first_again.map_or(self.copies.len(), |at| at + 1)]
    }

    /// Whether the weights that it trains are the model's.
    pub(crate) fn trains_model(&self) -> bool {
        self.copies[0] == 0
    }
}

/// Refuses `teams` that do not give each replica of the `site` one place, with weights on its device.
pub(crate) fn check_teams(teams: &[Team], site: &Site) -> Result<()> {
    let replicas = teams.iter().flat_map(|team| team.replicas.clone());
    let is_on_one_device = |team: &Team| {
        let copies = team.distinct_copies().len();
        copies == team.replicas.len() || copies.is_multiple_of(site.devices.len())
    };
    if replicas.eq(0..site.replicas) && teams.iter().all(is_on_one_device) {
        return Ok(());
    }
    Err(Error::other(
        "the strategy's teams must have each replica once and in order, and each copy of the weights on one device",
    ))
}
