//! Contiguous buffers, with one interface on every device. On CUDA no call waits for the device unless it says so,
//! and a call with many buffers takes few launches.

use std::ops::Range;

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, InplaceOp2, Layout, Result, Storage, Tensor, bail};

use super::cpu::{self, unfilled, update};
use super::cuda::{self, gpu};
use super::{device, host};
use crate::runtime::storage::RELEASED;

pub use super::cuda::update::Blend;

/// A buffer that holds anything.
pub fn empty(len: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let storage = match (device, dtype) {
        (Device::Cuda(_), _) => return gpu::empty(len, dtype, device),
        (Device::Cpu, DType::F32) => CpuStorage::F32(unfilled(len)),
        (Device::Cpu, DType::BF16) => CpuStorage::BF16(unfilled(len)),
        _ => return Tensor::zeros(len, dtype, device),
    };
    Ok(Tensor::from_storage(Storage::Cpu(storage), len, BackpropOp::none(), false))
}

/// Some `elements` of a contiguous tensor, in its memory and without its history.
pub fn view(tensor: &Tensor, elements: Range<usize>) -> Result<Tensor> {
    tensor.detach().flatten_all()?.narrow(0, elements.start, elements.len())
}

/// Copies the bytes of each first tensor into the second, which is on its device, until one of them ends.
pub fn copy_all(pairs: &[(Tensor, Tensor)]) -> Result<()> {
    let mut blends = Vec::new();
    for (from, to) in pairs {
        let len = from.elem_count().min(to.elem_count());
        match to.device() {
            _ if len == 0 => {}
            Device::Cpu => to.inplace_op2(from, &CopyBytes)?,
            _ if from.dtype() == DType::F32 && to.dtype() == DType::F32 => {
                blends.push(Blend::copy(&view(from, 0..len)?, &view(to, 0..len)?))
            }
            _ => gpu::copy_bytes(from, to)?,
        }
    }
    blend_all(&blends)
}

struct CopyBytes;

/// The bytes of a contiguous tensor in a `CpuStorage`, by one of bytemuck's casts.
macro_rules! bytes_of {
    ($storage:expr, $layout:expr, $cast:ident, $($borrow:tt)+) => {{
        let first = $layout.start_offset();
        let elements = first..first + $layout.shape().elem_count();
        match $storage {
            CpuStorage::U8(values) => $($borrow)+ values[elements],
            CpuStorage::BF16(values) => bytemuck::$cast($($borrow)+ values[elements]),
            CpuStorage::F16(values) => bytemuck::$cast($($borrow)+ values[elements]),
            CpuStorage::F32(values) => bytemuck::$cast($($borrow)+ values[elements]),
            CpuStorage::F64(values) => bytemuck::$cast($($borrow)+ values[elements]),
            _ => bail!("only floats and bytes can be copied into a buffer"),
        }
    }};
}

impl InplaceOp2 for CopyBytes {
    fn name(&self) -> &'static str {
        "copy_bytes"
    }

    fn cpu_fwd(
        &self,
        to: &mut CpuStorage,
        to_layout: &Layout,
        from: &CpuStorage,
        from_layout: &Layout,
    ) -> Result<()> {
        let to: &mut [u8] = bytes_of!(to, to_layout, cast_slice_mut, &mut);
        let from: &[u8] = bytes_of!(from, from_layout, cast_slice, &);
        let len = to.len().min(from.len());
        to[..len].copy_from_slice(&from[..len]);
        Ok(())
    }
}

/// Makes all the `blends` of f32 tensors. Each is on one device, and its two tensors do not share their storage.
pub fn blend_all(blends: &[Blend]) -> Result<()> {
    for together in blends.chunk_by(|one, next| one.sum.device().same_device(next.sum.device())) {
        match together[0].sum.device() {
            device if cuda::has_kernels(device) => cuda::update::blend_all(together)?,
            device if cpu::has_kernels(device) => together.iter().try_for_each(blend_on_host)?,
            _ => together.iter().try_for_each(blend_with_ops)?,
        }
    }
    Ok(())
}

fn blend_on_host(Blend { sum, kept, term, share }: &Blend) -> Result<()> {
    let term = term.as_ref().map(host::elements::<f32>).transpose()?;
    host::with_slices_mut(&[sum], |mut sums| {
        if *kept == 0. {
            sums[0].fill(0.);
        } else if *kept != 1. {
            update::sum_and_scale(sums[0], &[], *kept);
        }
        if let Some(term) = term {
            update::add_scaled(sums[0], &term, *share);
        }
    })
}

fn blend_with_ops(Blend { sum, kept, term, share }: &Blend) -> Result<()> {
    if sum.elem_count() == 0 {
        return Ok(());
    }
    let sum = sum.detach().flatten_all()?;
    let mut blended = if *kept == 0. { sum.zeros_like()? } else { (&sum * *kept)? };
    if let Some(term) = term {
        blended = (blended + (term.detach().flatten_all()? * *share)?)?;
    }
    sum.slice_set(&blended, 0, 0)
}

/// The Euclidean norm of a gradient.
#[derive(Clone, Debug)]
pub enum Norm {
    /// The host has it.
    Known(f64),
    /// A GPU has it, and holds its optimizers back while it is not finite.
    OnCuda(cuda::update::Norm),
}

