//! The precision that a thread's layers compute in.

use candle_core::{DType, Tensor};

use super::context::Context;
use super::rounding::{GradientSizes, Precision};

/// Runs `f` in this precision, or in f32, and also returns what its backward passes saw.
pub fn with<R>(precision: Option<Precision>, f: impl FnOnce() -> R) -> (R, GradientSizes) {
    let counted = || (set(precision, f), Context::read(|context| context.own.gradient_sizes));
    Context::with(|context| &mut context.own.gradient_sizes, GradientSizes::default(), counted)
}

/// Runs `f` in f32, for a part of a model that half precision would harm.
pub fn full<R>(f: impl FnOnce() -> R) -> R {
    set(None, f)
}

/// Runs `f` with products and embeddings on CUDA giving their results in the current precision, if
/// `is_wanted`. Other layers keep the type of their input, and losses are f32.
pub fn with_half_activations<R>(is_wanted: bool, f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.kernels.has_half_activations, is_wanted, f)
}

/// The type that layers on CUDA hand each other, if it has 16 bits.
pub(crate) fn half_activations() -> Option<DType> {
    let half = current().filter(|_| Context::kernels().has_half_activations)?;
    Some(half.rounding.format.dtype())
}

/// The type of a loss, or of any other scalar, that is made of `x`.
pub(crate) fn scalar_dtype(x: &Tensor) -> DType {
    let is_mixed = Context::kernels().has_half_activations && x.dtype() != DType::F64;
    if is_mixed && x.device().is_cuda() { DType::F32 } else { x.dtype() }
}

/// Runs `f` in this precision, or in f32.
pub(crate) fn set<R>(precision: Option<Precision>, f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.kernels.precision, precision, f)
}

pub(crate) fn current() -> Option<Precision> {
    Context::kernels().precision
}

/// The precision of the next op. Moves this thread's stochastic rounding on, so that each op has random
/// bits of its own.
pub(crate) fn draw() -> Option<Precision> {
    let precision = current()?;
    let rounding = precision.rounding.forked(Precision::NEXT_OP_STREAM);
    Context::write(|context| context.kernels.precision = Some(Precision { rounding, ..precision }));
    Some(precision)
}

/// Adds to the sizes that [`with`] returns.
pub(crate) fn count_gradients(sizes: GradientSizes) {
    Context::write(|context| context.own.gradient_sizes = context.own.gradient_sizes + sizes);
}
