//! Devices, contexts and memory pools. The handle of a device's context or pool is its number plus one.

use std::ffi::c_char;

use super::{ERROR_INVALID_DEVICE, ERROR_NO_DEVICE, ERROR_NOT_FOUND, ERROR_OUT_OF_MEMORY, Out};
use crate::machine::{CURRENT_DEVICE, Counts, current_device, machine};
use crate::model::MODEL;

/// By `CUdevice_attribute`.
fn attribute(number: i32) -> i32 {
    const CLOCK_RATE: i32 = 13;
    const MULTIPROCESSOR_COUNT: i32 = 16;
    const COMPUTE_CAPABILITY_MAJOR: i32 = 75;
    const COMPUTE_CAPABILITY_MINOR: i32 = 76;
    const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;
    const MEMORY_POOLS_SUPPORTED: i32 = 115;
    match number {
        CLOCK_RATE => MODEL.clock_khz,
        MULTIPROCESSOR_COUNT => MODEL.multiprocessors,
        COMPUTE_CAPABILITY_MAJOR => MODEL.capability / 10,
        COMPUTE_CAPABILITY_MINOR => MODEL.capability % 10,
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => MODEL.shared_bytes as i32,
        MEMORY_POOLS_SUPPORTED => std::env::var_os("STAND_IN_WITHOUT_POOLS").is_none().into(),
        _ => fault!("device attribute {number} is unknown"),
    }
}

const POOL_RELEASE_THRESHOLD: i32 = 4;
const POOL_USED_MEMORY: i32 = 7;
const POOL_PEAK_USED_MEMORY: i32 = 8;

export! {
    fn cuInit(_flags: u32) {
        if machine().used_bytes.is_empty() {
            return ERROR_NO_DEVICE;
        }
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.write(machine().used_bytes.len() as i32);
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        if ordinal as usize >= machine().used_bytes.len() {
            return ERROR_INVALID_DEVICE;
        }
        device.write(ordinal);
    }

    fn cuDeviceGetAttribute(value: Out<i32>, number: i32, _device: i32) {
        value.write(attribute(number));
    }

    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        uuid.write([machine().gpus[device as usize]; 16]);
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) {
        can.write(i32::from(device != peer));
    }

    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        context.write(device as usize + 1);
    }

    fn cuDevicePrimaryCtxRelease_v2(_device: i32) {}

    fn cuCtxDestroy_v2(_context: usize) {
        fault!("only primary contexts are known")
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        context.write(CURRENT_DEVICE.get().map_or(0, |device| device + 1));
    }

    fn cuCtxSetCurrent(context: usize) {
        CURRENT_DEVICE.set(context.checked_sub(1));
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let machine = machine();
        free.write(machine.capacity - machine.used_bytes[current_device()]);
        total.write(machine.capacity);
    }

    fn cuDeviceGetDefaultMemPool(pool: Out<usize>, device: i32) {
        pool.write(device as usize + 1);
    }

    fn cuMemPoolSetAttribute(_pool: usize, number: i32, _value: &u64) {
        if number != POOL_RELEASE_THRESHOLD {
            fault!("pool attribute {number} is unknown")
        }
    }

    fn cuMemPoolGetAttribute(pool: usize, number: i32, value: Out<u64>) {
        let machine = machine();
        value.write(match number {
            POOL_USED_MEMORY => machine.used_bytes[pool - 1] as u64,
            POOL_PEAK_USED_MEMORY => machine.counts.peak_bytes,
            _ => fault!("pool attribute {number} is unknown"),
        });
    }

    /// It only makes copies faster. Kernels are still kept to their own device, as most machines need.
    fn cuMemPoolSetAccess(_pool: usize, _descriptions: usize, _count: usize) {}

    fn cuGetErrorString(error: i32, text: Out<*const c_char>) {
        let message = match error {
            ERROR_OUT_OF_MEMORY => c"out of memory",
            ERROR_NO_DEVICE => c"no CUDA-capable device is detected",
            ERROR_INVALID_DEVICE => c"invalid device ordinal",
            ERROR_NOT_FOUND => c"named symbol not found",
            _ => fault!("error {error} is unknown"),
        };
        text.write(message.as_ptr());
    }

    /// For tests: the counts so far. The peak starts anew from what is allocated now.
    fn standInTakeCounts(counts: Out<Counts>) {
        let mut machine = machine();
        counts.write(machine.counts);
        let peak_bytes = machine.used_bytes.iter().copied().max().unwrap_or(0) as u64;
        machine.counts.peak_bytes = peak_bytes;
    }

    /// For tests: gives each device room for this many `bytes`, and returns what it had.
    fn standInSwapCapacity(bytes: &mut usize) {
        std::mem::swap(&mut machine().capacity, bytes);
    }
}
