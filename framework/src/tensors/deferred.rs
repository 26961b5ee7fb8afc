//! Tensors that are read, gathered or computed one at a time, so that no model is in memory as a whole.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor, Var};

use super::Tensors;
use crate::Result;
use crate::nn::internal::{Stored, context};
use crate::nn::sharding::Access;
use crate::nn::{ParamStore, flat};

/// [`Deferred`] tensors by name.
pub(crate) type DeferredTensors = BTreeMap<String, Deferred>;

/// A tensor whose type and shape are known, and whose values have yet to be fetched.
#[derive(Clone)]
pub(crate) struct Deferred {
    pub dtype: DType,
    pub shape: Shape,
    /// Whether it was saved in pieces.
    pub is_joined: bool,
    /// Gives some of its elements, as a vector.
    read: Arc<dyn Fn(Range<usize>) -> Result<Tensor> + Send + Sync>,
}

impl Deferred {
    /// One that `make` gives whole.
    pub fn new(
        dtype: DType,
        shape: Shape,
        make: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self::in_ranges(dtype, shape, move |elements| Ok(flat::view(&make()?, elements)?))
    }

    /// One of which `read` gives any range of elements.
    pub fn in_ranges(
        dtype: DType,
        shape: Shape,
        read: impl Fn(Range<usize>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { dtype, shape, is_joined: false, read: Arc::new(read) }
    }

    /// The tensor of this `name` in `store`. If it is sharded, reading gathers it.
    pub fn in_store(store: &ParamStore, name: &str, tensor: &Tensor) -> Self {
        if store.shards(name).is_empty() {
            return tensor.into();
        }
        let (store, tensor) = (store.clone(), tensor.detach());
        Self::new(tensor.dtype(), tensor.shape().clone(), move || {
            let copy = || {
                context::need([&tensor])?;
                if tensor.device().is_cpu() {
                    tensor.copy()
                } else {
                    tensor.to_device(&Device::Cpu)
                }
            };
            // Under a lease of the caller's, a block is gathered once for all of its tensors.
            Ok(copy().or_else(|_| store.leased(Access::Read, copy)?)?)
        })
    }

    pub fn bytes(&self) -> usize {
        self.shape.elem_count() * self.dtype.size_in_bytes()
    }

    pub fn read(&self) -> Result<Tensor> {
        Ok(self.read_range(0..self.shape.elem_count())?.reshape(&self.shape)?)
    }

    /// It may share its memory with more than these `elements`.
    pub fn read_range(&self, elements: Range<usize>) -> Result<Tensor> {
        (self.read)(elements)
    }
}

impl From<&Tensor> for Deferred {
    fn from(tensor: &Tensor) -> Self {
        let tensor = tensor.detach();
        Self::new(tensor.dtype(), tensor.shape().clone(), move || Ok(tensor.clone()))
    }
}

impl From<Deferred> for Stored {
    fn from(deferred: Deferred) -> Self {
        Self::new(move || deferred.read().map_err(candle_core::Error::wrap))
    }
}

impl fmt::Debug for Deferred {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.shape, self.dtype)
    }
}

pub(crate) fn defer_all(tensors: Tensors) -> DeferredTensors {
    tensors.into_iter().map(|(name, tensor)| (name, (&tensor).into())).collect()
}

pub(crate) fn read_all(tensors: &DeferredTensors) -> Result<Tensors> {
    tensors.iter().map(|(name, tensor)| Ok((name.clone(), tensor.read()?))).collect()
}

/// The parameters and the first replica's buffers.
pub(crate) fn weights_of(store: &ParamStore) -> DeferredTensors {
    let defer = |(name, variable): (String, Var)| {
        let values = Deferred::in_store(store, &name, &variable);
        (name, values)
    };
    store.named_tensors().into_iter().map(defer).collect()
}

/// The frozen weights that are no parameters, as they are held.
pub(crate) fn constants_of(store: &ParamStore) -> DeferredTensors {
    let defer = |(name, constant): (String, Tensor)| {
        let values = Deferred::in_store(store, &name, &constant);
        (name, values)
    };
    store.constants().into_iter().map(defer).collect()
}
