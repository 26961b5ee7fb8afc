//! The memory behind tensors.

use candle_core::{DType, Tensor};

/// The type of the empty storage that a released weight has. Candle has no op for it, so a use of that weight is an error,
/// where an empty storage of the weight's own type would be read out of bounds.
pub(crate) const RELEASED: DType = DType::F4;

pub(crate) fn share_storage(a: &Tensor, b: &Tensor) -> bool {
    storage_address(a) == storage_address(b)
}

/// Identifies the storage behind `tensor` and its views, for as long as one of them lives.
pub fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// Broadcast axes take no memory.
pub(crate) fn stored_bytes(tensor: &Tensor) -> usize {
    let stored = tensor.dims().iter().zip(tensor.stride()).filter(|(_, stride)| **stride > 0);
    stored.map(|(len, _)| len).product::<usize>() * tensor.dtype().size_in_bytes()
}
