//! Arithmetic on CUDA tensors, by kernels of our own and by cuBLAS. Nothing here records a history.
//!
//! Each file launches the kernels of the same name in `kernels/`. Results are fresh and contiguous,
//! and so must the operands be unless a function says otherwise.

pub(crate) mod attention;
pub(crate) mod channels;
pub(crate) mod conv;
pub(crate) mod copy;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
pub(crate) mod embedding;
pub(crate) mod gpu;
pub(crate) mod labels;
mod launch;
pub(crate) mod pointwise;
pub(crate) mod pooling;
pub(crate) mod product;
pub(crate) mod readings;
pub(crate) mod rows;
pub(crate) mod update;
mod work;

use candle_core::{DType, Device, Tensor};
pub(crate) use driver::{device_count, open, set_tf32};

use crate::context::BACKEND;

/// Whether layers on `device` run these kernels.
#[inline(always)]
pub(crate) fn drives(device: &Device) -> bool {
    cfg!(feature = "cuda") && device.is_cuda() && !BACKEND.get().composed
}

/// Whether there are kernels for a tensor of this device and type.
#[inline(always)]
pub(crate) fn serves(tensor: &Tensor) -> bool {
    drives(tensor.device()) && matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16)
}
