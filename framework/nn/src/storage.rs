//! Telling which tensors are views of the same memory.

use candle_core::Tensor;

pub(crate) fn share_storage(a: &Tensor, b: &Tensor) -> bool {
    storage_address(a) == storage_address(b)
}

/// Identifies the storage behind `tensor`, for as long as that lives.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}
