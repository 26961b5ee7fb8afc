//! `Tensor::maximum` and `minimum` for a number. Those are generic, and each use would compile Candle's
//! kernels for every dtype again.

use candle_core::{Device, Result, Tensor};

pub(super) fn at_least(x: &Tensor, bound: f64) -> Result<Tensor> {
    x.broadcast_maximum(&scalar_like(x, bound)?)
}

pub(super) fn at_most(x: &Tensor, bound: f64) -> Result<Tensor> {
    x.broadcast_minimum(&scalar_like(x, bound)?)
}

fn scalar_like(x: &Tensor, value: f64) -> Result<Tensor> {
    // Metal has no f64.
    Tensor::new(value, &Device::Cpu)?.to_dtype(x.dtype())?.to_device(x.device())
}
