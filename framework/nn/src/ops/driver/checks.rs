//! Checks of an op's inputs.

use candle_core::{DType, Result, Tensor, bail};

use crate::backend::widened;
use crate::runtime::context::Context;

/// Checks that the first input is a float, and that the others suit its dtype and device.
pub(super) fn check_operands(name: &str, inputs: &[&Tensor]) -> Result<()> {
    let first = inputs[0];
    check_float(name, first)?;
    let dtype = first.dtype();
    let dims = first.dims();
    for other in &inputs[1..] {
        let other_dims = other.dims();
        let is_mixed = Context::kernels().has_half_activations && widened(other.dtype()) == dtype;
        if other.dtype() != dtype && other.dtype() != widened(dtype) && !is_mixed {
            bail!(
                "{name}: input {dims:?} is {dtype:?} but its operand {other_dims:?} is {:?}; \
                 convert one with to_dtype",
                other.dtype()
            )
        }
        if !other.device().same_device(first.device()) {
            bail!("{name}: input {dims:?} and its operand {other_dims:?} are on different devices")
        }
    }
    Ok(())
}

pub(crate) fn check_float(layer: &str, x: &Tensor) -> Result<()> {
    if !matches!(widened(x.dtype()), DType::F32 | DType::F64) {
        bail!(
            "{layer}: input {:?} is {:?}, not a float; convert it with to_dtype",
            x.dims(),
            x.dtype()
        )
    }
    Ok(())
}

/// Checks that an optional parameter is a vector of `len`.
pub(crate) fn check_vector(
    layer: &str,
    name: &str,
    parameter: Option<&Tensor>,
    len: usize,
    input: &[usize],
) -> Result<()> {
    match parameter {
        Some(parameter) if parameter.dims() != [len] => {
            bail!("{layer}: input {input:?} needs a {name} of [{len}], got {:?}", parameter.dims())
        }
        _ => Ok(()),
    }
}
