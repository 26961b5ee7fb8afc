//! Access to a tensor's elements: as a slice on the CPU, and in the type in which they are summed.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;

use candle_core::{
    CpuStorage, DType, Device, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail,
};
use parking_lot::{MappedRwLockReadGuard, RwLockReadGuard};

use crate::context::{Fingerprint, Scope};
use crate::cuda;
use crate::kernels::strided::{self, Strided};
use crate::survey::{self, Claim};

/// A tensor's elements in row-major order, without its history.
#[derive(Clone)]
pub(crate) struct Data<T> {
    tensor: Tensor,
    /// Lets a survey see how long the memory is kept.
    _claim: Claim,
    /// Lets a step that is being checked notice a change in place before the backward pass.
    _fingerprint: Option<Arc<Fingerprint>>,
    element: PhantomData<T>,
}

impl<T: WithDType> Data<T> {
    /// Shares the storage of a contiguous tensor, and copies a strided one.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        check_on_host::<T>(tensor)?;
        let tensor = contiguous(&tensor.detach())?;
        Ok(Self {
            _claim: survey::claim_tensor(&tensor),
            _fingerprint: Scope::read(|scope| {
                scope.observer.as_ref().filter(|_| scope.is_grad_enabled)?.watch(&tensor)
            }),
            tensor,
            element: PhantomData,
        })
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub fn optional(tensor: Option<&&Tensor>) -> Result<Option<Self>> {
        tensor.map(|tensor| Self::of(tensor)).transpose()
    }

    pub fn read(&self) -> MappedRwLockReadGuard<'_, [T]> {
        let (storage, layout) = self.tensor.storage_and_layout();
        RwLockReadGuard::map(storage, |storage| {
            let Storage::Cpu(storage) = storage else { unreachable!("`of` checked the device") };
            let all = T::cpu_storage_as_slice(storage).expect("`of` checked the dtype");
            match layout.shape().elem_count() {
                0 => &all[..0],
                len => &all[layout.start_offset()..][..len],
            }
        })
    }
}

fn check_on_host<T: WithDType>(tensor: &Tensor) -> Result<()> {
    if tensor.dtype() != T::DTYPE || !tensor.device().is_cpu() {
        bail!(
            "expected {:?} on the CPU, got {:?} on {:?}",
            T::DTYPE,
            tensor.dtype(),
            tensor.device()
        )
    }
    Ok(())
}

/// Lends `f` the elements of a CPU tensor where they lie.
pub(crate) fn with_strided<T: WithDType, R>(
    tensor: &Tensor,
    f: impl FnOnce(Strided<T>) -> R,
) -> Result<R> {
    check_on_host::<T>(tensor)?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!("the device was checked") };
    let data = T::cpu_storage_as_slice(storage)?.get(layout.start_offset()..).unwrap_or_default();
    Ok(f(Strided { data, dims: layout.dims(), strides: layout.stride() }))
}

/// `tensor.contiguous()`, by our own kernel where there is no history to keep.
pub(crate) fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    let needs_copy = !tensor.is_contiguous() && !tensor.track_op();
    if needs_copy && cuda::serves(tensor) {
        return cuda::copy::dense(tensor, tensor.dtype());
    }
    let has_kernel = needs_copy && tensor.device().is_cpu();
    let shape = tensor.shape();
    match tensor.dtype() {
        DType::F32 if has_kernel => {
            Tensor::from_vec(with_strided(tensor, strided::to_vec::<f32>)?, shape, &Device::Cpu)
        }
        DType::F64 if has_kernel => {
            Tensor::from_vec(with_strided(tensor, strided::to_vec::<f64>)?, shape, &Device::Cpu)
        }
        _ => tensor.contiguous(),
    }
}

/// Lends `f` the elements of a CPU tensor in row-major order, copying only a strided one.
pub fn with_slice<T: WithDType, R>(tensor: &Tensor, f: impl FnOnce(&[T]) -> R) -> Result<R> {
    Ok(f(&Data::of(tensor)?.read()))
}

/// Write-locks all `tensors`, which must be distinct, contiguous, f32 and on the CPU, and lends
/// their elements to `f`. Any `Tensor` method called on them meanwhile would block.
pub fn with_slices_mut<R>(tensors: &[&Tensor], f: impl FnOnce(Vec<&mut [f32]>) -> R) -> Result<R> {
    let mut f = Some(f);
    let mut result = None;
    lock_next(tensors, Vec::with_capacity(tensors.len()), &mut |slices| {
        let f = f.take().expect("the innermost lock calls back once");
        result = Some(f(slices));
    })?;
    Ok(result.expect("the innermost lock calls back"))
}

type UseSlices<'a> = &'a mut dyn FnMut(Vec<&mut [f32]>);

/// Locks `tensors` one inside the other, and then calls `f` with the `locked` slices and theirs.
/// Candle lends storage only to a callback, so holding many locks takes one frame for each.
fn lock_next(tensors: &[&Tensor], locked: Vec<&mut [f32]>, f: UseSlices) -> Result<()> {
    const MIN_FREE_STACK: usize = 256 << 10;
    const NEW_STACK: usize = 16 << 20;
    let Some((first, rest)) = tensors.split_first() else {
        f(locked);
        return Ok(());
    };
    let lock = Lock { rest, locked: Cell::new(locked), f: Cell::new(Some(f)) };
    stacker::maybe_grow(MIN_FREE_STACK, NEW_STACK, || first.inplace_op1(&lock))
}

/// An op that changes nothing, and goes on with [`lock_next`] while Candle holds its tensor's lock.
struct Lock<'a, 'b, 'c> {
    rest: &'a [&'a Tensor],
    locked: Cell<Vec<&'b mut [f32]>>,
    f: Cell<Option<UseSlices<'c>>>,
}

impl InplaceOp1 for Lock<'_, '_, '_> {
    fn name(&self) -> &'static str {
        "with_slices_mut"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let (CpuStorage::F32(values), Some((start, end))) = (storage, layout.contiguous_offsets())
        else {
            bail!("only contiguous f32 tensors can be updated in place")
        };
        let f = self.f.take().expect("the op is applied once");
        let mut locked = self.locked.take();
        locked.push(&mut values[start..end]);
        lock_next(self.rest, locked, f)
    }
}

/// The elements of a short vector, such as one with a value per channel.
pub(crate) fn to_f64(vector: &Tensor) -> Result<Vec<f64>> {
    // Metal has no f64.
    vector.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_vec1()
}

/// The elements of a tensor of labels or ids, of any integer type.
pub(crate) fn to_indices(layer: &str, indices: &Tensor) -> Result<Vec<i64>> {
    if !indices.dtype().is_int() {
        bail!("{layer}: indices {:?} are {:?}, not integers", indices.dims(), indices.dtype())
    }
    indices.to_device(&Device::Cpu)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1()
}

/// The dtype in which `dtype` is summed.
pub(crate) fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// `x` in the dtype in which it is summed.
pub(crate) fn widen(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(widened(x.dtype()))
}
