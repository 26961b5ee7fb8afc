//! What a step runs in: the thread's context, the pool of threads, and the process with its memory.

pub(crate) mod context;
mod isa;
mod local;
pub mod memory;
pub(crate) mod parallel;
pub(crate) mod precision;
pub(crate) mod process;
mod random;
mod rounding;
pub(crate) mod storage;

pub(crate) use isa::Isa;
pub(crate) use local::with_field;
pub use random::Rng;
pub use rounding::{GradientSizes, Half, Precision, Rounding};
