use std::any::Any;

use candle_core::Tensor;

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