impl Norm {
    /// As a buffer of one f32 on the `device` of its gradient.
    pub fn to_buffer(&self, device: &Device) -> Result<Tensor> {
        match self {
            Self::Known(norm) => Tensor::new(&[*norm as f32], device),
            Self::OnCuda(norm) => norm.on_device.reshape(1),
        }
    }

    /// `None` if the host has it.
    pub fn on_cuda(&self) -> Option<&cuda::update::Norm> {
        match self {
            Self::Known(_) => None,
            Self::OnCuda(norm) => Some(norm),
        }
    }
}

/// [`blend_all`] on one `device`, which also finds the norm of all the sums. That is NaN if an `earlier` one is.
pub fn blend_and_measure(
    blends: &[Blend],
    earlier: Option<&Norm>,
    device: &Device,
) -> Result<Norm> {
    if cuda::has_kernels(device) {
        let earlier = earlier.and_then(Norm::on_cuda);
        return cuda::update::blend_and_measure(blends, earlier, device).map(Norm::OnCuda);
    }
    blend_all(blends)?;
    let mut squares = Tensor::zeros((), DType::F32, device)?;
    for Blend { sum, .. } in blends.iter().filter(|blend| blend.sum.elem_count() > 0) {
        squares = (squares + sum.sqr()?.sum_all()?)?;
    }
    // Only one number comes back, since each makes the host wait for the device.
    Ok(Norm::Known(f64::from(squares.to_scalar::<f32>()?).sqrt()))
}

/// A limit on a gradient, with PyTorch's formulas.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// It is scaled down to this norm.
    Norm(f64),
    /// Its elements are clamped to this size.
    Value(f64),
}

impl Limit {
    /// What a gradient of this `norm` is multiplied by.
    pub fn scale(self, norm: f64) -> f64 {
        match self {
            Self::Norm(limit) => (limit / (norm + 1e-6)).min(1.),
            Self::Value(_) => 1.,
        }
    }

    /// Limits, in place, the `buffers` on one device that are part of a gradient of this `norm`.
    pub(crate) fn apply(self, buffers: &[Tensor], norm: &Norm) -> Result<()> {
        match (norm, self) {
            (Norm::OnCuda(norm), Self::Norm(limit)) => {
                cuda::update::clip(buffers, norm, limit, false)
            }
            (Norm::OnCuda(norm), Self::Value(limit)) => {
                cuda::update::clip(buffers, norm, limit, true)
            }
            (Norm::Known(norm), Self::Norm(_)) => {
                let scaled = |buffer| Blend::scale(buffer, self.scale(*norm));
                blend_all(&Vec::from_iter(buffers.iter().map(scaled)))
            }
            (Norm::Known(_), Self::Value(limit)) => buffers.iter().try_for_each(|buffer| {
                if buffer.elem_count() == 0 {
                    return Ok(());
                }
                let buffer = buffer.flatten_all()?;
                let limit = Tensor::new(limit as f32, buffer.device())?;
                let clamped = buffer.broadcast_maximum(&limit.neg()?)?.broadcast_minimum(&limit)?;
                buffer.slice_set(&clamped, 0, 0)
            }),
        }
    }
}

/// The values of an f32 `buffer` from [`empty`], of which no view may be used afterwards. It waits for a GPU.
pub fn into_host(buffer: Tensor) -> Result<Vec<f32>> {
    match buffer.device() {
        Device::Cuda(_) => gpu::download(&buffer),
        Device::Cpu => match host::take_storage(&buffer)? {
            CpuStorage::F32(values) => Ok(values),
            _ => bail!("a buffer of {:?} is not of f32", buffer.dtype()),
        },
        Device::Metal(_) => buffer.to_vec1(),
    }
}

/// Undoes [`into_host`].
pub fn from_host(values: Vec<f32>, device: &Device) -> Result<Tensor> {
    let len = values.len();
    device::moved(&Tensor::from_vec(values, len, &Device::Cpu)?, device)
}

/// Frees the memory of a `tensor` and its views. Until it is [allocated](allocate) again, every op on its values fails.
pub fn release(tensor: &Tensor) -> Result<()> {
    let nothing = match tensor.device() {
        Device::Cpu => Storage::Cpu(CpuStorage::F4(Vec::new())),
        Device::Cuda(_) => gpu::nothing(tensor.device())?,
        Device::Metal(_) => {
            bail!("weights can be sharded on the CPU and on CUDA, but not on Metal")
        }
    };
    debug_assert_eq!(nothing.dtype(), RELEASED);
    super::replace_storage(tensor, nothing).map(drop)
}

/// Gives a contiguous `tensor` new memory, which holds anything.
pub fn allocate(tensor: &Tensor) -> Result<()> {
    let fresh = empty(tensor.elem_count(), tensor.dtype(), tensor.device())?;
    super::replace_storage(tensor, super::into_storage(fresh)?).map(drop)
}

/// What the members of a group do with a buffer of f32 each, which has a row for each member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exchange {
    /// Each gives its own row, and gets all.
    AllGather,
    /// Each gives all rows, and gets the sum of its own. The terms are added in the order of the members.
    ReduceScatter,
    /// The second and then the first, so that each gets the same sum of all rows.
    AllReduce,
}
