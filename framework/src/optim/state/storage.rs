//! Where optimizer state is kept, and in which number formats.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::nn::internal::precision::Rounding;
use crate::tensors::Tensors;

#[derive(Clone)]
pub(crate) struct Storage {
    /// Of the weights, if they have 16 bits.
    pub weight_rounding: Option<Rounding>,
    /// Of the state with the names in `half_state`.
    pub state_rounding: Rounding,
    pub half_state: Vec<String>,
    pub sharding: Option<Sharding>,
}

/// Each parameter's state is cut into shards, and whoever keeps a shard updates those weights.
#[derive(Clone)]
pub(crate) struct Sharding {
    /// The shards of a parameter.
    pub count: usize,
    /// Those that are kept here.
    pub own: Range<usize>,
    /// The state of smaller parameters stays whole.
    pub min_elements: usize,
    pub keepers: Arc<dyn ShardKeepers>,
}

impl Sharding {
    pub(super) fn has_shards_elsewhere(&self) -> bool {
        self.own.len() < self.count
    }
}

/// All who keep shards, in the order of their shards. Each makes the same calls.
pub(crate) trait ShardKeepers: Send + Sync {
    /// The totals of everyone's sums.
    fn add_up(&self, sums: Vec<Sums>) -> Result<Vec<Sums>>;

    /// Everyone's tensors.
    fn gather(&self, tensors: Tensors) -> Result<Vec<Tensors>>;
}

/// What [`Optimizer::update`](crate::optim::Optimizer::update) asks to have added up over a parameter.
pub(crate) type Sums = [f64; 2];

pub(crate) fn add_sums(first: Sums, second: Sums) -> Sums {
    std::array::from_fn(|index| first[index] + second[index])
}
