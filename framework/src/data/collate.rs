use candle_core::{Device, Tensor, WithDType};

use super::Batch;
use crate::{Error, Result};

/// A sample that knows how several of its kind make a batch. Implement it for your own type, or
/// give [`DataLoader::with_collate`](super::DataLoader::with_collate) a function.
pub trait Collate: Send + Sized + 'static {
    /// What the samples become.
    type Batch: Batch;

    /// Joins one or more samples, in order.
    fn collate(samples: Vec<Self>) -> Result<Self::Batch>;

    /// The least that it adds to a batch, so that one which cannot fit in memory is refused before
    /// it is loaded.
    fn bytes(&self) -> usize {
        0
    }
}

/// The shape that all `samples` share.
pub(super) fn common_shape<T, S: PartialEq + std::fmt::Debug>(
    samples: &[T],
    shape: impl Fn(&T) -> S,
) -> Result<S> {
    let first =
        samples.first().map(&shape).ok_or_else(|| Error::Data("a batch needs a sample".into()))?;
    match samples.iter().map(shape).find(|other| *other != first) {
        None => Ok(first),
        Some(other) => Err(Error::Data(format!(
            "samples of shapes {first:?} and {other:?} cannot share a batch; resize or pad them, as data::Series \
             does along the first axis"
        ))),
    }
}

/// Stacked along a new first axis.
impl Collate for Tensor {
    type Batch = Tensor;

    fn collate(samples: Vec<Self>) -> Result<Tensor> {
        common_shape(&samples, |sample| sample.dims().to_vec())?;
        Ok(Tensor::stack(&samples, 0)?)
    }

    fn bytes(&self) -> usize {
        self.elem_count() * self.dtype().size_in_bytes()
    }
}

macro_rules! impl_for_number {
    ($($number:ty),+) => {$(
        impl Collate for $number {
            type Batch = Tensor;

            fn collate(samples: Vec<Self>) -> Result<Tensor> {
                Ok(Tensor::new(samples, &Device::Cpu)?)
            }
        }
    )+};
}
impl_for_number!(u8, u32, i64, f32, f64);

/// The rows of a matrix.
impl<T: WithDType> Collate for Vec<T> {
    type Batch = Tensor;

    fn collate(samples: Vec<Self>) -> Result<Tensor> {
        let [len] = common_shape(&samples, |sample| [sample.len()])?;
        Ok(Tensor::from_vec(samples.concat(), (samples.len(), len), &Device::Cpu)?)
    }

    fn bytes(&self) -> usize {
        size_of_val(&self[..])
    }
}

/// The rows of a matrix.
impl<T: WithDType, const N: usize> Collate for [T; N] {
    type Batch = Tensor;

    fn collate(samples: Vec<Self>) -> Result<Tensor> {
        let shape = (samples.len(), N);
        Ok(Tensor::from_vec(samples.into_flattened(), shape, &Device::Cpu)?)
    }
}

impl Collate for String {
    type Batch = Vec<String>;

    fn collate(samples: Vec<Self>) -> Result<Vec<String>> {
        Ok(samples)
    }
}

macro_rules! impl_for_tuple {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Collate),+> Collate for ($($part,)+) {
            type Batch = ($($part::Batch,)+);

            fn collate(samples: Vec<Self>) -> Result<Self::Batch> {
                let parts: ($(Vec<$part>,)+) = samples.into_iter().collect();
                Ok(($($part::collate(parts.$index)?,)+))
            }

            fn bytes(&self) -> usize {
                0 $(+ self.$index.bytes())+
            }
        }
    };
}
impl_for_tuple!(A 0, B 1);
impl_for_tuple!(A 0, B 1, C 2);
impl_for_tuple!(A 0, B 1, C 2, D 3);

/// Token ids of any length, which are padded to the longest in their batch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sequence {
    ids: Vec<u32>,
    pad_id: u32,
}

impl Sequence {
    /// `ids`, to be followed by as many `pad_id` as it takes.
    pub fn new(ids: Vec<u32>, pad_id: u32) -> Self {
        Self { ids, pad_id }
    }

    /// The ids, without padding.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}

/// A batch of [`Sequence`]s.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Padded {
    /// (samples, longest) of u32.
    pub ids: Tensor,
    /// (samples, longest) of u8: 1 at a token, 0 at padding.
    pub mask: Tensor,
    /// The number of ones in the mask, to weight a step by.
    pub tokens: usize,
}

impl Batch for Padded {
    fn size(&self) -> usize {
        self.ids.size()
    }

    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        vec![&mut self.ids, &mut self.mask]
    }
}

impl Collate for Sequence {
    type Batch = Padded;

    fn collate(samples: Vec<Self>) -> Result<Padded> {
        let longest = samples.iter().map(|sample| sample.ids.len()).max().unwrap_or(0);
        let tokens = samples.iter().map(|sample| sample.ids.len()).sum();
        let pad = |Self { mut ids, pad_id }| {
            let mask: Vec<u8> =
                (0..longest).map(|position| u8::from(position < ids.len())).collect();
            ids.resize(longest, pad_id);
            (ids, mask)
        };
        let (ids, mask) = Collate::collate(samples.into_iter().map(pad).collect())?;
        Ok(Padded { ids, mask, tokens })
    }
}
