//! The memory behind tensors.

use candle_core::Tensor;

pub(crate) fn share_storage(a: &Tensor, b: &Tensor) -> bool {
    storage_address(a) == storage_address(b)
}

/// Identifies the storage behind `tensor`, for as long as that lives.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// Broadcast axes take no memory.
pub(crate) fn stored_bytes(tensor: &Tensor) -> usize {
    let stored = tensor.dims().iter().zip(tensor.stride()).filter(|(_, stride)| **stride > 0);
    stored.map(|(len, _)| len).product::<usize>() * tensor.dtype().size_in_bytes()
}
