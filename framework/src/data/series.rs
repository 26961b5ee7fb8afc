//! Sequences of numbers that differ in length.

use candle_core::{Device, Tensor};

use super::collate::common_shape;
use super::{Batch, Collate};
use crate::{Error, Result};

/// A tensor with time along its first axis, which is padded with zeros to the longest in its batch.
///
/// ```
/// use candle_lightning::data::{Collate, Series};
/// use candle_lightning::prelude::*;
///
/// let series = |len| Series::new(Tensor::ones((len, 3), DType::F32, &Device::Cpu)?);
/// let batch = Series::collate(vec![series(2)?, series(5)?])?;
/// assert_eq!(batch.values.dims(), [2, 5, 3]);
/// assert_eq!(batch.lengths.to_vec1::<u32>()?, [2, 5]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Series(Tensor);

impl Series {
    /// `values` are (time), (time, features) or any longer shape, with at least one step.
    pub fn new(values: Tensor) -> Result<Self> {
        if values.rank() == 0 || values.elem_count() == 0 {
            return Err(Error::Data(format!("a series of {:?} has no steps", values.dims())));
        }
        Ok(Self(values))
    }

    /// The values, without padding.
    pub fn values(&self) -> &Tensor {
        &self.0
    }

    fn len(&self) -> usize {
        self.0.dims()[0]
    }
}

/// A batch of [`Series`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PaddedSeries {
    /// (samples, longest, ...).
    pub values: Tensor,
    /// (samples) of u32, as [stacked recurrent layers](crate::nn::rnn) take them.
    pub lengths: Tensor,
    /// (samples, longest) of u8: 1 at a step, 0 at padding.
    pub mask: Tensor,
    /// The sum of the lengths, to weight a step by.
    pub steps: usize,
}

impl Batch for PaddedSeries {
    fn size(&self) -> usize {
        self.values.size()
    }

    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        vec![&mut self.values, &mut self.lengths, &mut self.mask]
    }
}

impl Collate for Series {
    type Batch = PaddedSeries;

    fn collate(samples: Vec<Self>) -> Result<PaddedSeries> {
        common_shape(&samples, |series| series.0.dims()[1..].to_vec()).map_err(|error| {
            Error::Data(format!("a Series has time first, but after that axis {error}"))
        })?;
        let longest = samples.iter().map(Self::len).max().unwrap_or(0);
        let pad = |series: &Self| series.0.pad_with_zeros(0, 0, longest - series.len());
        let padded = samples.iter().map(pad).collect::<Result<Vec<_>, _>>()?;
        let lengths = samples.iter().map(|series| series.len() as u32);
        let lengths = Tensor::from_iter(lengths, &Device::Cpu)?;
        let positions = Tensor::arange(0, longest as u32, &Device::Cpu)?;
        Ok(PaddedSeries {
            values: Tensor::stack(&padded, 0)?,
            mask: positions.broadcast_lt(&lengths.unsqueeze(1)?)?,
            lengths,
            steps: samples.iter().map(Self::len).sum(),
        })
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }
}
