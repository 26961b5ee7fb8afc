//! A gradient on its way back, whose memory is reused where no one else can see it.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{CpuStorage, DType, Device, Result, Shape, Tensor};

use crate::backend::cpu::strided::{self, Strided};
use crate::backend::cpu::{self, Real, unfilled};
use crate::backend::cuda::{self, copy};
use crate::backend::{self, host};

/// Writes to the bytes of a sum. The flag says whether to add to them, or else to overwrite them.
pub(crate) type WriteBytes<'a> = &'a mut dyn FnMut(&mut [u8], bool);

/// A tensor of any layout. Clones and views share its memory.
#[derive(Clone)]
pub(crate) struct Gradient {
    tensor: Tensor,
    /// Set if the backward pass allocated the memory. Each gradient on it holds a reference, and the
    /// flag is raised once a plain tensor does too.
    has_escaped: Option<Arc<AtomicBool>>,
}

impl Gradient {
    /// A tensor that others may hold too, and that is therefore never written to.
    pub fn shared(tensor: Tensor) -> Self {
        Self { tensor, has_escaped: None }
    }

    /// A tensor whose memory no other tensor uses.
    pub fn fresh(tensor: Tensor) -> Self {
        let has_escaped = (!tensor.track_op()).then(Arc::default);
        Self { tensor, has_escaped }
    }

    pub fn from_vec<T: Real>(values: Vec<T>, shape: impl Into<Shape>) -> Result<Self> {
        Tensor::from_vec(values, shape.into(), &Device::Cpu).map(Self::fresh)
    }

    pub fn shape(&self) -> &Shape {
        self.tensor.shape()
    }

    /// The values, to be read now. Nothing that shares their memory may be kept.
    pub fn peek(&self) -> &Tensor {
        &self.tensor
    }

    pub fn into_tensor(self) -> Tensor {
        if let Some(has_escaped) = &self.has_escaped {
            has_escaped.store(true, Ordering::Relaxed);
        }
        self.tensor
    }

