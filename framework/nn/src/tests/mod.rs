//! Tests that need the instruction sets or the kernels. Those against PyTorch's numbers are in the
//! workspace's `tests` crate.

mod autograd;
mod bad_input;
mod convolution;
mod gradients;
mod graph;
mod kernels;
mod parallel;
mod random_graphs;
mod recurrent;
mod rounding;
mod traps;

use candle_core::{DType, Device, Tensor, Var};
use proptest::test_runner::{Config, RngSeed};

use crate::context;

fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    }
}

fn values(tensor: &Tensor) -> Vec<f64> {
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
fn assert_close(what: &str, found: &[f64], expected: &[f64], tolerance: f64) {
    let scale = expected.iter().fold(1f64, |scale, value| scale.max(value.abs()));
    let is_close = found.len() == expected.len()
        && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance * scale);
    assert!(is_close, "{what}: found {found:.7?}, expected {expected:.7?}");
}

fn on_both_paths(test: impl Fn()) {
    test();
    context::composed(&test);
}
