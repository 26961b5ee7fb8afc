use rand::RngCore;

use crate::nn::Rng;

/// A random order of `0..len` that takes no memory: a Feistel network, applied again until its
/// result is in range. Saved positions rely on it, so it must never change.
#[derive(Clone, Debug)]
pub(super) struct Permutation {
    len: u64,
    half_bits: u32,
    keys: [u64; 8],
}

impl Permutation {
    pub fn new(len: usize, mut rng: Rng) -> Self {
        let bits = usize::BITS - len.saturating_sub(1).leading_zeros();
        // A network on very few bits favours some orders.
        Self {
            len: len as u64,
            half_bits: bits.div_ceil(2).max(4),
            keys: std::array::from_fn(|_| rng.next_u64()),
        }
    }

    pub fn get(&self, position: usize) -> usize {
        assert!((position as u64) < self.len);
        let mask = (1 << self.half_bits) - 1;
        let mut value = position as u64;
        loop {
            let (mut left, mut right) = (value >> self.half_bits, value & mask);
            for key in self.keys {
                let mixed = (right ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
                (left, right) = (right, left ^ (mixed >> (64 - self.half_bits)));
            }
            value = left << self.half_bits | right;
            if value < self.len {
                return value as usize;
            }
        }
    }
}
