//! A tensor's elements on the host, as slices.

use std::cell::Cell;

use candle_core::{
    CpuStorage, DType, Device, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail,
};
use parking_lot::{MappedRwLockReadGuard, RwLockReadGuard};

use super::contiguous;
use super::cpu::strided::Strided;

/// The elements of a contiguous CPU tensor, which stays locked for reading meanwhile.
pub(crate) type Elements<'a, E> = MappedRwLockReadGuard<'a, [E]>;

pub(crate) fn elements<E: WithDType>(tensor: &Tensor) -> Result<Elements<'_, E>> {
    check_on_host::<E>(tensor)?;
    assert!(tensor.is_contiguous());
    let (storage, layout) = tensor.storage_and_layout();
    Ok(RwLockReadGuard::map(storage, |storage| {
        let Storage::Cpu(storage) = storage else { unreachable!("the device was checked") };
        let all = E::cpu_storage_as_slice(storage).expect("the type was checked");
        &all.get(layout.start_offset()..).unwrap_or_default()[..tensor.elem_count()]
    }))
}

fn check_on_host<T: WithDType>(tensor: &Tensor) -> Result<()> {
    let (dtype, device) = (tensor.dtype(), tensor.device());
    if dtype != T::DTYPE || !device.is_cpu() {
        bail!("expected {:?} on the CPU, got {dtype:?} on {device:?}", T::DTYPE)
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

/// Lends `f` the elements of a CPU tensor in row-major order, copying only a strided one.
pub fn with_slice<T: WithDType, R>(tensor: &Tensor, f: impl FnOnce(&[T]) -> R) -> Result<R> {
    check_on_host::<T>(tensor)?;
    Ok(f(&elements(&contiguous(&tensor.detach())?)?))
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

/// The number of elements in the storage behind a CPU `tensor`.
pub(crate) fn storage_len<T: WithDType>(tensor: &Tensor) -> Result<usize> {
    Ok(tensor.layout().start_offset() + with_strided(tensor, |all: Strided<T>| all.data.len())?)
}

/// Leaves a CPU `tensor`, and all its views, without elements.
pub(crate) fn take_storage(tensor: &Tensor) -> Result<CpuStorage> {
    match super::replace_storage(tensor, Storage::Cpu(CpuStorage::U8(Vec::new())))? {
        Storage::Cpu(storage) => Ok(storage),
        _ => unreachable!("it is on the CPU"),
    }
}
