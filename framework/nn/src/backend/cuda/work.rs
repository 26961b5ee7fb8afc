//! What the driver is asked for, and what it tells of a device.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only the driver reads the fields"))]

use candle_core::DType;

/// A `.cu` file, compiled once for each type of activations.
pub(crate) struct Source {
    pub name: &'static str,
    pub f32: &'static str,
    pub f16: &'static str,
    pub bf16: &'static str,
}

impl Source {
    pub(super) fn ptx(&self, dtype: DType) -> &'static str {
        match dtype {
            DType::F16 => self.f16,
            DType::BF16 => self.bf16,
            _ => self.f32,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct KernelName {
    pub source: &'static Source,
    pub name: &'static str,
    /// Of the activations.
    pub dtype: DType,
}

/// The blocks of a launch and the threads of a block, along x and y.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: [usize; 2],
    pub threads: [usize; 2],
    /// The same for every launch of a kernel.
    pub shared_bytes: usize,
}

/// A stack of row-major matrices, or of their transposes. Distances are in elements.
pub(super) struct Matrices {
    pub address: u64,
    pub dtype: DType,
    pub is_transposed: bool,
    /// Between the rows as they are stored.
    pub leading: usize,
    pub batch_stride: usize,
}

/// `result = left · right`, or `+=` if it `adds`, with sums in f32.
pub(super) struct Product {
    pub left: Matrices,
    pub right: Matrices,
    pub result: Matrices,
    pub batch: usize,
    pub rows: usize,
    pub terms: usize,
    pub cols: usize,
    pub adds: bool,
}

/// Of a device.
#[derive(Clone, Copy, Debug)]
pub struct Properties {
    /// How many it has.
    pub multiprocessors: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
    /// Such as 90 for 9.0.
    pub compute_capability: usize,
    /// Of its multiprocessors, at most.
    pub clock_hz: f64,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MemoryUse {
    /// What this process's tensors take now.
    pub allocated: usize,
    /// The most that they have taken.
    pub peak: usize,
    /// What the device has.
    pub total: usize,
}

/// Where on a device some work is queued.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Main,
    /// Exchanges with other devices go on beside the main stream's work.
    Exchanges,
}
