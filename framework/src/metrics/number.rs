//! A number from a tensor, which on CUDA stays there until it is needed.

use candle_core::{DType, Device, Tensor};

use crate::nn::internal::device;
use crate::nn::internal::device::Reading;
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub enum Number {
    Known(f64),
    Unread(Reading),
}

impl Number {
    /// The one element of `tensor`; `what` names it if it has more.
    pub fn of(what: &str, tensor: &Tensor) -> Result<Self> {
        if tensor.elem_count() == 1 && device::cuda_takes(tensor) {
            return Ok(Self::Unread(Reading::of(tensor)?));
        }
        scalar(what, tensor).map(Self::Known)
    }

    /// It waits for the device if it has to.
    pub fn value(&self) -> f64 {
        match self {
            Self::Known(value) => *value,
            Self::Unread(reading) => value_of(reading),
        }
    }
}

/// NaN if the device has failed, which the Trainer hears when it next asks for the device's faults.
pub(super) fn value_of(reading: &Reading) -> f64 {
    reading.get().unwrap_or(f64::NAN)
}

/// The one element of `tensor`, read now; `what` names it if it has more.
pub(crate) fn scalar(what: &str, tensor: &Tensor) -> Result<f64> {
    if tensor.elem_count() != 1 {
        return Err(Error::other(format!(
            "{what} must be one number, not a tensor of {:?}; take its mean",
            tensor.dims()
        )));
    }
    // Metal has no f64.
    Ok(tensor.detach().reshape(())?.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_scalar()?)
}
