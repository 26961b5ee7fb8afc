//! Emulating half precision where the kernels compute in f32: an op's operands, its result and their gradients
//! are rounded to 16 bits, and stay in f32 tensors.

use candle_core::{DType, Result, Tensor};

use super::{Backward, Call, Cpu, Kernel, Op, Types, Wanted, run_on};
use crate::backend::cpu::{self, Real, elementwise};
use crate::backend::{cuda, widen};
use crate::graph::{Edge, Gradient, edge_of, op_of, operand};
use crate::runtime::{GradientSizes, Precision, precision};

/// Whether `x` is on a CPU that computes in bf16 as a GPU does, and so emulates nothing.
pub(crate) fn is_native(x: &Tensor) -> bool {
    precision::current().is_some_and(Precision::is_native_on_cpu)
        && cpu::has_kernels(x.device())
        && x.dtype() != DType::F64
}

fn is_emulated(x: &Tensor) -> bool {
    precision::current().is_some() && !cuda::takes(x) && x.dtype() != DType::F64 && !is_native(x)
}

/// The `inputs` in f32 and rounded, if half precision is emulated for them.
pub(super) fn round_operands(inputs: &[&Tensor], only_moves: bool) -> Result<Option<Vec<Tensor>>> {
    if !is_emulated(inputs[0]) || (only_moves && cpu::has_kernels(inputs[0].device())) {
        return Ok(None);
    }
    inputs.iter().map(|x| round(&widen(&operand(x))?)).collect::<Result<_>>().map(Some)
}

/// An f32 tensor rounded to any emulated precision, with a gradient that is rounded too.
pub(super) fn round(x: &Tensor) -> Result<Tensor> {
    let Some(half) = precision::current().filter(|_| is_emulated(x) && !is_rounded(x)) else {
        return Ok(x.clone());
    };
    if !cpu::has_kernels(x.device()) {
        return x.to_dtype(half.rounding.format.dtype())?.to_dtype(DType::F32);
    }
    let types = Types { storage: DType::F32, result: DType::F32 };
    run_on(Round, Call::new("rounding", &[x], types))
}

/// Whether `x` is known to be in half precision already.
fn is_rounded(x: &Tensor) -> bool {
    match op_of(x) {
        Some(candle_core::op::Op::Reshape(original)) => is_rounded(original),
        _ => matches!(edge_of(x), Edge::Ours(origin) if origin.node.rule.has_rounded_results()),
    }
}

/// Rounds what a CPU kernel has made if that is emulated, and returns the precision if there is one.
pub(super) fn round_result<T: Real>(values: &mut [T]) -> Option<Precision> {
    let precision = (T::DTYPE == DType::F32).then(precision::draw)??;
    if !precision.is_native_on_cpu() {
        precision.rounding.forked(Precision::OUTPUT_STREAM).apply(bytemuck::cast_slice_mut(values));
    }
    Some(precision)
}

/// Rounds the gradient of a result that was made in this `precision`, if that was rounded.
pub(super) fn round_gradient(dy: Gradient, precision: Option<Precision>) -> Result<Gradient> {
    let Some(precision) = precision.filter(|half| !half.is_native_on_cpu()) else { return Ok(dy) };
    dy.update(|values| {
        let large = precision.rounding.forked(Precision::GRADIENT_STREAM).apply(values);
        precision::count_gradients(GradientSizes {
            total: values.len() as u64,
            large: large as u64,
        });
    })
}

/// A copy, which the driver rounds as it does the result of any kernel.
struct Round;

impl Op for Round {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].copy()
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}

impl Kernel<Cpu<f32>> for Round {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<f32>>) -> Result<(Vec<f32>, ())> {
        Ok((elementwise::copy(&call.read(0)?), ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<f32>>) -> Result<()> {
        back.pass_on(0, || Ok(dy))
    }
}
