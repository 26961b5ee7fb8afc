//! Tests across ops, and what the tests beside each op share. Those against PyTorch's numbers are in the
//! workspace's `tests` crate.

mod autograd;
mod bad_input;
mod check;
mod graph;
mod kernels;
mod parallel;
mod random_graphs;
mod recurrent;
mod rounding;
mod traps;

use candle_core::{DType, Device, Tensor, Var};
use proptest::test_runner::{Config, RngSeed};

use crate::runtime::{Half, Precision, Rounding, context, precision};

/// For the tests beside each op.
pub(crate) mod prelude {
    pub(crate) use candle_core::{DType, Device, Result, Tensor};
    pub(crate) use proptest::prelude::*;
    pub(crate) use rand::Rng as _;

    pub(crate) use super::check::{check, check_kernel, check_mixed};
    pub(crate) use super::{ACTIVATIONS, assert_close, cases, in_bf16, values};
    pub(crate) use crate::loss::{CrossEntropy, Reduction};
    pub(crate) use crate::{Rng, *};
}

pub(crate) const ACTIVATIONS: [crate::Activation; 13] = {
    use crate::Activation::*;
    [
        Gelu,
        NewGelu,
        Relu,
        Relu2,
        Relu6,
        Silu,
        Sigmoid,
        HardSigmoid,
        Swiglu,
        Mish,
        HardSwish,
        Elu(0.7),
        LeakyRelu(0.1),
    ]
};

pub(crate) fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    }
}

pub(crate) fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

fn var(values: &[f32], dims: &[usize]) -> Var {
    Var::from_slice(values, dims, &Device::Cpu).unwrap()
}

fn ones(dims: &[usize]) -> Tensor {
    Tensor::ones(dims, DType::F32, &Device::Cpu).unwrap()
}

/// Within `tolerance`, relative to the largest expected value or to 1.
#[track_caller]
pub(crate) fn assert_close(what: &str, found: &[f64], expected: &[f64], tolerance: f64) {
    let scale = expected.iter().fold(1f64, |scale, value| scale.max(value.abs()));
    let is_close = found.len() == expected.len()
        && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance * scale);
    assert!(is_close, "{what}: found {found:.7?}, expected {expected:.7?}");
}

/// Runs `f` in `bf16-mixed` as a CPU computes it, or else in f32.
pub(crate) fn in_bf16<R>(is_mixed: bool, f: impl FnOnce() -> R) -> R {
    let rounding = Rounding { format: Half::Bf16, key: None };
    let mixed = Precision { rounding, half_partials: false, is_emulated: false };
    precision::set(is_mixed.then_some(mixed), f)
}

fn on_both_paths(test: impl Fn()) {
    test();
    context::composed(&test);
}
