//! An interpreter of PTX that runs each instruction for a whole warp at a time.

mod arithmetic;
mod block;
mod collective;
mod instruction;
mod kernel;
mod shared;
mod spaces;
mod value;
mod warp;

pub use block::{Launch, run};
pub use kernel::Kernel;

/// What a block can ask for on an H100.
pub const MAX_SHARED_BYTES: usize = 227 << 10;