    /// Another view of the same memory.
    pub fn view(&self, view: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { tensor: view(&self.tensor)?, has_escaped: self.has_escaped.clone() })
    }

    pub fn contiguous(self) -> Result<Self> {
        if self.tensor.is_contiguous() {
            return Ok(self);
        }
        backend::contiguous(&self.tensor).map(Self::fresh)
    }

    /// Contiguous, and in memory that nothing else uses.
    pub fn into_writable(self) -> Result<Self> {
        if self.is_exclusive() || !self.tensor.is_contiguous() {
            self.contiguous()
        } else if self.has_cuda_kernels() {
            copy::scaled(&self.tensor, 1., self.tensor.dtype()).map(Self::fresh)
        } else {
            self.tensor.force_contiguous().map(Self::fresh)
        }
    }

    pub fn into_dtype(self, dtype: DType) -> Result<Self> {
        if self.tensor.dtype() == dtype {
            Ok(self)
        } else if self.has_cuda_kernels() && dtype != DType::F64 {
            copy::scaled(&self.tensor, 1., dtype).map(Self::fresh)
        } else {
            self.tensor.to_dtype(dtype).map(Self::fresh)
        }
    }

    fn has_cuda_kernels(&self) -> bool {
        cuda::takes(&self.tensor) && !self.tensor.track_op()
    }

    /// The layout stays if the shape does.
    pub fn reshape(self, shape: &Shape) -> Result<Self> {
        if self.shape() == shape {
            return Ok(self);
        }
        self.contiguous()?.view(|tensor| tensor.reshape(shape))
    }

    /// Whether nothing else uses its memory.
    pub fn is_exclusive(&self) -> bool {
        self.has_escaped
            .as_ref()
            .is_some_and(|flag| Arc::strong_count(flag) == 1 && !flag.load(Ordering::Relaxed))
    }

    /// The elements in row-major order, without a copy if possible.
    pub fn into_vec<T: Real>(self) -> Result<Vec<T>> {
        let len = self.tensor.elem_count();
        // Its storage may be longer, if it is a part of a larger gradient.
        if self.is_exclusive()
            && self.tensor.is_contiguous()
            && host::storage_len::<T>(&self.tensor)? == len
        {
            return Ok(match host::take_storage(&self.tensor)? {
                CpuStorage::F32(values) => bytemuck::cast_vec(values),
                CpuStorage::F64(values) => bytemuck::cast_vec(values),
                _ => unreachable!("it holds `T`"),
            });
        }
        host::with_strided(&self.tensor, strided::to_vec)
    }

    /// Has `write` change the elements in place.
    pub fn update<T: Real>(self, write: impl FnOnce(&mut [T])) -> Result<Self> {
        let shape = self.shape().clone();
        let mut values = self.into_vec()?;
        write(&mut values);
        Self::from_vec(values, shape)
    }

    /// The axes in the order of the memory, if that is not the usual one: after a transposition, say,
    /// or with channels last.
    fn memory_order(&self) -> Option<Vec<usize>> {
        let strides = self.tensor.stride();
        if self.tensor.is_contiguous() || strides.contains(&0) {
            return None;
        }
        let mut order: Vec<_> = (0..strides.len()).collect();
        order.sort_by_key(|&axis| Reverse(strides[axis]));
        Some(order)
    }

    /// Has `write` change the elements in place, given `other` of the same shape. The order of the
    /// memory stays, since the next rule is likely to want it.
    pub fn update_with<T: Real>(
        self,
        other: &Tensor,
        write: impl FnOnce(&mut [T], Strided<T>),
    ) -> Result<Self> {
        let Some(order) = self.memory_order() else {
            return host::with_strided(other, |other| self.update(|own| write(own, other)))?;
        };
        let in_order = self.view(|tensor| tensor.permute(&order[..]))?;
        drop(self);
        let other = other.detach().permute(&order[..])?;
        let updated =
            host::with_strided(&other, |other| in_order.update(|own| write(own, other)))??;
        updated.view(|tensor| tensor.permute(strided::inverse(&order)))
    }

    /// Lends `write` the bytes of a `sum` of this shape and type, which may not have begun.
    pub fn write_bytes(sum: Option<Self>, of: (&Shape, DType), write: WriteBytes) -> Result<Self> {
        match of {
            (shape, DType::F32) => Self::write_as::<f32>(sum, shape, write),
            (shape, _) => Self::write_as::<f64>(sum, shape, write),
        }
    }

    fn write_as<T: Real>(sum: Option<Self>, shape: &Shape, write: WriteBytes) -> Result<Self> {
        let accumulate = sum.is_some();
        let mut values =
            sum.map_or_else(|| Ok(unfilled(shape.elem_count())), Self::into_vec::<T>)?;
        write(bytemuck::cast_slice_mut(&mut values), accumulate);
        Self::from_vec(values, shape)
    }

    /// `sum + term`, where the sum may not have begun.
    pub fn accumulate(sum: &mut Option<Self>, term: Self) -> Result<()> {
        *sum = Some(match sum.take() {
            Some(sum) => sum.plus(term)?,
            None => term,
        });
        Ok(())
    }

    fn plus(self, other: Self) -> Result<Self> {
        if self.has_cuda_kernels() && other.has_cuda_kernels() {
            return self.plus_on_cuda(other);
        }
        let has_history = self.tensor.track_op() || other.tensor.track_op();
        let has_kernel = cpu::has_kernels(self.tensor.device()) && !has_history;
        match self.tensor.dtype() {
            DType::F32 if has_kernel => self.plus_in_place::<f32>(other),
            DType::F64 if has_kernel => self.plus_in_place::<f64>(other),
            _ => (self.into_tensor() + other.into_tensor()).map(Self::fresh),
        }
    }

    fn plus_on_cuda(self, other: Self) -> Result<Self> {
        for (sum, term) in [(&self, &other), (&other, &self)] {
            // A broadcast view has one place for several elements.
            if sum.is_exclusive() && !sum.tensor.stride().contains(&0) {
                copy::write(&term.tensor, &sum.tensor, 1., copy::Write::Add)?;
                return Ok(sum.clone());
            }
        }
        copy::add(self.contiguous()?.peek(), other.contiguous()?.peek()).map(Self::fresh)
    }

    fn plus_in_place<T: Real>(mut self, mut other: Self) -> Result<Self> {
        if !self.is_exclusive() && other.is_exclusive() {
            std::mem::swap(&mut self, &mut other);
        }
        self.update_with::<T>(&other.tensor, |sum, term| strided::write_dense(sum, term, true))
    }
}
