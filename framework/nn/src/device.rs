//! Opening a GPU, and moving tensors to it.

// What rustdoc hides is what the Trainer needs of a GPU besides its layers.

use candle_core::{DType, Device, Result, Tensor};

use crate::context::with_backend;
#[doc(hidden)]
pub use crate::cuda::copy::scale_pixels;
#[doc(hidden)]
pub use crate::cuda::gpu::MemoryUse;
use crate::cuda::gpu::{self, Gpu};
#[doc(hidden)]
pub use crate::cuda::labels::top_k_hits;
#[doc(hidden)]
pub use crate::cuda::readings::{Reading, check_faults};
#[doc(hidden)]
pub use crate::cuda::update::{Blend, FusedRule, Norm, Trained, blend_all, optimize};
use crate::cuda::{self, copy};
use crate::rounding::Half;

/// How many CUDA devices this process can use: none without the `cuda` feature or a working driver.
pub fn cuda_count() -> usize {
    cuda::device_count()
}

/// A CUDA device whose work is in order whichever thread asks for it. It is the same at every call.
pub fn open_cuda(ordinal: usize) -> Result<Device> {
    cuda::open(ordinal)
}

/// Whether this crate's CUDA kernels take a tensor of this device and type.
#[doc(hidden)]
pub fn has_kernels(tensor: &Tensor) -> bool {
    cuda::serves(tensor)
}

/// Whether layers on `device` run this crate's CUDA kernels.
#[doc(hidden)]
pub fn drives(device: &Device) -> bool {
    cuda::drives(device)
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
#[doc(hidden)]
pub fn snapshots(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut copies = Vec::new();
    let mut blends = Vec::new();
    for tensor in tensors {
        if can_blend(tensor) {
            let copy = gpu::empty_like(tensor)?;
            blends.push(Blend::copy(tensor, &copy));
            copies.push(copy);
        } else if cuda::serves(tensor) {
            copies.push(copy::scaled(tensor, 1., tensor.dtype())?);
        } else {
            copies.push(tensor.detach().copy()?);
        }
    }
    blend_all(&blends)?;
    Ok(copies)
}

/// Whether `tensor` can be part of a [`Blend`].
#[doc(hidden)]
pub fn can_blend(tensor: &Tensor) -> bool {
    cuda::serves(tensor) && tensor.dtype() == DType::F32 && tensor.is_contiguous()
}

/// Runs `f` without a wait for each bad label or id on CUDA. Its results are then NaN, and the caller
/// must [ask](check_faults).
#[doc(hidden)]
pub fn deferring_faults<R>(f: impl FnOnce() -> R) -> R {
    with_backend(|backend| &mut backend.defers_faults, true, f)
}

/// Runs `f` with f32 products on CUDA rounding their operands to TF32, in all threads of the process.
#[doc(hidden)]
pub fn with_tf32<R>(f: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            cuda::set_tf32(self.0);
        }
    }
    let _restore = Restore(cuda::set_tf32(true));
    f()
}

/// Of a CUDA device.
#[doc(hidden)]
pub fn memory(device: &Device) -> Result<MemoryUse> {
    Gpu::of(device)?.memory()
}

/// Such as 90 for a CUDA device of capability 9.0.
#[doc(hidden)]
pub fn compute_capability(device: &Device) -> Result<usize> {
    Ok(Gpu::of(device)?.properties().compute_capability)
}

/// The floating-point operations that this crate's products have asked of a CUDA device so far.
#[doc(hidden)]
pub fn operations(device: &Device) -> Result<u64> {
    Ok(Gpu::of(device)?.operations())
}

/// What a product's operands are rounded to.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub enum Arithmetic {
    /// Nothing.
    F32,
    /// Ten bits of mantissa.
    Tf32,
    /// 16 bits.
    Half(Half),
}

/// The most operations per second of dense products on a CUDA device, if its kind is known.
#[doc(hidden)]
pub fn peak_operations(device: &Device, arithmetic: Arithmetic) -> Result<Option<f64>> {
    let properties = Gpu::of(device)?.properties();
    // For each multiprocessor and clock, from NVIDIA's white papers on the V100, A100 and H100. Cards of
    // other capabilities differ among themselves.
    let [f32, tf32, half] = match properties.compute_capability {
        70 => [128, 128, 1024],
        80 => [128, 1024, 2048],
        90 => [256, 2048, 4096],
        _ => return Ok(None),
    };
    let per_clock = match arithmetic {
        Arithmetic::F32 => f32,
        Arithmetic::Tf32 => tf32,
        Arithmetic::Half(_) => half,
    };
    Ok(Some((per_clock * properties.multiprocessors) as f64 * properties.clock_hz))
}
