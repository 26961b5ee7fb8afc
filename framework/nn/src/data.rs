//! Access to a CPU tensor's elements as a slice.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;

use candle_core::{
    CpuStorage, DType, Device, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail,
};
use parking_lot::{MappedRwLockReadGuard, RwLockReadGuard};

use crate::context::{Fingerprint, Scope};
use crate::kernels::strided::{self, Strided};
use crate::survey::{self, Claim};

/// A tensor's elements in row-major order, without its history.
#[derive(Clone)]
pub(crate) struct Data<T> {
    tensor: Tensor,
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
            _fingerprint: Scope::read(|scope| scope.observer.as_ref()?.watch(&tensor)),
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
    let has_kernel = !tensor.is_contiguous() && !tensor.track_op() && tensor.device().is_cpu();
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
    let (mut f, mut result) = (Some(f), None);
    lock_next(tensors, Vec::with_capacity(tensors.len()), &mut |slices| {
        result = f.take().map(|f| f(slices));
    })?;
    Ok(result.expect("the innermost lock calls back"))
}

type Held<'a> = Vec<&'a mut [f32]>;
type Borrower<'a> = &'a mut dyn FnMut(Vec<&mut [f32]>);

/// Candle lends storage only to a callback, so holding many locks takes one frame for each.
fn lock_next(tensors: &[&Tensor], held: Vec<&mut [f32]>, f: Borrower) -> Result<()> {
    let Some((first, rest)) = tensors.split_first() else {
        f(held);
        return Ok(());
    };
    stacker::maybe_grow(256 << 10, 16 << 20, || {
        first.inplace_op1(&Lock { rest, state: Cell::new(Some((held, f))) })
    })
}

struct Lock<'a, 'b, 'c> {
    rest: &'a [&'a Tensor],
    state: Cell<Option<(Held<'b>, Borrower<'c>)>>,
}

impl InplaceOp1 for Lock<'_, '_, '_> {
    fn name(&self) -> &'static str {
        "with_slices_mut"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let (CpuStorage::F32(values), Some((start, end)), Some((mut held, f))) =
            (storage, layout.contiguous_offsets(), self.state.take())
        else {
            bail!("only contiguous f32 tensors can be updated in place")
        };
        held.push(&mut values[start..end]);
        lock_next(self.rest, held, f)
    }
}

/// The elements of a short vector, such as one with a value per channel.
pub(crate) fn to_f64(vector: &Tensor) -> Result<Vec<f64>> {
    vector.detach().to_dtype(DType::F64)?.to_vec1()
}

/// The elements of a tensor of labels or ids, of any integer type.
pub(crate) fn to_indices(layer: &str, indices: &Tensor) -> Result<Vec<i64>> {
    if !indices.dtype().is_int() {
        bail!("{layer}: indices {:?} are {:?}, not integers", indices.dims(), indices.dtype())
    }
    indices.flatten_all()?.to_dtype(DType::I64)?.to_vec1()
}
