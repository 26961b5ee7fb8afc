//! Weights that are divided among the members of a group.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor, Var};
use parking_lot::Mutex;

use super::building::Building;
use super::store::ParamStore;
use crate::runtime::context::lease::{self, Lease};

/// One of several members, among which the elements of every tensor are divided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    /// Its number, from 0.
    pub index: usize,
    /// How many there are.
    pub count: usize,
}

impl Member {
    /// The one that has all elements.
    pub const SOLE: Self = Self { index: 0, count: 1 };

    /// The length of the longest share of `len` elements. Shares start where vector loads may.
    pub fn share_len(len: usize, count: usize) -> usize {
        len.div_ceil(count).next_multiple_of(4)
    }

    /// Its share of `len` elements. The last members' may be shorter than the others, or empty.
    pub fn share(self, len: usize) -> Range<usize> {
        let each = Self::share_len(len, self.count);
        len.min(self.index * each)..len.min((self.index + 1) * each)
    }
}

/// What one device keeps of a sharded weight.
#[derive(Clone, Debug)]
pub struct Shard {
    /// Which of the weight's elements, in row-major order.
    pub elements: Range<usize>,
    /// A vector of them.
    pub values: Var,
}

/// What some code does with the weights that it asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// It is a step, which reads them in much the same order each time.
    Step,
    /// It reads them.
    Read,
    /// It may change them, in the same way in every process.
    Change,
}

/// Keeps the weights of a model's [blocks](crate::Block) in shards, and makes them whole while they are used.
pub trait Sharder: Any + Debug + Send + Sync {
    /// Those of this process. The first is the store's.
    fn devices(&self) -> &[Device];

    /// Takes over a block's `weights`, each of which has a copy on every device, and [releases](crate::flat::release)
    /// those. Returns the shards of each, by device.
    fn shard(&self, weights: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Shard>>>;

    /// Lends `job` a lease on the weights. It fails if changes to them cannot be kept.
    fn lend(self: Arc<Self>, access: Access, job: &mut dyn FnMut(Arc<dyn Lease>)) -> Result<()>;
}

/// The weights that one build of a model has asked for, and that no block has taken yet.
pub(super) struct Unclaimed {
    store: ParamStore,
    weights: Mutex<Vec<Requested>>,
}

struct Requested {
    name: String,
    tensor: Tensor,
    /// Whether one of our linear layers has asked for it since the latest block was made.
    is_recent_linear: bool,
}

impl Unclaimed {
    pub fn new(store: &ParamStore) -> Self {
        Self { store: store.clone(), weights: Mutex::default() }
    }

    pub fn add(&self, name: &str, tensor: &Tensor, is_linear: bool) {
        let mut weights = self.weights.lock();
        if weights.iter().all(|known| known.name != name) {
            let (name, tensor) = (name.into(), tensor.clone());
            weights.push(Requested { name, tensor, is_recent_linear: is_linear });
        }
    }

    /// Those with the `block`'s name in theirs. If there are none, a guess will do for linear layers, since our ops ask for
    /// their weights wherever they run.
    fn claim(&self, block: &str) -> Vec<Requested> {
        let mut weights = self.weights.lock();
        let part = format!(".{block}.");
        let is_named = |weight: &mut Requested| format!(".{}.", weight.name).contains(&part);
        let mut claimed: Vec<_> = weights.extract_if(.., is_named).collect();
        if claimed.is_empty() {
            claimed.extend(weights.extract_if(.., |weight| weight.is_recent_linear));
        }
        for weight in weights.iter_mut() {
            weight.is_recent_linear = false;
        }
        claimed
    }
}

/// If the model that is being built is sharded, shards the weights of the new block of this `name`, and returns them.
pub(crate) fn shard_block(name: &str) -> Result<Vec<Tensor>> {
    let Some(unclaimed) = Building::access(|building| building.unclaimed.clone()) else {
        return Ok(Vec::new());
    };
    let claimed = unclaimed.claim(name);
    unclaimed.store.shard(claimed.iter().map(|weight| weight.name.as_str()))?;
    Ok(claimed.into_iter().map(|weight| weight.tensor).collect())
}

impl ParamStore {
    /// Has `sharder` keep the weights of blocks, from the moment that each is built.
    pub fn with_sharder(self, sharder: Option<Arc<dyn Sharder>>) -> Self {
        Self { sharder, ..self }
    }

    /// What keeps the weights of its blocks, if they are sharded.
    pub fn sharder(&self) -> Option<&Arc<dyn Sharder>> {
        self.sharder.as_ref()
    }

    /// Runs `job` so that any sharded weights are whole where it uses them.
    pub fn leased<R>(&self, access: Access, job: impl FnOnce() -> R) -> Result<R> {
        let Some(sharder) = self.sharder.clone() else { return Ok(job()) };
        let (mut job, mut result) = (Some(job), None);
        sharder.lend(access, &mut |lease| {
            result = job.take().map(|job| lease::with_lease(lease, job))
        })?;
        Ok(result.expect("a sharder runs the job"))
    }

    /// This process's shards of the parameter or the constant of this `name`; none if it is whole.
    pub fn shards(&self, name: &str) -> Vec<Shard> {
        self.entries.lock().shards.get(name).cloned().unwrap_or_default()
    }

    /// Shards the parameters and constants of these `names`, unless an earlier replica has.
    fn shard<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        let Some(sharder) = &self.sharder else { return Ok(()) };
        let mut entries = self.entries.lock();
        let names: Vec<_> = names.filter(|&name| !entries.shards.contains_key(name)).collect();
        let mut weights = Vec::new();
        for name in &names {
            let copies = sharder.devices().iter().enumerate();
            let copies =
                copies.filter_map(|(copy, device)| entries.weight(name, copy, device).transpose());
            weights.push(copies.collect::<Result<_>>()?);
        }
        for (name, shards) in names.into_iter().zip(sharder.shard(weights)?) {
            if let Some(&position) = entries.positions.get(name) {
                entries.parameters[position].set_shards(shards.clone());
            }
            entries.shards.insert(name.into(), shards);
        }
        Ok(())
    }
}
