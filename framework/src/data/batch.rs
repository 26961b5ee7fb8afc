use std::any::Any;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::Result;
use crate::nn::Rng;

/// What a step receives: one micro batch.
pub trait Batch: Any + Send + Sync {
    /// The number of samples, which weights the batch's loss and metrics.
    fn size(&self) -> usize;

    /// The tensors in the batch. Listing them is optional; it lets the loader bound its memory,
    /// a strict strategy check shapes, and gradient checks run in f64.
    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        Vec::new()
    }
}

pub(crate) fn shapes(batch: &mut dyn Batch) -> Vec<(DType, Vec<usize>)> {
    batch.tensors_mut().iter().map(|tensor| (tensor.dtype(), tensor.dims().to_vec())).collect()
}

/// Integers stay as they are, since labels and ids must be valid.
pub(crate) fn fill_with_noise(batch: &mut dyn Batch) -> Result<()> {
    let mut rng = Rng::new(0);
    for tensor in batch.tensors_mut().into_iter().filter(|tensor| tensor.dtype().is_float()) {
        *tensor = rng.randn(tensor.shape(), tensor.device())?.to_dtype(tensor.dtype())?;
    }
    Ok(())
}

/// Stands for a batch that is used again and again.
pub(crate) struct Repeated(pub Arc<dyn Batch>);

impl Batch for Repeated {
    fn size(&self) -> usize {
        self.0.size()
    }
}

/// Samples lie along the first axis.
impl Batch for Tensor {
    fn size(&self) -> usize {
        self.dims().first().copied().unwrap_or(1)
    }

    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        vec![self]
    }
}

impl<T: Send + Sync + 'static> Batch for Vec<T> {
    fn size(&self) -> usize {
        self.len()
    }
}

macro_rules! impl_for_tuple {
    ($($part:ident $index:tt),+) => {
        /// The first part declares the size.
        impl<$($part: Batch),+> Batch for ($($part,)+) {
            fn size(&self) -> usize {
                self.0.size()
            }

            fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
                [$(self.$index.tensors_mut()),+].into_iter().flatten().collect()
            }
        }
    };
}
impl_for_tuple!(A 0, B 1);
impl_for_tuple!(A 0, B 1, C 2);
impl_for_tuple!(A 0, B 1, C 2, D 3);
