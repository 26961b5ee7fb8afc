//! The loops: fitting, evaluating, searching for a learning rate, and a loop of the user's own.

mod evaluate;
mod fit;
mod lr_find;
mod start;
mod update;
mod votes;
mod wrapped;

pub use lr_find::{LrCurve, LrFind};
pub(super) use start::{evaluate, evaluation_loaders, fit};
pub use wrapped::Wrapped;
