//! Launching kernels on CUDA tensors, and the arithmetic that is no op's own: copies, sums, products and updates.
//!
//! Results are fresh and contiguous, and so must the operands be unless a function says otherwise.

mod columns;
pub(crate) mod copy;
#[cfg_attr(not(feature = "cuda"), path = "no_driver.rs")]
mod driver;
pub(crate) mod gpu;
mod indices;
mod launch;
#[cfg_attr(not(feature = "cuda"), path = "no_nccl.rs")]
pub(crate) mod nccl;
pub(crate) mod product;
pub(crate) mod readings;
mod resizing;
pub(crate) mod update;
mod work;

use candle_core::{DType, Device, Tensor};

use crate::runtime::context::Context;

pub(crate) use columns::{Columns, bias_gradient, column_sums};
pub(crate) use driver::{device_count, open, set_tf32};
pub(crate) use gpu::{Gpu, empty, empty_like};
pub(crate) use indices::Indices;
pub(crate) use launch::{
    ABSENT, Argument, Arguments, Struct, WARP, pack_len, ptx, rows_and_cols, source,
};
pub(crate) use resizing::Resizing;
pub(crate) use work::{Grid, Source};

/// Whether `device` is a CUDA device on which ops run their kernels, and not their composed forms.
#[inline(always)]
pub fn has_kernels(device: &Device) -> bool {
    cfg!(feature = "cuda") && device.is_cuda() && !Context::kernels().is_composed
}

/// Whether the CUDA kernels take a tensor of this device and type.
#[inline(always)]
pub fn takes(tensor: &Tensor) -> bool {
    has_kernels(tensor.device()) && matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16)
}
