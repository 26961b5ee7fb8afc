//! What the driver is asked for, and what it tells of a device.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only the driver reads the fields"))]

use candle_core::DType;

/// A source file in `kernels/`.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Source {
    Attention,
    Channels,
    Copy,
    Embedding,
    Labels,
    Pointwise,
    Rows,
    Update,
    Windows,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct KernelName {
    pub source: Source,
    pub name: &'static str,
    /// Of the activations.
    pub dtype: DType,
}

/// The blocks of a launch and the threads of a block, along x and y.
#[derive(Clone, Copy)]
pub(super) struct Grid {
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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Properties {
    pub multiprocessors: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
    /// Such as 90 for 9.0.
    pub compute_capability: usize,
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
