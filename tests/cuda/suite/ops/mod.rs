//! Each op on CUDA against its f64 form on the CPU: its result and its gradients, over random shapes.

mod arithmetic;
mod attention;
mod images;
mod indices;
mod spatial;

use std::ops::RangeInclusive;

use candle_lightning::candle::{self, D, Var};
use candle_lightning::nn::loss::{CrossEntropy, Reduction};
use candle_lightning::nn::{Activation, Interpolation, Rng, autograd, context, ops, rotary_emb};
use candle_lightning::prelude::*;
use rand::Rng as _;

use crate::gpu::gpu;
use crate::support::{CPU, values};

/// With the error that each may have, as a share of the norm of what is expected.
const TYPES: [(DType, f64); 3] = [(DType::F32, 2e-5), (DType::F16, 4e-3), (DType::BF16, 3e-2)];
const CASES: u64 = 6;

type Function<'a> = &'a dyn Fn(&[Tensor]) -> candle::Result<Tensor>;

/// One draw of shapes and values.
struct Case {
    rng: Rng,
    device: Device,
    types: &'static [(DType, f64)],
}

fn for_cases(test: impl Fn(&mut Case)) {
    let gpu = gpu();
    for seed in 0..CASES {
        test(&mut Case { rng: Rng::new(seed), device: gpu.device.clone(), types: &TYPES });
    }
}

/// The result and the gradients of `function`, with the result's elements weighted at random.
fn run(function: Function, inputs: &[Tensor], dtype: DType, device: &Device) -> Vec<Tensor> {
    let variable = |input: &Tensor| Var::from_tensor(&input.to_dtype(dtype)?.to_device(device)?);
    let inputs: Vec<_> = inputs.iter().map(|input| variable(input).unwrap().into_inner()).collect();
    let output = context::with_rng(Rng::new(1), || function(&inputs)).unwrap();
    assert_eq!(output.dtype(), dtype);
    let weights = Rng::new(2).randn(output.shape(), CPU).unwrap().to_dtype(DType::BF16).unwrap();
    let weights = weights.to_dtype(dtype).unwrap().to_device(device).unwrap();
    let request = autograd::Grad::of(&output).weights(&weights);
    let gradients = request.wrt_all(&inputs.iter().collect::<Vec<_>>()).unwrap();
    [vec![output], gradients].concat()
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

impl Case {
    /// One that compares only f32.
    fn in_f32(device: &Device) -> Self {
        Self { rng: Rng::new(0), device: device.clone(), types: &TYPES[..1] }
    }

    fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.random_range(range)
    }

    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.size(0..=choices.len() - 1)]
    }

    fn flag(&mut self) -> bool {
        self.rng.random()
    }

    fn indices(&mut self, dims: &[usize], limit: usize) -> Tensor {
        let count = dims.iter().product();
        let indices: Vec<_> = (0..count).map(|_| self.size(0..=limit - 1) as u32).collect();
        let dtype = self.choose(&[DType::U8, DType::U32, DType::I64]);
        let dtype = if limit > 255 { DType::I64 } else { dtype };
        Tensor::from_vec(indices, dims, CPU).unwrap().to_dtype(dtype).unwrap()
    }

    /// Compares `function` on normal random inputs of these shapes.
    #[track_caller]
    fn check(&mut self, name: &str, shapes: &[&[usize]], function: Function) {
        let inputs: Vec<_> =
            shapes.iter().map(|&dims| self.rng.randn(dims, CPU).unwrap()).collect();
        for &(dtype, tolerance) in self.types {
            let rounded: Vec<_> =
                inputs.iter().map(|input| input.to_dtype(dtype).unwrap()).collect();
            let expected = run(function, &rounded, DType::F64, CPU);
            let found = run(function, &rounded, dtype, &self.device);
            for (part, (found, expected)) in found.iter().zip(&expected).enumerate() {
                assert_eq!(found.dims(), expected.dims(), "{name} of {shapes:?}");
                let found = values(&found.to_device(CPU).unwrap());
                let expected = values(expected);
                let error = norm(found.iter().zip(&expected).map(|(a, b)| a - b));
                // What should be zero is left with the rounding of terms of about one.
                let scale = norm(expected.into_iter()).max(1.);
                assert!(
                    error <= tolerance * scale,
                    "part {part} of {name} of {shapes:?} in {dtype:?} is off by {error} of {scale}"
                );
            }
        }
    }
}

/// A constant from the CPU, where `like` is.
fn beside(constant: &Tensor, like: &Tensor) -> candle::Result<Tensor> {
    let dtype = if constant.dtype().is_float() { like.dtype() } else { constant.dtype() };
    constant.to_dtype(dtype)?.to_device(like.device())
}
