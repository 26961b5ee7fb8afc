//! The choice between an op's tuned, CUDA and composed forms.

use std::time::Instant;

use candle_core::{DType, Result, Tensor, bail};

use crate::context::{self, BACKEND, is_tuned};
use crate::cuda;
pub(crate) use crate::data::{widen, widened};
use crate::graph::{self, CudaCall, Operands, operand};
use crate::kernels::simd::Real;
use crate::precision::{self, Precision};
use crate::{survey, traps};

/// What mixed precision does to an op on CUDA.
#[derive(PartialEq)]
pub(crate) enum Casting {
    /// It keeps the type of its first input.
    None,
    /// It takes its operands in 16 bits, for the tensor cores, and gives activations.
    Product,
    /// It makes activations of a parameter.
    Lookup,
}

/// An operation on float tensors whose shapes have been checked.
pub(crate) trait Op {
    /// Whether it only moves values, so that rounding its result is as good as rounding its operands.
    const ONLY_MOVES: bool = false;

    /// Which types it computes in and gives on CUDA, in mixed precision.
    const CASTING: Casting = Casting::None;

    /// On the CPU, with a backward pass of its own.
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor>;

    /// On CUDA, with a backward pass of its own. `None` if it has no kernels for these inputs.
    fn cuda(&self, _call: &CudaCall) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// On any device, from those of Candle's ops that its own backward pass gets right too.
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor>;
}

/// Runs `op` for the layer called `name`. The result has the dtype of the first input. If that is
/// half precision, the work is done in f32 and the other inputs may be f32 too.
///
/// A public function that is generic must call this by way of one that is not. Otherwise the op's
/// kernels are compiled again in the user's crate, and without optimisation in a debug build.
pub(crate) fn run<'a, O: Op>(
    name: &'static str,
    op: &O,
    inputs: impl IntoIterator<Item = &'a Tensor>,
) -> Result<Tensor> {
    let inputs: Vec<_> = inputs.into_iter().collect();
    check_operands(name, &inputs)?;
    if cuda::serves(inputs[0]) {
        return finish(&inputs, run_on_cuda(op, &Operands { name, tensors: &inputs })?);
    }
    let dtype = inputs[0].dtype();
    let compute = || {
        if widened(dtype) == dtype {
            return run_wide(name, op, &inputs);
        }
        let wide = inputs.iter().map(|x| widen(&operand(x))).collect::<Result<Vec<_>>>()?;
        let wide: Vec<_> = wide.iter().collect();
        run_wide(name, op, &wide)?.to_dtype(dtype)
    };
    // The profiler charges a composed op for the ops that it is made of.
    let output = if is_tuned(inputs[0].device()) { timed(name, compute)? } else { compute()? };
    finish(&inputs, output)
}

/// Shows an op that has run to all who watch the step, and returns its result.
fn finish(inputs: &[&Tensor], output: Tensor) -> Result<Tensor> {
    survey::note_op(inputs, &output);
    context::note_variables(inputs);
    traps::check_what_was_left()?;
    graph::traced(output)
}

/// The type that layers on CUDA hand each other, if it has 16 bits.
pub(crate) fn half_activations() -> Option<DType> {
    let half = precision::current().filter(|_| BACKEND.get().has_half_activations)?;
    Some(half.rounding.format.dtype())
}

fn run_on_cuda<O: Op>(op: &O, inputs: &Operands) -> Result<Tensor> {
    let own = inputs[0].dtype();
    let half = precision::current().map(|half| half.rounding.format.dtype());
    let result = half_activations().filter(|_| O::CASTING != Casting::None).unwrap_or(own);
    let compute = match (O::CASTING, half) {
        (Casting::Product, Some(half)) => half,
        // Outside mixed precision, no operand loses any of its own.
        (Casting::Product, None) if inputs.get(1).is_some_and(|other| other.dtype() != own) => {
            DType::F32
        }
        _ => result,
    };
    let started = Instant::now();
    if let Some(output) = op.cuda(&CudaCall::new(inputs, compute, result))? {
        charge_forward(inputs.name, started);
        return Ok(output);
    }
    let wide = inputs.iter().map(|x| widen(&operand(x))).collect::<Result<Vec<_>>>()?;
    precision::full(|| op.composed(&wide.iter().collect::<Vec<_>>()))?.to_dtype(result)
}

