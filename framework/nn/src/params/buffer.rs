//! State that is saved with a model but not trained.

use candle_core::{Result, Shape, Tensor, Var};
use candle_nn::{Init, VarBuilder};

use super::request::Request;

/// How the replicas of a model hold a buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferKind {
    /// One for all of them.
    Shared,
    /// One for all of them, which only a norm of ours moves.
    Statistic,
    /// One for each.
    PerReplica,
}

/// Gets a *buffer* from `vb`: state that is saved with the model but not trained, such as running
/// statistics. Read it with [`snapshot`], and change it with `set`.
///
/// All replicas share it. If steps change it, they do so in the order of the data: on one device they run one
/// after another, and on several the run is refused.
pub fn buffer(vb: &VarBuilder, shape: impl Into<Shape>, name: &str, init: Init) -> Result<Var> {
    buffer_of_kind(BufferKind::Shared, vb, shape, name, init)
}

/// A [`buffer`] of which each replica has its own, such as a queue of its past batches. The model then depends on
/// the number of replicas. Hooks, evaluation and exports have the first replica's.
pub fn replica_buffer(
    vb: &VarBuilder,
    shape: impl Into<Shape>,
    name: &str,
    init: Init,
) -> Result<Var> {
    buffer_of_kind(BufferKind::PerReplica, vb, shape, name, init)
}

pub(crate) fn buffer_of_kind(
    kind: BufferKind,
    vb: &VarBuilder,
    shape: impl Into<Shape>,
    name: &str,
    init: Init,
) -> Result<Var> {
    let tensor = Request::Buffer(kind).make(|| vb.get_with_hints(shape, name, init))?;
    Var::from_tensor(&tensor)
}

/// The present values of a [`buffer`], as a constant that a later `set` leaves alone.
///
/// `detach()` is not enough for state that a step reads and then sets, such as a recurrent layer's
/// carried state: it shares the buffer's memory, and the backward pass would read the new values.
pub fn snapshot(buffer: &Var) -> Result<Tensor> {
    buffer.detach().copy()
}
