use std::any::{Any, type_name};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use crate::error::catch;
use crate::nn::Rng;
use crate::nn::device::moved;
use crate::{Error, Result};

/// What a step receives: one micro batch.
pub trait Batch: Any + Send + Sync {
    /// The number of samples, which weights the batch's loss and metrics.
    fn size(&self) -> usize;

    /// The tensors in the batch. Listing them takes them to a GPU, and lets a run know its data by content, the loader bound its memory,
    /// a strict strategy check shapes, and gradient checks run in f64.
    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        Vec::new()
    }

    /// Hashes what it holds besides those tensors, such as texts, and returns how many values that is. A run knows its
    /// data by those too.
    fn hash_plain_values(&self, _hasher: &mut dyn Hasher) -> usize {
        0
    }

    /// Whether it has a part that shows neither tensors nor plain values, which a run can know only by throwaway
    /// steps. A batch that is made of other batches asks each of them.
    fn hides_content(&mut self) -> bool {
        self.tensors_mut().is_empty() && self.hash_plain_values(&mut DefaultHasher::new()) == 0
    }

    /// Takes the batch to a GPU: by default, the tensors that it lists. A batch that lists none is
    /// refused, so one that has none must say so here by doing nothing.
    fn move_to(&mut self, device: &Device) -> Result<()> {
        let tensors = self.tensors_mut();
        if tensors.is_empty() {
            return Err(cannot_move(
                type_name::<Self>(),
                "list them in Batch::tensors_mut, or implement Batch::move_to",
            ));
        }
        for tensor in tensors {
            *tensor = moved(tensor, device)?;
        }
        Ok(())
    }
}

fn cannot_move(batch: &str, remedy: &str) -> Error {
    Error::Config(format!(
        "a batch of {batch} cannot go to the GPU, since its tensors are unknown; {remedy}"
    ))
}

/// A batch with a last step of loading, which is to run once it is on its device.
pub(crate) struct Unfinished {
    pub batch: Box<dyn Batch>,
    pub finish: Arc<Finish>,
}

pub(crate) type Finish = dyn Fn(Box<dyn Batch>) -> Result<Box<dyn Batch>> + Send + Sync;

impl Batch for Unfinished {
    fn size(&self) -> usize {
        self.batch.size()
    }

    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        self.batch.tensors_mut()
    }

    fn move_to(&mut self, device: &Device) -> Result<()> {
        self.batch.move_to(device)
    }
}

/// `batch` on a GPU, and ready for a step.
pub(crate) fn deliver(mut batch: Box<dyn Batch>, device: &Device) -> Result<Box<dyn Batch>> {
    batch.move_to(device)?;
    if !(&*batch as &dyn Any).is::<Unfinished>() {
        return Ok(batch);
    }
    let Unfinished { batch, finish } =
        *(batch as Box<dyn Any>).downcast().expect("it is of that type");
    let mut finished = catch(|| finish(batch))?;
    // That step may have made tensors of its own.
    finished.move_to(device)?;
    Ok(finished)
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

    fn hash_plain_values(&self, mut hasher: &mut dyn Hasher) -> usize {
        let elements: &dyn Any = self;
        macro_rules! hash_elements {
        ($($plain:ty),* ; $($numeric:ty),*) => {
            $(if let Some(elements) = elements.downcast_ref::<Vec<$plain>>() {
                elements.hash(&mut hasher);
                return elements.len();
            })*
            $(if let Some(elements) = elements.downcast_ref::<Vec<$numeric>>() {
                format!("{elements:.4?}").hash(&mut hasher);
                return elements.len();
            })*
        };
    }
        hash_elements!(String, &str, bool, u8, u16, u32, u64, usize, i32, i64, Vec<String>, Vec<u8>, Vec<u32>; f32, f64, Vec<f32>, Vec<f64>);
        0
    }

    /// A generic type cannot be asked for its tensors, so the usual elements are known by their types.
    fn move_to(&mut self, device: &Device) -> Result<()> {
        let elements: &mut dyn Any = self;
        macro_rules! move_elements {
            ($($element:ty),*) => {$(
                if let Some(elements) = elements.downcast_mut::<Vec<$element>>() {
                    return elements.iter_mut().try_for_each(|element| element.move_to(device));
                }
            )*};
        }
        macro_rules! leave_on_host {
            ($($plain:ty),*) => {$(
                if elements.is::<Vec<$plain>>() || elements.is::<Vec<Vec<$plain>>>() {
                    return Ok(());
                }
            )*};
        }
        move_elements!(Tensor, Vec<Tensor>, (Tensor, Tensor), (Tensor, Tensor, Tensor));
        leave_on_host!(String, &str, PathBuf, bool, u8, u16, u32, u64, usize, i32, i64, f32, f64);
        Err(cannot_move(
            type_name::<Self>(),
            "wrap it in a type of your own that implements Batch::move_to",
        ))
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

            fn hash_plain_values(&self, hasher: &mut dyn Hasher) -> usize {
                0 $(+ self.$index.hash_plain_values(hasher))+
            }

            fn hides_content(&mut self) -> bool {
                $(self.$index.hides_content())||+
            }

            fn move_to(&mut self, device: &Device) -> Result<()> {
                $(self.$index.move_to(device)?;)+
                Ok(())
            }
        }
    };
}
impl_for_tuple!(A 0, B 1);
impl_for_tuple!(A 0, B 1, C 2);
impl_for_tuple!(A 0, B 1, C 2, D 3);
