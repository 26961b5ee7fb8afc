//! Device memory. An address is the number of an allocation and an offset into it, so the host cannot
//! read through one, and an access that strays from its allocation never lands in another.

use crate::order::{Operation, Stamp};

const OFFSET_BITS: u32 = 36;
/// Lower numbers are the null pointer and the [windows](window) of a kernel.
const FIRST_NUMBER: usize = 16;
/// A NaN in every float format, and an absurd index.
pub const POISON: u8 = 0xff;

/// The address at which the allocation or the window of this `number` starts.
pub const fn window(number: usize) -> u64 {
    (number as u64) << OFFSET_BITS
}

pub fn number_of(address: u64) -> usize {
    (address >> OFFSET_BITS) as usize
}

pub fn offset_of(address: u64) -> usize {
    (address % window(1)) as usize
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

struct Allocation {
    bytes: Vec<u8>,
    device: usize,
    /// Allocating counts as writing.
    written: Stamp,
    /// The latest read on each stream since then.
    reads: Vec<Stamp>,
}

#[derive(Default)]
pub struct Memory {
    /// Numbers are never reused, so a freed address stays invalid.
    allocations: Vec<Option<Box<Allocation>>>,
}

impl Memory {
    pub fn allocate(&mut self, bytes: Vec<u8>, by: &Operation) -> u64 {
        let allocation = Allocation { bytes, device: by.device, written: by.stamp, reads: vec![] };
        self.allocations.push(Some(Box::new(allocation)));
        window(FIRST_NUMBER + self.allocations.len() - 1)
    }

    /// Returns the number of bytes.
    pub fn free(&mut self, address: u64, by: &Operation) -> usize {
        if offset_of(address) != 0 {
            fault!("{address:#x} is freed, but no allocation starts there")
        }
        let len = self.checked(address, Access::Write, by, by.device).bytes.len();
        self.allocations[number_of(address) - FIRST_NUMBER] = None;
        len
    }

    /// The size of the allocation that `address` is in, if it is in one.
    pub fn size_at(&self, address: u64) -> Option<usize> {
        let allocation = self.allocations.get(number_of(address).checked_sub(FIRST_NUMBER)?)?;
        Some(allocation.as_ref()?.bytes.len())
    }

    /// `len` bytes on the device of the operation.
    #[inline]
    pub fn bytes(&mut self, address: u64, len: usize, access: Access, by: &Operation) -> &mut [u8] {
        self.bytes_on(by.device, address, len, access, by)
    }

    /// `len` bytes that must be on `device`.
    #[inline]
    pub fn bytes_on(
        &mut self,
        device: usize,
        address: u64,
        len: usize,
        access: Access,
        by: &Operation,
    ) -> &mut [u8] {
        if len == 0 {
            return &mut [];
        }
        let bytes = &mut self.checked(address, access, by, device).bytes;
        let size = bytes.len();
        let offset = offset_of(address);
        match bytes.get_mut(offset..offset + len) {
            Some(bytes) => bytes,
            None => fault!("{} is out of bounds: {len} bytes at {offset} of {size}", by.name),
        }
    }

    #[inline]
    fn checked(
        &mut self,
        address: u64,
        access: Access,
        by: &Operation,
        device: usize,
    ) -> &mut Allocation {
        let index = number_of(address).wrapping_sub(FIRST_NUMBER);
        let Some(Some(allocation)) = self.allocations.get_mut(index) else {
            fault!("{} is out of bounds: {address:#x} is freed, or was never allocated", by.name)
        };
        let is_checked = allocation.written == by.stamp
            || (access == Access::Read && allocation.reads.last() == Some(&by.stamp));
        if !is_checked {
            allocation.admit(access, by, device);
        }
        allocation
    }
}

impl Allocation {
    #[cold]
    fn admit(&mut self, access: Access, by: &Operation, device: usize) {
        let name = &by.name;
        if self.device != device {
            fault!("{name} on device {device} uses memory of another device, {}", self.device)
        }
        if !by.clock.is_after(self.written) {
            fault!("{name} uses a buffer on a stream that is not ordered after its writer")
        }
        if access == Access::Read {
            self.reads.retain(|read| read.stream != by.stamp.stream);
            self.reads.push(by.stamp);
            return;
        }
        if !self.reads.drain(..).all(|read| by.clock.is_after(read)) {
            fault!("{name} changes a buffer on a stream that is not ordered after its reader")
        }
        self.written = by.stamp;
    }
}
