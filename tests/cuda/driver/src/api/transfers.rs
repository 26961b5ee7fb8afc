//! Allocating, filling and copying.

use super::{ERROR_OUT_OF_MEMORY, Out};
use crate::machine::{Download, Machine, Pinned, machine};
use crate::memory::{Access, POISON};
use crate::order::Stamp;

/// The page-locked buffer that `address` lies in.
fn pinned_at(machine: &mut Machine, address: usize) -> Option<&mut Pinned> {
    let (start, pinned) = machine.pinned.range_mut(..=address).next_back()?;
    (address < start + pinned.bytes.len()).then_some(pinned)
}

/// The host refills a pinned buffer between two uploads, so it must know that the first is over.
fn note_pinned_upload(machine: &mut Machine, address: usize, upload: Stamp) {
    let earlier = pinned_at(machine, address).and_then(|pinned| pinned.last_upload.replace(upload));
    if earlier.is_some_and(|earlier| !machine.host.is_after(earlier)) {
        fault!("a pinned buffer is used again while its last upload may be under way")
    }
}

fn copy_between_buffers(to: u64, from: u64, from_device: Option<usize>, len: usize, stream: usize) {
    let mut machine = machine();
    let operation = machine.enqueue_counted(stream, "a copy");
    machine.note("a copy", &format!("bytes={}", 2 * len));
    let from_device = from_device.unwrap_or(operation.device);
    let bytes = machine.memory.bytes_on(from_device, from, len, Access::Read, &operation).to_vec();
    machine.memory.bytes(to, len, Access::Write, &operation).copy_from_slice(&bytes);
}

export! {
    fn cuMemAllocAsync(address: Out<u64>, len: usize, stream: usize) {
        let Some(allocated) = machine().allocate(len, stream) else { return ERROR_OUT_OF_MEMORY };
        address.write(allocated);
    }

    fn cuMemFreeAsync(address: u64, stream: usize) {
        machine().free(address, stream);
    }

    fn cuMemAlloc_v2() {
        fault!("only stream-ordered allocation is known")
    }

    fn cuMemFree_v2() {
        fault!("only stream-ordered allocation is known")
    }

    fn cuMemHostAlloc(address: Out<*mut u8>, len: usize, _flags: u32) {
        let mut bytes = vec![POISON; len].into_boxed_slice();
        let start = *address.write(bytes.as_mut_ptr());
        machine().pinned.insert(start.addr(), Pinned { bytes, last_upload: None });
    }

    fn cuMemFreeHost(address: usize) {
        if machine().pinned.remove(&address).is_none() {
            fault!("{address:#x} is freed, but is no pinned buffer")
        }
    }

    fn cuMemsetD8Async(address: u64, value: u8, len: usize, stream: usize) {
        let mut machine = machine();
        let operation = machine.launch(stream, "a fill");
        machine.note("a fill", &format!("bytes={len}"));
        machine.memory.bytes(address, len, Access::Write, &operation).fill(value);
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: usize) {
        let mut machine = machine();
        machine.counts.uploads += 1;
        machine.counts.uploaded_bytes += len as u64;
        machine.note("upload", &len.to_string());
        let operation = machine.enqueue(stream, "an upload");
        note_pinned_upload(&mut machine, from.addr(), operation.stamp);
        let to = machine.memory.bytes(to, len, Access::Write, &operation);
        // SAFETY: the caller has `len` bytes there, and device memory is apart from its own.
        unsafe { to.as_mut_ptr().copy_from_nonoverlapping(from, len) };
    }

    /// A download into pageable memory returns only when it is over.
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: usize) {
        let mut machine = machine();
        let operation = machine.enqueue(stream, "a download");
        if let Some(pinned) = pinned_at(&mut machine, to.addr()) {
            let buffer = pinned.bytes.as_ptr().addr();
            let bytes = machine.memory.bytes(from, len, Access::Read, &operation).to_vec();
            machine.downloads.push(Download { stamp: operation.stamp, to: (buffer, to.addr() - buffer), bytes });
            return 0;
        }
        let from = machine.memory.bytes(from, len, Access::Read, &operation);
        // SAFETY: the caller has room for `len` bytes there, and device memory is apart from its own.
        unsafe { to.copy_from_nonoverlapping(from.as_ptr(), len) };
        machine.wait_for(&operation.clock);
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        copy_between_buffers(to, from, None, len, stream);
    }

    fn cuMemcpyPeerAsync(
        to: u64,
        _to_context: usize,
        from: u64,
        from_context: usize,
        len: usize,
        stream: usize,
    ) {
        copy_between_buffers(to, from, Some(from_context - 1), len, stream);
    }
}
