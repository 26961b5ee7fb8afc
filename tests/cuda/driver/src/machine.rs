//! The devices, their streams, and what has been counted.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use parking_lot::{Mutex, MutexGuard};

use crate::memory::{Memory, POISON};
use crate::order::{Clock, Operation, Stamp, Stream};

const DEFAULT_GPUS: [u8; 2] = [0, 1];
const DEFAULT_CAPACITY: usize = 64 << 30;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;
/// Lower handles have special meanings.
pub const FIRST_STREAM_HANDLE: usize = 16;

thread_local! {
    /// The device whose context is current.
    pub static CURRENT_DEVICE: Cell<Option<usize>> = const { Cell::new(None) };
    /// This thread's own stream on each device.
    static THREAD_STREAMS: RefCell<HashMap<usize, usize>> = RefCell::default();
}

/// Launches include products, fills and copies between device buffers.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Counts {
    pub launches: u64,
    pub uploads: u64,
    pub uploaded_bytes: u64,
    pub waits: u64,
    /// Of the device that had the most.
    pub peak_bytes: u64,
}

/// Page-locked host memory, which a device reads when it gets to the copy and not when that is asked for.
pub struct Pinned {
    pub bytes: Box<[u8]>,
    pub last_upload: Option<Stamp>,
}

/// A copy into pinned memory, whose bytes arrive only when the host has waited for it.
pub struct Download {
    pub stamp: Stamp,
    /// The pinned buffer's address, and the place in it.
    pub to: (usize, usize),
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Machine {
    /// By device, which of the machine's GPUs it is.
    pub gpus: Vec<u8>,
    /// By device.
    pub used_bytes: Vec<usize>,
    pub capacity: usize,
    pub memory: Memory,
    /// By address.
    pub pinned: BTreeMap<usize, Pinned>,
    pub downloads: Vec<Download>,
    pub streams: Vec<Stream>,
    /// What any thread has waited for.
    pub host: Clock,
    pub counts: Counts,
    /// Whether kernels and products are only counted, which is quick enough for a large model.
    pub is_dry_run: bool,
    trace: Option<File>,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| Machine::from_environment().into());
    MACHINE.lock()
}

pub fn current_device() -> usize {
    CURRENT_DEVICE.get().unwrap_or_else(|| fault!("this thread has no current context"))
}

impl Machine {
    fn from_environment() -> Self {
        let variable = |name| std::env::var(name).ok();
        let gpus: Vec<u8> = variable("CUDA_VISIBLE_DEVICES").map_or(DEFAULT_GPUS.into(), |list| {
            // As in CUDA, the list ends at its first invalid entry.
            list.split(',').map_while(|entry| entry.parse().ok()).collect()
        });
        let capacity = variable("STAND_IN_BYTES").map_or(DEFAULT_CAPACITY, |bytes| {
            bytes.parse().unwrap_or_else(|_| fault!("STAND_IN_BYTES is {bytes:?}, not a number"))
        });
        let trace = variable("STAND_IN_TRACE").map(|path| {
            File::create(&path).unwrap_or_else(|error| fault!("cannot create {path}: {error}"))
        });
        let is_dry_run = variable("STAND_IN_DRY_RUN").is_some();
        Self {
            used_bytes: vec![0; gpus.len()],
            gpus,
            capacity,
            is_dry_run,
            trace,
            ..Self::default()
        }
    }

    /// Returns the stream's index.
    pub fn new_stream(&mut self) -> usize {
        self.streams.push(Stream { device: current_device(), clock: Clock::default() });
        self.streams.len() - 1
    }

    pub fn stream_index(&mut self, handle: usize) -> usize {
        if handle == PER_THREAD_STREAM {
            return THREAD_STREAMS.with_borrow_mut(|own| {
                *own.entry(current_device()).or_insert_with(|| self.new_stream())
            });
        }
        match handle.checked_sub(FIRST_STREAM_HANDLE) {
            Some(index) if index < self.streams.len() => index,
            _ => fault!("stream {handle:#x} is the legacy stream, or does not exist"),
        }
    }

    pub fn enqueue(&mut self, stream: usize, name: &str) -> Operation {
        let index = self.stream_index(stream);
        self.streams[index].enqueue(index, &self.host, name)
    }

    /// [`Self::enqueue`] for work that counts as a launch.
    pub fn enqueue_counted(&mut self, stream: usize, name: &str) -> Operation {
        self.counts.launches += 1;
        self.enqueue(stream, name)
    }

    /// Unlike a copy, a kernel needs its stream's device to be the current one.
    pub fn launch(&mut self, stream: usize, name: &str) -> Operation {
        let operation = self.enqueue_counted(stream, name);
        if operation.device != current_device() {
            fault!("{name} is on a stream of another device than the current one")
        }
        operation
    }

    /// The host waits until all that `clock` knows of is over.
    pub fn wait_for(&mut self, clock: &Clock) {
        self.counts.waits += 1;
        self.note("wait", "");
        self.host.join(clock);
        for Download { to: (buffer, offset), bytes, .. } in
            self.downloads.extract_if(.., |one| self.host.is_after(one.stamp))
        {
            let Some(pinned) = self.pinned.get_mut(&buffer) else {
                fault!("a pinned buffer was freed during a download")
            };
            pinned.bytes[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
    }

    pub fn is_traced(&self) -> bool {
        self.trace.is_some()
    }

    pub fn note(&mut self, name: &str, details: &str) {
        if let Some(trace) = &mut self.trace {
            let line = format!("{name} {details}\n");
            trace.write_all(line.as_bytes()).unwrap_or_else(|error| fault!("the trace: {error}"));
        }
    }

    /// `None` if the device is full.
    pub fn allocate(&mut self, len: usize, stream: usize) -> Option<u64> {
        let operation = self.enqueue(stream, "an allocation");
        let used = &mut self.used_bytes[operation.device];
        *used = used.checked_add(len).filter(|&total| total <= self.capacity)?;
        self.counts.peak_bytes = self.counts.peak_bytes.max(*used as u64);
        // Zeros take no memory until they are touched.
        let fresh = if self.is_dry_run { 0 } else { POISON };
        Some(self.memory.allocate(vec![fresh; len], &operation))
    }

    pub fn free(&mut self, address: u64, stream: usize) {
        let operation = self.enqueue(stream, "a release");
        self.used_bytes[operation.device] -= self.memory.free(address, &operation);
    }
}

/// Prints the counts when the process ends.
#[used]
#[unsafe(link_section = ".fini_array")]
static REPORT: extern "C" fn() = {
    extern "C" fn report() {
        let Counts { launches, uploads, waits, peak_bytes, .. } = machine().counts;
        eprintln!("peak bytes {peak_bytes}");
        eprintln!("launches {launches} uploads {uploads} waits {waits}");
    }
    report
};
