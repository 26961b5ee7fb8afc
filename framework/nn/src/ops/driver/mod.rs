//! Running an op: choosing its form and its types, rounding, recording it, and telling the observer.

mod backward;
mod call;
mod checks;
mod op;
mod recorded;
mod rounding;

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use half::bf16;

use self::recorded::{Kept, Recorded};
use crate::backend::{self, cuda, dense, widen, widened};
use crate::graph::{operand, traced};
use crate::inspect::traps;
use crate::runtime::context::{Observer, lease};
use crate::runtime::{memory, precision};

pub(crate) use backward::{Backward, Composed};
pub(crate) use call::{Backend, Call, Cpu, Cuda, Wanted};
pub(crate) use checks::{check_float, check_vector};
pub(crate) use op::{Casting, ComposedOnCuda, HasKernels, Kernel, Op};
pub(crate) use rounding::is_native;

/// Runs `op` for the function or layer called `name`. The result has the type of the first input, unless mixed
/// precision on CUDA gives it another. Beside a first input in 16 bits, the others may be f32.
///
/// A public function that is generic must call this by way of one that is not. Otherwise the op's
/// kernels are compiled again in the user's crate, and without optimisation in a debug build.
pub(crate) fn run<'a, O: HasKernels>(
    name: &'static str,
    op: O,
    inputs: impl IntoIterator<Item = &'a Tensor>,
) -> Result<Tensor> {
    let given: Vec<_> = inputs.into_iter().collect();
    checks::check_operands(name, &given)?;
    lease::need(given.iter().copied().chain(op.constant()))?;
    let rounded = rounding::round_operands(&given, O::ONLY_MOVES)?;
    let inputs = rounded.as_ref().map_or(given.clone(), |rounded| rounded.iter().collect());
    let types = Types::choose(&op, &given, &inputs);
    let output = match types.storage {
        _ if !backend::has_kernels(inputs[0]) => run_composed(&op, &inputs, types.result),
        _ if inputs[0].device().is_cuda() => run_on::<Cuda, O>(op, Call::new(name, &inputs, types)),
        DType::F64 => run_on::<Cpu<f64>, O>(op, Call::new(name, &inputs, types)),
        DType::BF16 => run_on::<Cpu<bf16>, O>(op, Call::new(name, &inputs, types)),
        _ => run_on::<Cpu<f32>, O>(op, Call::new(name, &inputs, types)),
    }?;
    Observer::note_op(&given, &output);
    // The history of an input that needs no gradient ends here, and no backward pass will check it.
    traps::check_what_was_left()?;
    traced(output)
}

/// The types of one call.
#[derive(Clone, Copy)]
struct Types {
    /// What the kernel reads its large operands as. It sums them in at least f32.
    storage: DType,
    result: DType,
}

impl Types {
    /// For the inputs that the caller has `given`, which have become these `inputs`.
    fn choose(op: &impl Op, given: &[&Tensor], inputs: &[&Tensor]) -> Self {
        let own = given[0].dtype();
        if !cuda::takes(given[0]) {
            let is_bf16 = inputs.iter().all(|x| x.dtype() == DType::BF16)
                || (rounding::is_native(given[0]) && op.reads_bf16());
            return Self { storage: if is_bf16 { DType::BF16 } else { widened(own) }, result: own };
        }
        let activations = precision::half_activations().unwrap_or(own);
        match op.casting() {
            Casting::None => Self { storage: own, result: own },
            Casting::Scalar => Self { storage: own, result: precision::scalar_dtype(given[0]) },
            Casting::Lookup => Self { storage: activations, result: activations },
            Casting::Product => {
                // Without mixed precision, no operand is cast down.
                let differ = inputs.get(1).is_some_and(|other| other.dtype() != own);
                let full = if differ { DType::F32 } else { own };
                let half = precision::current().map(|half| half.rounding.format.dtype());
                Self { storage: half.unwrap_or(full), result: activations }
            }
        }
    }
}

/// Runs the op's kernel if that supports the `call`, and records it if an input needs a gradient.
fn run_on<B: Backend, O: Kernel<B>>(op: O, call: Call<B>) -> Result<Tensor> {
    if !op.supports(&call) {
        return run_composed(&op, call.inputs, call.types.result);
    }
    let shape = op.shape(call.inputs);
    memory::check_result(call.name, shape.dims(), call.inputs[0])?;
    let (values, saved) = Observer::timed(call.name, || op.forward(&call))?;
    let watch = Observer::note_kernel(|| op.footprint(&saved));
    let (output, precision) = B::finish(values, shape)?;
    if !call.wanted.any() {
        return dense(&output, call.types.result);
    }
    let kept = Arc::new(Kept::of(&call, &|input| op.keeps(input, &call.wanted), &output, watch));
    let rule = Recorded::new(op, saved, kept.clone(), precision);
    call.record(output, &kept, Box::new(rule))
}

/// Candle's ops record themselves, and the profiler charges them one by one.
fn run_composed(op: &impl Op, inputs: &[&Tensor], result: DType) -> Result<Tensor> {
    let wide = inputs.iter().map(|x| widen(&operand(x))).collect::<Result<Vec<_>>>()?;
    let composed = || op.composed(&wide.iter().collect::<Vec<_>>());
    if backend::cpu::has_kernels(inputs[0].device()) {
        // Those of our ops that it calls round for themselves.
        return composed()?.to_dtype(result);
    }
    rounding::round(&precision::full(composed)?)?.to_dtype(result)
}
