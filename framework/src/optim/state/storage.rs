//! Where optimizer state is kept, and in which number formats.

use crate::Result;
use crate::distributed::Group;
use crate::nn::internal::precision::Rounding;

#[derive(Clone)]
pub(crate) struct Storage {
    /// Of the weights, if they have 16 bits.
    pub weight_rounding: Option<Rounding>,
    /// Of the state with the names in `half_state`.
    pub state_rounding: Rounding,
    pub half_state: Vec<String>,
    pub sharding: Option<Sharding>,
}

/// Each member of a group keeps the state of its share of a parameter, and updates those weights.
#[derive(Clone)]
pub(crate) struct Sharding {
    /// Its members in this process are the copies of the weights.
    pub group: Group,
    /// The state of smaller parameters stays whole.
    pub min_elements: usize,
}

/// What [`Optimizer::update`](crate::optim::Optimizer::update) asks to have added up over a parameter.
pub(super) type Sums = [f64; 2];

pub(super) fn add_sums(first: Sums, second: Sums) -> Sums {
    std::array::from_fn(|index| first[index] + second[index])
}

impl Sharding {
    /// The totals of every process's `sums`.
    pub(super) fn add_up(&self, sums: Vec<Sums>) -> Result<Vec<Sums>> {
        let add = |totals: Vec<Sums>, sums: Vec<Sums>| {
            totals.into_iter().zip(sums).map(|(total, sums)| add_sums(total, sums)).collect()
        };
        Ok(self.group.processes().gather_packed(sums)?.into_iter().reduce(add).unwrap_or_default())
    }
}
