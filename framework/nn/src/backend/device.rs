//! Moving tensors between devices, and what the Trainer needs of a GPU besides its layers.

use candle_core::{DType, Device, Result, Tensor};

use super::cuda::{self, copy, gpu};
use super::flat::{Blend, blend_all};
use crate::runtime::context::Context;

/// How many CUDA devices this process can use: none without the `cuda` feature or a working driver.
pub fn cuda_count() -> usize {
    cuda::device_count()
}

/// A CUDA device whose work is in order whichever thread asks for it. It is the same at every call.
pub fn open_cuda(ordinal: usize) -> Result<Device> {
    cuda::open(ordinal)
}

/// The values of `tensor` on `device`. On the way to CUDA the host does not wait for them.
pub fn moved(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    match device {
        _ if tensor.device().same_device(device) => Ok(tensor.detach()),
        Device::Cuda(_) => gpu::bring(tensor, device),
        Device::Metal(_) => tensor.detach().to_device(&Device::Cpu)?.to_device(device),
        Device::Cpu => tensor.detach().to_device(device),
    }
}

/// Copies of `tensors` that later changes in place leave alone. Those in f32 on one CUDA device take
/// one launch together.
pub fn snapshots(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut copies = Vec::new();
    let mut blends = Vec::new();
    for tensor in tensors {
        if can_blend(tensor) {
            let copy = gpu::empty_like(tensor)?;
            blends.push(Blend::copy(tensor, &copy));
            copies.push(copy);
        } else if cuda::takes(tensor) {
            copies.push(copy::scaled(tensor, 1., tensor.dtype())?);
        } else {
            copies.push(tensor.detach().copy()?);
        }
    }
    blend_all(&blends)?;
    Ok(copies)
}

/// Whether a [`Blend`] of `tensor` is part of one launch.
pub fn can_blend(tensor: &Tensor) -> bool {
    cuda::takes(tensor) && tensor.dtype() == DType::F32 && tensor.is_contiguous()
}

/// Runs `f` without a wait for each bad label or id on CUDA. Its results are then NaN, and the caller
/// must [ask](cuda::readings::check_faults).
pub fn deferring_faults<R>(f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.kernels.defers_faults, true, f)
}

/// Runs `f` with f32 products on CUDA rounding their operands to TF32, in all threads of the process.
pub fn with_tf32<R>(f: impl FnOnce() -> R) -> R {
    let _restore = scopeguard::guard(cuda::set_tf32(true), |earlier| {
        cuda::set_tf32(earlier);
    });
    f()
}
