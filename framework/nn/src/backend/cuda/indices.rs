//! Labels and ids on a device.

use candle_core::{DType, Result, Tensor, bail};

use super::gpu;

/// Labels or ids on a device, which kernels read in whatever integer type they have.
#[derive(Clone)]
pub(crate) struct Indices {
    pub values: Tensor,
    /// In the order of the kernels' `IndexType`.
    pub type_number: usize,
}

impl Indices {
    /// Brings the `indices` of a `layer` to the device of `like`.
    pub fn new(layer: &str, indices: &Tensor, like: &Tensor) -> Result<Self> {
        let types = [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64];
        let Some(type_number) = types.iter().position(|&dtype| dtype == indices.dtype()) else {
            bail!("{layer}: indices {:?} are {:?}, not integers", indices.dims(), indices.dtype())
        };
        Ok(Self { values: gpu::bring(indices, like.device())?, type_number })
    }
}
