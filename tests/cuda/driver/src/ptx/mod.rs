//! An interpreter of PTX that runs each instruction for a whole warp at a time.

mod arithmetic;
mod block;
mod collective;
mod instruction;
mod kernel;
mod shared;
mod spaces;
mod traffic;
mod value;
mod warp;

pub use block::{Launch, run, sample};
pub use kernel::Kernel;
