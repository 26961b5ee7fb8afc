//! All the memory that a block's threads can reach.

use super::instruction::{LOCAL, MODULE_DATA, PARAMETERS, SHARED};
use super::shared::{Misuse, Shared};
use super::traffic::Traffic;
use crate::memory::{Access, Memory, number_of, offset_of};
use crate::order::Operation;

pub struct Spaces<'a> {
    pub global: &'a mut Memory,
    pub shared: Shared,
    /// By thread.
    pub local: Vec<Vec<u8>>,
    pub parameters: Vec<u8>,
    pub data: Vec<u8>,
    pub operation: &'a Operation,
    /// By thread, its copies that have not been waited for.
    pub copies: Vec<Vec<AsyncCopy>>,
    /// If the launch is only sampled.
    pub traffic: Option<&'a mut Traffic>,
}

/// Bytes on their way into shared memory.
pub struct AsyncCopy {
    pub to: u64,
    pub bytes: Vec<u8>,
}

impl Spaces<'_> {
    /// The `len` bytes at a generic address, which must be a multiple of `len`.
    #[inline]
    pub fn bytes(&mut self, address: u64, len: usize, access: Access, thread: usize) -> &mut [u8] {
        let name = &self.operation.name;
        let offset = offset_of(address);
        // The length is a power of two, and a division here would double the time of every access.
        if offset & (len - 1) != 0 {
            fault!("{name} makes a misaligned access: {len} bytes at {offset}")
        }
        let space = match (number_of(address), access) {
            (SHARED, _) => match self.shared.bytes(offset, len, access, thread) {
                Ok(bytes) => return bytes,
                Err(Misuse::OutOfBounds) => &mut [][..],
                Err(Misuse::MissingBarrier) => {
                    fault!(
                        "{name} has a missing barrier: thread {thread} races for shared byte {offset}"
                    )
                }
            },
            (LOCAL, _) => &mut self.local[thread],
            (PARAMETERS, Access::Read) => &mut self.parameters,
            (MODULE_DATA, Access::Read) => &mut self.data,
            _ => {
                if let Some(traffic) = &mut self.traffic {
                    traffic.note(address, access, self.global);
                    if access == Access::Write {
                        return &mut traffic.scratch[..len];
                    }
                }
                return self.global.bytes(address, len, access, self.operation);
            }
        };
        match space.get_mut(offset..offset + len) {
            Some(bytes) => bytes,
            None => {
                fault!("{name} is out of bounds of its own memory: {len} bytes at {address:#x}")
            }
        }
    }
}

/// The little-endian number in 1, 2, 4 or 8 `bytes`.
#[inline]
pub fn read_number(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)),
    }
}

#[inline]
pub fn write_number(bytes: &mut [u8], number: u64) {
    for (byte, value) in bytes.iter_mut().zip(number.to_le_bytes()) {
        *byte = value;
    }
}
