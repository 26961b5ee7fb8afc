//! The replicas of `Wrapped::infer`, each with buffers of its own to carry state from call to call.

use candle_core::Var;

use crate::Result;
use crate::nn::ParamStore;
use crate::nn::internal::{BufferKind, Replicated};
use crate::strategy::{OwnTensor, Seating};

/// Each starts from the model's buffers as they are now, and the first goes on with those.
pub fn seat_predictors(store: &ParamStore, replicas: usize) -> Result<Seating> {
    let buffers = [BufferKind::Shared, BufferKind::PerReplica]
        .map(|kind| Replicated(store).buffers_of_kind(0, kind))
        .concat();
    let copy = |(_, buffer): &(String, Var)| {
        Ok(OwnTensor { own: Var::from_tensor(&buffer.detach())?, in_module: buffer.clone() })
    };
    let mut own_tensors = vec![Vec::new()];
    for _ in 1..replicas {
        own_tensors.push(buffers.iter().map(copy).collect::<Result<_>>()?);
    }
    Ok(Seating { modules: 1, own_tensors })
}
