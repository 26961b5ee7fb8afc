//! Other kinds of GPU than the one that the tests are built for.

use candle_lightning::nn::device::open_cuda;
use candle_lightning::nn::internal::device::Gpu;
use candle_lightning::nn::{Rng, ops};
use candle_lightning::prelude::*;

use crate::gpu::{apart, gpu, needs_stand_in, stderr_of_success};
use crate::support::{CPU, assert_fails};

#[test]
fn the_deepest_heads_store_no_scores_on_a_gpu_with_little_shared_memory() {
    if !needs_stand_in() {
        return;
    }
    let output = apart("8.6", &[("CUDA_COMPUTE_CAP", "86")], || {
        let device = gpu().device;
        let timed = Gpu::of(&device).unwrap();
        assert_eq!(timed.properties().shared_bytes, 101_376);
        for dtype in [DType::F32, DType::BF16] {
            let x = Rng::new(0).randn((1, 1, 9, 128), CPU).unwrap();
            let x = x.to_dtype(dtype).unwrap().to_device(&device).unwrap();
            timed.start_timing().unwrap();
            ops::Attention::new().forward(&x, &x, &x).unwrap();
            let kernels =
                Vec::from_iter(timed.stop_timing().unwrap().into_iter().map(|(name, _)| name));
            assert_eq!(kernels, ["attend_plain_128"]);
        }
    });
    output.as_ref().map(stderr_of_success);
}

#[test]
fn a_gpu_without_memory_pools_is_refused_by_name() {
    if needs_stand_in() {
        let refused =
            || drop(assert_fails(open_cuda(0).map_err(Error::from), &["no memory pools"]));
        apart("without", &[("STAND_IN_WITHOUT_POOLS", "1")], refused)
            .as_ref()
            .map(stderr_of_success);
    }
}
