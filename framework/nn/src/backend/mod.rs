//! Arithmetic and memory on each device. Nothing here knows of ops, or records a history.

mod axis;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod device;
pub(crate) mod flat;
pub(crate) mod formats;
pub(crate) mod host;
pub(crate) mod rows;

use std::cell::RefCell;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, DType, Device, InplaceOp1, Layout, Result, Storage, Tensor, Var, bail,
};
use half::bf16;

use self::cpu::{Element, elementwise, strided};
use self::host::with_strided;

/// Whether this crate's kernels take a tensor of this device and type.
pub(crate) fn has_kernels(x: &Tensor) -> bool {
    cpu::has_kernels(x.device()) || cuda::takes(x)
}

/// The values of `x`, contiguous and in `dtype`. They are copied only if they are not.
pub(crate) fn dense(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if cuda::takes(x) && dtype != DType::F64 {
        return cuda::copy::dense(x, dtype);
    }
    let x = x.detach();
    match (x.dtype(), dtype) {
        (DType::F32, DType::BF16) if x.device().is_cpu() => converted::<f32, bf16>(&x),
        (DType::BF16, DType::F32) if x.device().is_cpu() => converted::<bf16, f32>(&x),
        _ => contiguous(&x.to_dtype(dtype)?),
    }
}

/// Candle converts one element at a time, on one thread.
fn converted<From: Element, To: Element<Sum = From::Sum>>(x: &Tensor) -> Result<Tensor> {
    let values = host::with_slice::<From, _>(x, elementwise::convert::<To>)?;
    Tensor::from_vec(values, x.shape(), &Device::Cpu)
}

/// `tensor.contiguous()`, by our own kernel where there is no history to keep.
pub(crate) fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_contiguous() || tensor.track_op() {
        tensor.contiguous()
    } else if cuda::takes(tensor) {
        cuda::copy::dense(tensor, tensor.dtype())
    } else {
        copy(tensor)
    }
}

/// The values of `tensor`, contiguous and in memory of their own.
pub fn copy(tensor: &Tensor) -> Result<Tensor> {
    let (has_kernel, shape) = (tensor.device().is_cpu(), tensor.shape());
    match tensor.dtype() {
        DType::F32 if has_kernel => {
            Tensor::from_vec(with_strided(tensor, strided::to_vec::<f32>)?, shape, &Device::Cpu)
        }
        DType::F64 if has_kernel => {
            Tensor::from_vec(with_strided(tensor, strided::to_vec::<f64>)?, shape, &Device::Cpu)
        }
        _ => tensor.detach().force_contiguous(),
    }
}

/// A variable with a [`copy`] of these `values`. `Var::from_tensor` would touch all of its new memory on one thread.
pub(crate) fn variable(values: &Tensor) -> Result<Var> {
    if !values.device().is_cpu() {
        return Var::from_tensor(&values.detach());
    }
    let storage = into_storage(copy(values)?)?;
    Var::from_tensor(&Tensor::from_storage(storage, values.shape(), BackpropOp::none(), true))
}

/// The dtype in which `dtype` is summed.
pub(crate) fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// `x` in the dtype in which it is summed.
pub(crate) fn widen(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(widened(x.dtype()))
}

/// The memory of a tensor that covers all of it. Neither the tensor nor a view of it may be used afterwards.
pub(crate) fn into_storage(tensor: Tensor) -> Result<Storage> {
    match tensor.device() {
        Device::Cpu => host::take_storage(&tensor).map(Storage::Cpu),
        Device::Cuda(_) => cuda::gpu::into_storage(tensor),
        Device::Metal(_) => tensor.storage_and_layout().0.try_clone(tensor.layout()),
    }
}

/// Gives `tensor`, and all its views, other `storage` on its device. Returns what it had.
pub(crate) fn replace_storage(tensor: &Tensor, storage: Storage) -> Result<Storage> {
    let swap = Swap(RefCell::new(storage));
    tensor.inplace_op1(&swap)?;
    Ok(swap.0.into_inner())
}

/// Candle lends storage only to an op.
struct Swap(RefCell<Storage>);

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "swap_storage"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        let Storage::Cpu(own) = &mut *self.0.borrow_mut() else { bail!("it is not on the CPU") };
        std::mem::swap(own, storage);
        Ok(())
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        let Storage::Cuda(own) = &mut *self.0.borrow_mut() else { bail!("it is not on CUDA") };
        std::mem::swap(own, storage);
        Ok(())
    }
}
