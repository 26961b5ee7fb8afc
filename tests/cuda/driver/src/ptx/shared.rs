//! A block's shared memory, which notices when two threads use it with no barrier between them.

use super::value::LANES;
use crate::memory::{Access, POISON};

/// The bytes that share one history.
const GRAIN: usize = 2;
const MAX_WARPS: usize = 32;

/// An access, by the numbers of barriers that its block and its warp had passed.
#[derive(Clone, Copy, Default)]
struct Touch {
    block_epoch: u32,
    warp_epoch: u32,
    thread: u16,
    /// Whether other threads of its warp have read the same in the same epochs.
    is_shared_in_warp: bool,
    /// Whether other warps have read the same since the block's last barrier.
    is_shared_in_block: bool,
}

#[derive(Clone, Copy, Default)]
struct History {
    write: Touch,
    read: Touch,
}

pub struct Shared {
    bytes: Vec<u8>,
    histories: Vec<History>,
    block_epoch: u32,
    warp_epochs: [u32; MAX_WARPS],
}

pub enum Misuse {
    OutOfBounds,
    MissingBarrier,
}

impl Shared {
    pub fn new(len: usize) -> Self {
        Self {
            bytes: vec![POISON; len],
            histories: vec![History::default(); len.div_ceil(GRAIN)],
            block_epoch: 0,
            warp_epochs: [0; MAX_WARPS],
        }
    }

    pub fn start_block(&mut self) {
        self.bytes.fill(POISON);
        self.pass_barrier();
    }

    pub fn pass_barrier(&mut self) {
        self.block_epoch += 1;
    }

    pub fn pass_warp_barrier(&mut self, warp: usize) {
        self.warp_epochs[warp] += 1;
    }

    #[inline]
    pub fn bytes(
        &mut self,
        offset: usize,
        len: usize,
        access: Access,
        thread: usize,
    ) -> Result<&mut [u8], Misuse> {
        let bytes = self.bytes.get_mut(offset..offset + len).ok_or(Misuse::OutOfBounds)?;
        let now = Touch {
            block_epoch: self.block_epoch,
            warp_epoch: self.warp_epochs[thread / LANES],
            thread: thread as u16,
            ..Touch::default()
        };
        // Single bytes are not followed, since neighbouring threads may write the two of a grain.
        for history in &mut self.histories[offset.div_ceil(GRAIN)..(offset + len) / GRAIN] {
            let History { write, read } = *history;
            if write.is_concurrent(now) || (access == Access::Write && read.is_concurrent(now)) {
                return Err(Misuse::MissingBarrier);
            }
            match access {
                Access::Write => history.write = now,
                Access::Read => history.read = read.joined_by(now),
            }
        }
        Ok(bytes)
    }
}

impl Touch {
    fn is_by_other_warp(self, now: Self) -> bool {
        self.is_shared_in_block || self.thread / LANES as u16 != now.thread / LANES as u16
    }

    fn is_by_other_lane(self, now: Self) -> bool {
        self.warp_epoch == now.warp_epoch && (self.is_shared_in_warp || self.thread != now.thread)
    }

    /// Whether another thread made it, and no barrier has ordered it before `now`.
    fn is_concurrent(self, now: Self) -> bool {
        self.block_epoch == now.block_epoch
            && (self.is_by_other_warp(now) || self.is_by_other_lane(now))
    }

    /// This read and the one `now`, as one.
    fn joined_by(self, now: Self) -> Self {
        let is_recent = self.block_epoch == now.block_epoch;
        Self {
            is_shared_in_warp: is_recent && self.is_by_other_lane(now),
            is_shared_in_block: is_recent && self.is_by_other_warp(now),
            ..now
        }
    }
}
