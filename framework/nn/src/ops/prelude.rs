//! The names that ops are written with.

pub(super) use candle_core::{D, DType, Device, Result, Shape, Tensor, bail};

pub(super) use crate::backend::{dense, widen, widened};
pub(super) use crate::graph::{Gradient, operand};
pub(super) use crate::ops::driver::{
    self, Backward, Call, Casting, Composed, ComposedOnCuda, Kernel, Op, Wanted,
};

/// Those and the names for a CPU kernel.
pub(super) mod cpu {
    pub(in crate::ops) use super::*;
    pub(in crate::ops) use crate::backend::cpu::{
        Element, FMAS_PER_OPERATION, Matrix, Real, Simd, Start, Vector, columns, elementwise,
        for_row_runs, gemm, product_footprint, simd, spans, unfilled,
    };
    pub(in crate::ops) use crate::backend::host::{elements, with_slice};
    pub(in crate::ops) use crate::ops::driver::Cpu;
    pub(in crate::ops) use crate::runtime::context::Footprint;
    pub(in crate::ops) use crate::runtime::parallel;
}

/// Those and the names for a CUDA kernel.
pub(super) mod cuda {
    pub(in crate::ops) use super::*;
    pub(in crate::ops) use crate::backend::cuda::{
        ABSENT, Argument, Arguments, Gpu, Grid, Source, Struct, bias_gradient, copy, empty,
        empty_like, rows_and_cols, source,
    };
    pub(in crate::ops) use crate::ops::driver::Cuda;
}
