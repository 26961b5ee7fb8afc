//! The graph of a forward pass: Candle's ops, and ours among them.
//!
//! Candle's ops keep their operands alive, and so would a custom op. Ours are therefore [`Node`]s,
//! which refer to each other directly and keep only what their backward rule reads.

mod gradient;
mod link;
mod node;
mod read;
mod record;
mod record_cuda;
mod trace;
mod walk;

pub(crate) use gradient::Gradient;
pub(crate) use link::{CANDLE_GRADIENT, attach_copies, revive};
pub(crate) use node::{Edge, Inputs, Origin, Rule, Seed, Sink, UserOp};
#[cfg(test)]
pub(crate) use read::PRETEND_UNREADABLE;
pub(crate) use read::{edge_of, op_of, require_readable};
pub(crate) use record::{
    Operands, Recording, is_rounded, needs_gradient, operand, record, record_rule, relay,
    takes_gradient,
};
pub(crate) use record_cuda::{CudaBackward, CudaCall, add_to_part};
pub(crate) use trace::{TRACED, leads_to_variable, traced};
pub(crate) use walk::{Graph, Port, operands_of};
