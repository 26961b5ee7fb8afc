//! The choice between an op's tuned and composed forms.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::block::survey;
use crate::context::BACKEND;
use crate::kernels::simd::Real;
use crate::precision;

/// An operation on float tensors whose shapes have been checked.
pub(crate) trait Op {
    /// Whether it only moves values, so that rounding its result is as good as rounding its operands.
    const ONLY_MOVES: bool = false;

    /// On the CPU, with a backward pass of its own.
    fn tuned<T: Real>(&self, inputs: &[&Tensor]) -> Result<Tensor>;

    /// On any device, from those of Candle's ops whose gradients are right.
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor>;
}

pub(crate) fn is_tuned(device: &Device) -> bool {
    device.is_cpu() && !BACKEND.get().composed
}

/// The dtype in which `dtype` is summed.
pub(crate) fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// Runs `op` for the layer called `name`. The result has the dtype of the first input. If that is
/// half precision, the work is done in f32 and the other inputs may be f32 too.
pub(crate) fn run<'a, O: Op>(
    name: &str,
    op: &O,
    inputs: impl IntoIterator<Item = &'a Tensor>,
) -> Result<Tensor> {
    let inputs: Vec<_> = inputs.into_iter().collect();
    let (first, dtype) = (inputs[0], inputs[0].dtype());
    let wide = widened(dtype);
    if !matches!(wide, DType::F32 | DType::F64) {
        bail!(
            "{name}: input {:?} is {dtype:?}, not a float; convert it with to_dtype",
            first.dims()
        )
    }
    for other in &inputs[1..] {
        let (dims, other_dims) = (first.dims(), other.dims());
        if other.dtype() != dtype && other.dtype() != wide {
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
    let output = if wide == dtype {
        run_wide(op, &inputs)?
    } else {
        let widened: Vec<_> =
            inputs.iter().map(|input| input.to_dtype(wide)).collect::<Result<_>>()?;
        run_wide(op, &widened.iter().collect::<Vec<_>>())?.to_dtype(dtype)?
    };
    survey::note_op(&inputs, &output);
    Ok(output)
}

fn run_wide<O: Op>(op: &O, inputs: &[&Tensor]) -> Result<Tensor> {
    let (is_tuned, is_f32) = (is_tuned(inputs[0].device()), inputs[0].dtype() == DType::F32);
    let Some(half) = precision::current().filter(|_| is_f32 && !(is_tuned && O::ONLY_MOVES)) else {
        return match (is_tuned, is_f32) {
            (false, _) => op.composed(inputs),
            (true, true) => op.tuned::<f32>(inputs),
            (true, false) => op.tuned::<f64>(inputs),
        };
    };
    let rounded = inputs.iter().map(|input| half.operand(input)).collect::<Result<Vec<_>>>()?;
    let rounded: Vec<_> = rounded.iter().collect();
    if is_tuned {
        op.tuned::<f32>(&rounded)
    } else {
        half.operand(&precision::full(|| op.composed(&rounded))?)
    }
}

/// Checks that an optional parameter is a vector of `len`.
pub(crate) fn check_vector(
    layer: &str,
    (name, parameter): (&str, Option<&Tensor>),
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

/// The most elements that a layer's result may have; far more than fits in memory.
const MAX_ELEMENTS: usize = 1 << 36;

/// Refuses dimensions that absurd arguments lead to, before they overflow or abort an allocation.
pub(crate) fn check_size(layer: &str, dims: &[usize]) -> Result<()> {
    match dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim.max(1))) {
        Some(count) if count <= MAX_ELEMENTS => Ok(()),
        _ => bail!("{layer}: a tensor of {dims:?} would have more than 2^36 elements"),
    }
}
