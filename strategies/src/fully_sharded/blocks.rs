//! The shards of each block's weights, and gathering and releasing those.

use std::collections::{BTreeSet, HashMap};

use candle_lightning::Result;
use candle_lightning::candle::{Tensor, Var};
use candle_lightning::nn::device::moved;
use candle_lightning::nn::flat;
use candle_lightning::nn::sharding::Shard;
use candle_lightning::strategy::{Bucket, Group, Pending};

/// Blocks by their numbers, which are the same in every process.
pub(super) type BlockSet = BTreeSet<usize>;

/// A block is whole on all devices of a process, or on none.
pub(super) struct Blocks {
    group: Group,
    all: Vec<Block>,
    by_storage: HashMap<usize, usize>,
    /// Gathers that only other processes have a use for. They cannot be called off.
    unwanted: Vec<Pending>,
}

struct Block {
    weights: Vec<Weight>,
    buckets: Vec<Bucket>,
    presence: Presence,
}

struct Weight {
    /// The model's tensor on each device.
    copies: Vec<Tensor>,
    shards: Vec<Shard>,
}

enum Presence {
    Released,
    /// An exchange for each bucket.
    Arriving(Vec<Pending>),
    Whole {
        may_have_changed: bool,
    },
}

impl Blocks {
    pub fn new(group: Group) -> Self {
        Self { group, all: Vec::new(), by_storage: HashMap::new(), unwanted: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Shards one more block, whose `weights` have a copy on each device.
    pub fn add(&mut self, weights: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Shard>>> {
        if weights.is_empty() {
            return Ok(Vec::new());
        }
        let mut sharded = Vec::new();
        for copies in weights {
            let mut shards = Vec::new();
            for (local, copy) in copies.iter().enumerate() {
                let elements = self.group.member(local).share(copy.elem_count());
                let values = flat::empty(elements.len(), copy.dtype(), copy.device())?;
                shards.push(Shard { elements, values: Var::from_tensor(&values)? });
                self.by_storage.insert(flat::storage_address(copy), self.all.len());
            }
            sharded.push(Weight { copies, shards });
        }
        let buckets =
            Bucket::of_shares(sharded.iter().map(|one| &one.copies[0]).enumerate(), &self.group);
        let block = Block { weights: sharded, buckets, presence: Presence::Released };
        block.copy_into_shards(|_| true)?;
        block.release()?;
        let shards = block.weights.iter().map(|weight| weight.shards.clone()).collect();
        self.all.push(block);
        Ok(shards)
    }

    /// Those that have any of these `tensors` among their weights.
    pub fn owners_of(&self, tensors: &[&Tensor]) -> BlockSet {
        let owner = |tensor: &&Tensor| self.by_storage.get(&flat::storage_address(tensor)).copied();
        tensors.iter().filter_map(owner).collect()
    }

    /// Those of the `wanted` that are neither whole nor on their way.
    pub fn missing(&self, wanted: &BlockSet) -> BlockSet {
        let is_missing = |&number: &usize| matches!(self.all[number].presence, Presence::Released);
        wanted.iter().copied().filter(is_missing).collect()
    }

    /// Has the shards take over what is done to these whole blocks, until they are released.
    pub fn note_changes(&mut self, blocks: &BlockSet) {
        for &number in blocks {
            self.all[number].presence = Presence::Whole { may_have_changed: true };
        }
    }

    /// Brings the shards up to date, and lets go of the blocks that are not `wanted`.
    pub fn keep_only(&mut self, wanted: &BlockSet) -> Result<()> {
        for (number, block) in self.all.iter_mut().enumerate() {
            if let Presence::Whole { may_have_changed: true } = block.presence {
                block.copy_into_shards(Tensor::is_variable)?;
            }
            if wanted.contains(&number) {
                continue;
            }
            match std::mem::replace(&mut block.presence, Presence::Released) {
                Presence::Released => {}
                Presence::Arriving(exchanges) => self.unwanted.extend(exchanges),
                Presence::Whole { .. } => block.release()?,
            }
        }
        Ok(())
    }

    /// Takes part in gathering a block, and keeps the result if it `is_wanted` here.
    pub fn start_gathering(&mut self, number: usize, is_wanted: bool) -> Result<()> {
        let block = &mut self.all[number];
        let mut exchanges = Vec::new();
        for bucket in &block.buckets {
            exchanges.push(bucket.start_gathering(&self.group, |local, piece| {
                let Shard { elements, values } = &block.weights[piece.position].shards[local];
                let start = piece.elements.start - elements.start;
                Ok(flat::view(values, start..start + piece.elements.len())?)
            })?);
        }
        match block.presence {
            Presence::Released if is_wanted => block.presence = Presence::Arriving(exchanges),
            _ => self.unwanted.extend(exchanges),
        }
        Ok(())
    }

    /// Waits for those of the `blocks` that are on their way, and gives the model their weights.
    pub fn finish_gathering(&mut self, blocks: &BlockSet) -> Result<()> {
        for &number in blocks {
            let Block { weights, buckets, presence } = &mut self.all[number];
            let Presence::Arriving(exchanges) = presence else { continue };
            weights.iter().flat_map(|weight| &weight.copies).try_for_each(flat::allocate)?;
            for (bucket, exchange) in buckets.iter().zip(exchanges.drain(..)) {
                bucket.finish_gathering(exchange, |local, position| {
                    &weights[position].copies[local]
                })?;
            }
            *presence = Presence::Whole { may_have_changed: false };
        }
        Ok(())
    }

    /// Sees through the gathers that this process has no use for, which frees their buffers.
    pub fn finish_unwanted(&mut self) -> Result<()> {
        self.unwanted.drain(..).try_for_each(|exchange| exchange.finish().map(drop))
    }
}

impl Block {
    /// For the weights that are wanted. Constructors and hooks reach only the copy on the first device.
    fn copy_into_shards(&self, is_wanted: impl Fn(&Tensor) -> bool) -> Result<()> {
        let mut pairs = Vec::new();
        for Weight { copies, shards } in self.weights.iter().filter(|one| is_wanted(&one.copies[0]))
        {
            for Shard { elements, values } in shards {
                let share = moved(&flat::view(&copies[0], elements.clone())?, values.device())?;
                pairs.push((share, values.detach()));
            }
        }
        Ok(flat::copy_all(&pairs)?)
    }

    fn release(&self) -> Result<()> {
        Ok(self.weights.iter().flat_map(|weight| &weight.copies).try_for_each(flat::release)?)
    }
}
