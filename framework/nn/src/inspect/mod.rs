//! Reading a step's graph for what went wrong in it, and for what it cost.

pub(crate) mod audit;
pub(crate) mod costs;
pub(crate) mod names;
pub(crate) mod replay;
pub(crate) mod traps;
