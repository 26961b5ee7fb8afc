//! Arithmetic on slices. Callers have checked the shapes, and a mistake of theirs ends in a panic, never in a
//! read out of bounds.
//!
//! A function reads its large operands in the type that they are stored in, an [`Element`]. It computes and
//! writes in the type that those are summed in, a [`Real`].

pub(crate) mod broadcast;
mod buffer;
pub(crate) mod columns;
mod element;
pub(crate) mod elementwise;
pub(crate) mod frozen;
mod gemm;
mod hash;
mod math;
mod rounding;
pub(crate) mod scatter;
mod simd;
pub(crate) mod strided;
mod transpose;
pub mod update;

use candle_core::Device;

use crate::runtime::context::Context;

pub(crate) use buffer::{Aligned, prefetch, unfilled};
pub(crate) use element::Element;
pub(crate) use elementwise::for_row_runs;
pub(crate) use gemm::{
    FMAS_PER_OPERATION, GridAxis, Matrix, OffsetGrid, Packed, Stack, Start, TILE_ROWS, gemm,
    has_ipu_rules, multiplies_pairs, product_footprint, ranges,
};
pub(crate) use hash::index_hash;
pub(crate) use simd::{
    MAX_LANES, Real, Simd, Span, Vector, compiled_for, lanes, simd, spans, vectorize,
};
pub(crate) use transpose::{transpose, transpose_each};

/// Whether `device` is a CPU on which ops run their kernels, and not their composed forms.
pub(crate) fn has_kernels(device: &Device) -> bool {
    device.is_cpu() && !Context::kernels().is_composed
}