/// Checks that the first input is a float, and that the others suit its dtype and device.
fn check_operands(name: &str, inputs: &[&Tensor]) -> Result<()> {
    let first = inputs[0];
    check_float(name, first)?;
    let dtype = first.dtype();
    let dims = first.dims();
    for other in &inputs[1..] {
        let other_dims = other.dims();
        let is_mixed = BACKEND.get().has_half_activations && widened(other.dtype()) == dtype;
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

/// Runs the forward pass of the op called `name`, and tells the profiler if there is one.
pub(crate) fn timed<R>(name: &'static str, forward: impl FnOnce() -> R) -> R {
    if context::profiler().is_none() {
        return forward();
    }
    let started = Instant::now();
    let result = forward();
    charge_forward(name, started);
    result
}

fn charge_forward(name: &'static str, started: Instant) {
    if let Some(profiler) = context::profiler() {
        profiler.charge(name, |cost| {
            cost.calls += 1;
            cost.forward += started.elapsed();
        });
    }
}

/// Runs `op` on f32 or f64 inputs, in the form and the precision that the context asks for.
fn run_wide<O: Op>(name: &'static str, op: &O, inputs: &[&Tensor]) -> Result<Tensor> {
    let is_tuned = is_tuned(inputs[0].device());
    let is_f32 = inputs[0].dtype() == DType::F32;
    // A tuned op rounds its own result, which is enough if it only moves values.
    let rounds_operands = is_f32 && !(is_tuned && O::ONLY_MOVES);
    if rounds_operands && let Some(half) = precision::current() {
        let rounded = inputs.iter().map(|x| in_half(x, half)).collect::<Result<Vec<_>>>()?;
        let rounded: Vec<_> = rounded.iter().collect();
        if is_tuned {
            return op.tuned::<f32>(&Operands { name, tensors: &rounded });
        }
        let output = precision::full(|| composed(op, &rounded))?;
        return in_half(&output, half);
    }
    if !is_tuned {
        return composed(op, inputs);
    }
    let operands = Operands { name, tensors: inputs };
    if is_f32 { op.tuned::<f32>(&operands) } else { op.tuned::<f64>(&operands) }
}

/// An f32 tensor rounded to `half`, with a gradient that is rounded too.
fn in_half(x: &Tensor, half: Precision) -> Result<Tensor> {
    if !is_tuned(x.device()) {
        return operand(x).to_dtype(half.rounding.format.dtype())?.to_dtype(DType::F32);
    }
    if graph::is_rounded(x) { Ok(x.clone()) } else { graph::relay(x) }
}

/// The composed form, which records nothing for inputs that need no gradient.
pub(crate) fn composed(op: &impl Op, inputs: &[&Tensor]) -> Result<Tensor> {
    let operands: Vec<_> = inputs.iter().map(|input| operand(input)).collect();
    op.composed(&operands.iter().collect::<Vec<_>>())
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

/// The most elements that a layer's result may have; far more than fits in memory.
const MAX_ELEMENTS: usize = 1 << 36;

/// Refuses dimensions that absurd arguments lead to, before they overflow or abort an allocation.
pub(crate) fn check_size(layer: &str, dims: &[usize]) -> Result<()> {
    match dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim.max(1))) {
        Some(count) if count <= MAX_ELEMENTS => Ok(()),
        _ => bail!("{layer}: a tensor of {dims:?} would have more than 2^36 elements"),
    }
}
