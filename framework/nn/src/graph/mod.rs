//! The graph of a forward pass: Candle's ops, and ours among them.
//!
//! Candle's ops keep their operands alive, and so would a custom op. Ours are therefore [`Node`]s,
//! which refer to each other directly and keep only what their backward rule reads.

mod gradient;
mod link;
mod node;
mod part;
mod read;
mod record;
mod trace;
mod walk;

pub(crate) use gradient::{Gradient, WriteBytes};
pub(crate) use link::CANDLE_GRADIENT;
pub(crate) use node::{Edge, Incoming, Inputs, Origin, Rule, Seed, Sink, UserOp, WriteRows};
pub(crate) use part::Part;
pub(crate) use read::{edge_of, op_of, require_readable};
pub(crate) use record::{edges_of, needs_gradient, operand, record, revive, takes_gradient};
pub(crate) use trace::{TRACED, leads_to_variable, traced};
pub(crate) use walk::{Graph, Port, operands_of};
