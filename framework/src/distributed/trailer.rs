//! A short message from each process, sent at the end of a bucket of gradients.
//!
//! That spares it a round trip of its own. Each process has a slot of floats, which the others leave
//! at zero, so the sum holds everyone's. A float carries three bytes, as a whole number that it
//! represents exactly.

use super::Instances;
use crate::Result;

const BYTES_PER_FLOAT: usize = 3;
const FIRST_CAPACITY: usize = 512;

/// Longer messages, such as large confusion matrices, always travel on their own.
const MAX_CAPACITY: usize = 16 << 10;

pub(super) struct Trailer {
    /// The bytes that fit in a slot. It grows on all processes alike, since all see the same lengths.
    capacity: usize,
}

impl Trailer {
    pub fn new() -> Self {
        Self { capacity: FIRST_CAPACITY }
    }

    /// A slot starts with the length of its message.
    fn slot_len(&self) -> usize {
        1 + self.capacity.div_ceil(BYTES_PER_FLOAT)
    }

    /// The floats that it adds to a bucket.
    pub fn len(&self, instances: &Instances) -> usize {
        self.slot_len() * instances.count()
    }

    pub fn append(&self, message: &[u8], instances: &Instances, values: &mut Vec<f32>) {
        let start = values.len() + instances.rank() * self.slot_len();
        values.resize(values.len() + self.len(instances), 0.);
        values[start] = message.len().min(MAX_CAPACITY + 1) as f32;
        if message.len() <= self.capacity {
            let floats = &mut values[start + 1..];
            for (float, bytes) in floats.iter_mut().zip(message.chunks(BYTES_PER_FLOAT)) {
                let mut number = [0; 4];
                number[..bytes.len()].copy_from_slice(bytes);
                *float = u32::from_le_bytes(number) as f32;
            }
        }
    }

    /// Everyone's message, from the summed slots or, if one did not fit, by sending `own` again.
    pub fn read(
        &mut self,
        slots: &[f32],
        own: &[u8],
        instances: &Instances,
    ) -> Result<Vec<Vec<u8>>> {
        let slots = slots.chunks(self.slot_len());
        let longest = slots.clone().map(|slot| slot[0] as usize).max().unwrap_or(0);
        if longest <= self.capacity {
            return Ok(slots.map(message_in).collect());
        }
        if longest <= MAX_CAPACITY {
            self.capacity = longest.next_power_of_two();
        }
        instances.gather_bytes(own)
    }
}

fn message_in(slot: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &float in &slot[1..] {
        bytes.extend_from_slice(&(float as u32).to_le_bytes()[..BYTES_PER_FLOAT]);
    }
    bytes.truncate(slot[0] as usize);
    bytes
}
