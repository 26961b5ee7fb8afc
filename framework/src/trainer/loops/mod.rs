//! The loops: fitting, evaluating, searching for a learning rate or a batch size, and a loop of the user's own.

mod batch_size;
mod evaluate;
mod fit;
mod lr_find;
mod start;
mod update;
mod votes;
mod wrapped;

pub use batch_size::{BatchFit, BatchSearch};
pub use lr_find::{LrCurve, LrFind};
pub(super) use start::{evaluate, evaluation_loaders, fit};
pub use wrapped::Wrapped;
