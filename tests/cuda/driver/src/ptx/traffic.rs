//! Estimating the bytes that a launch moves, from a few of its blocks.

use std::collections::{HashMap, HashSet};

use crate::memory::{Access, Memory, number_of};

/// What a device's memory moves at a time.
const SECTOR_BYTES: usize = 32;

/// What the sampled blocks have read and written. Their writes go nowhere.
#[derive(Default)]
pub struct Traffic {
    /// Of the current block, each with whether it was written.
    sectors: HashSet<(u64, bool)>,
    /// By buffer and by whether they were written, the bytes of all blocks so far, and the buffer's size.
    totals: HashMap<(usize, bool), [usize; 2]>,
    blocks: usize,
    pub scratch: [u8; 16],
}

impl Traffic {
    pub fn note(&mut self, address: u64, access: Access, memory: &Memory) {
        let is_write = access == Access::Write;
        if self.sectors.insert((address / SECTOR_BYTES as u64, is_write)) {
            let size = memory.size_at(address).unwrap_or(0);
            self.totals.entry((number_of(address), is_write)).or_insert([0, size])[0] +=
                SECTOR_BYTES;
        }
    }

    pub fn start_block(&mut self) {
        self.sectors.clear();
        self.blocks += 1;
    }

    /// For a launch of so many `blocks`, whose arguments point to buffers of `given` bytes.
    ///
    /// What several blocks use is taken to stay in the cache, so no buffer counts for more than its size. Where each block has a
    /// tensor of its own, the sampled buffers stand for all that were given.
    pub fn bytes(&self, blocks: usize, given: usize) -> usize {
        let sizes: HashMap<_, _> =
            self.totals.iter().map(|((buffer, _), [_, size])| (buffer, size)).collect();
        let share = sizes.into_values().sum::<usize>() as f64 / given.max(1) as f64;
        let of_buffer = |&[sampled, size]: &[usize; 2]| {
            (sampled * blocks / self.blocks).min((size as f64 / share.min(1.)) as usize)
        };
        self.totals.values().map(of_buffer).sum()
    }
}
