//! Each op on CUDA against its f64 form on the CPU: its result and its gradients, over random shapes.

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
pub struct Case {
    rng: Rng,
    device: Device,
    types: &'static [(DType, f64)],
}

pub fn for_cases(test: impl Fn(&mut Case)) {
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
    pub fn in_f32(device: &Device) -> Self {
        Self { rng: Rng::new(0), device: device.clone(), types: &TYPES[..1] }
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.random_range(range)
    }

    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.size(0..=choices.len() - 1)]
    }

    pub fn flag(&mut self) -> bool {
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
    pub fn check(&mut self, name: &str, shapes: &[&[usize]], function: Function) {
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

#[test]
fn activations() {
    use Activation::*;
    for_cases(|case| {
        let dims = [case.size(1..=5), 2 * case.size(1..=150)];
        let all = [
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
            LeakyRelu(0.2),
        ];
        for activation in all {
            case.check(&format!("{activation:?}"), &[&dims], &|x| {
                activation.forward(&(&x[0] * 4.)?)
            });
        }
        for (name, function) in
            [("tanh", ops::tanh as fn(&_) -> _), ("softplus", ops::softplus), ("abs", ops::abs)]
        {
            case.check(name, &[&dims], &|x| function(&x[0].t()?));
        }
        for gate in [Silu, Gelu, Relu2] {
            case.check(&format!("gated {gate:?}"), &[&dims, &dims], &|x| gate.gated(&x[0], &x[1]));
        }
        case.check("selu", &[&dims], &|x| ops::selu(&x[0], 1.6, 1.05));
        case.check("dropout", &[&dims], &|x| ops::dropout(&x[0], 0.3));
    });
}

#[test]
fn sums_and_shapes() {
    for_cases(|case| {
        let dims = [case.size(1..=4), case.choose(&[1, 7, 33, 700]), case.size(1..=40)];
        let axis = case.size(0..=2);
        case.check("sum", &[&dims], &|x| ops::sum(&x[0], axis));
        case.check("mean", &[&dims], &|x| ops::mean(&x[0], axis));
        case.check("mean_all", &[&dims], &|x| ops::mean_all(&x[0]));
        case.check("max", &[&dims], &|x| ops::max(&x[0], axis));
        case.check("transpose", &[&dims], &|x| ops::transpose(&x[0]));
        case.check("add", &[&dims, &dims[axis..]], &|x| ops::add(&x[0], &x[1]));
        case.check("residual", &[&dims], &|x| ops::add(&x[0], &ops::tanh(&x[0])?));
        let heads = case.size(1..=3);
        let merged = [2, case.size(1..=9), 3 * heads * case.size(1..=9)];
        case.check("heads", &[&merged], &|x| {
            let [q, _, v] = ops::split_heads(&x[0], heads)?;
            ops::merge_heads(&ops::add(&q, &ops::tanh(&v)?)?)
        });
    });
}

#[test]
fn softmax_and_norms_over_rows() {
    for_cases(|case| {
        for cols in [case.size(3..=40), case.size(100..=1024), case.choose(&[1027, 8300])] {
            let dims = [case.size(1..=if cols < 50 { 300 } else { 5 }), cols];
            case.check("softmax", &[&dims], &|x| ops::softmax_last_dim(&x[0]));
            case.check("log_softmax", &[&dims], &|x| ops::log_softmax(&x[0], 1));
            case.check("rms_norm", &[&dims, &[cols]], &|x| ops::rms_norm(&x[0], &x[1], 1e-5));
            case.check("layer_norm", &[&dims, &[cols], &[cols]], &|x| {
                ops::add(&x[0], &ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)?)
            });
        }
        // Blocks of many rows, of which the last is not full.
        let dims = [case.choose(&[1030, 2100]), case.size(3..=12)];
        case.check("layer_norm in bands", &[&dims, &dims[1..], &dims[1..]], &|x| {
            ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)
        });
        let constant = case.rng.randn(&dims, CPU).unwrap().to_dtype(DType::BF16).unwrap();
        case.check("rms_norm of a constant", &[&dims[1..]], &|x| {
            ops::rms_norm(&beside(&constant, &x[0])?, &x[0], 1e-5)
        });
        case.check("softmax of channels", &[&[2, 5, 3]], &|x| ops::softmax(&x[0], 1));
    });
}

#[test]
fn products() {
    for_cases(|case| {
        let [batch, m, k, n] = [3, 20, 40, 20].map(|most| case.size(1..=most));
        case.check("linear", &[&[batch, m, k], &[n, k], &[n]], &|x| {
            nn::Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0])
        });
        case.check("linear twice", &[&[m, k], &[k, k]], &|x| {
            let layer = nn::Linear::transposed(x[1].clone(), None);
            ops::add(&x[0], &layer.forward(&x[0])?)
        });
        case.check("linear and a residual", &[&[batch, m, k], &[k, k], &[k]], &|x| {
            let layer = nn::Linear::new(x[1].clone(), Some(x[2].clone()));
            nn::seq_t().add(layer).add(nn::Dropout::new(0.)).forward_residual(&x[0], &x[0], true)
        });
        case.check("linear and a sigmoid", &[&[batch, m, k], &[n, k], &[n]], &|x| {
            let layer = nn::Linear::new((&x[1] / 8.)?, Some(x[2].clone()));
            nn::seq().add(layer).add(Activation::Sigmoid).forward(&x[0])
        });
        case.check("linear and GELU", &[&[m, k], &[n, k], &[n]], &|x| {
            nn::seq()
                .add(nn::Linear::new(x[1].clone(), Some(x[2].clone())))
                .add(Activation::Gelu)
                .forward(&x[0])
        });
        case.check("linear and ReLU", &[&[m, k], &[n, k]], &|x| {
            nn::seq().add(nn::Linear::new(x[1].clone(), None)).add(Activation::Relu).forward(&x[0])
        });
        case.check("matmul", &[&[batch, k, m], &[batch, n, k]], &|x| {
            ops::matmul(&x[0].t()?, &x[1].t()?)
        });
        case.check("broadcast matmul", &[&[2, batch, m, k], &[batch, k, n]], &|x| {
            ops::matmul(&x[0], &x[1])
        });
        case.check("matmul by one", &[&[batch, k, m], &[n, k]], &|x| {
            ops::matmul(&x[0].t()?, &x[1].t()?)
        });
    });
}

#[test]
fn convolutions() {
    for_cases(|case| {
        let [groups, inputs, outputs, size, stride] =
            [2, 9, 5, 3, 2].map(|most| case.size(1..=most));
        let dilation = case.size(1..=2);
        let padding = case.size(0..=size - 1);
        let image = [case.size(1..=3), groups * inputs, case.size(5..=9), case.size(5..=9)];
        let weight = [groups * outputs, inputs, size, size];
        case.check("conv2d", &[&image, &weight, &weight[..1]], &|x| {
            let config =
                nn::Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
            nn::Conv2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        });
        case.check("pointwise conv2d", &[&image, &[outputs, image[1], 1, 1]], &|x| {
            nn::Conv2d::new(x[1].clone(), None, Default::default()).forward(&x[0])
        });
        case.check("conv1d", &[&image[..3], &weight[..3]], &|x| {
            let config =
                nn::Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
            nn::Conv1d::new(x[1].clone(), None, config).forward(&x[0])
        });
        let output_padding = stride - 1;
        case.check(
            "conv_transpose2d",
            &[&image, &[image[1], outputs, size, size], &[outputs]],
            &|x| {
                let config =
                    nn::ConvTranspose2dConfig { padding, output_padding, stride, dilation };
                nn::ConvTranspose2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
            },
        );
        case.check("conv_transpose1d", &[&image[..3], &[image[1], outputs, size]], &|x| {
            let config =
                nn::ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups };
            nn::ConvTranspose1d::new(x[1].clone(), None, config).forward(&x[0])
        });
    });
}

#[test]
fn pooling() {
    for_cases(|case| {
        let image = [case.size(1..=3), case.size(1..=10), case.size(4..=11), case.size(4..=11)];
        let size = case.size(2..=3);
        let stride = case.size(1..=4);
        let padding = case.size(0..=1);
        let output = (case.size(1..=13), case.size(1..=13));
        let align_corners = case.flag();
        let layers: [(&str, &dyn Module); 6] = [
            ("max", &nn::MaxPool2d::new(size).stride(stride).padding(padding)),
            ("adaptive max", &nn::AdaptiveMaxPool2d::new(output)),
            ("average", &nn::AvgPool2d::new(size).stride(stride).padding(padding)),
            ("adaptive average", &nn::AdaptiveAvgPool2d::new(output)),
            ("nearest", &nn::Upsample2d::to_size(output, Interpolation::Nearest)),
            (
                "bilinear",
                &nn::Upsample2d::to_size(output, Interpolation::Bilinear { align_corners }),
            ),
        ];
        for (name, layer) in layers {
            case.check(name, &[&image], &|x| layer.forward(&x[0]));
        }
        // Most windows then have several equal winners.
        case.check("ties", &[&image], &|x| ops::max_pool2d(&(&x[0] - x[0].detach())?, 2));
    });
}

#[test]
fn norms_over_channels() {
    fn batch_norm(x: &[Tensor]) -> candle::Result<nn::BatchNorm> {
        let ones = x[1].ones_like()?;
        nn::BatchNorm::new(
            x[1].dim(0)?,
            (&ones * 0.5)?,
            (ones * 2.)?,
            x[1].clone(),
            x[2].clone(),
            1e-5,
        )
    }
    for_cases(|case| {
        let groups = case.size(1..=3);
        let channels = groups * case.choose(&[1, 4, 7, 50]);
        let side = if channels < 10 { 30 } else { 6 };
        let image = [case.size(2..=4), channels, case.size(4..=side), case.size(4..=side)];
        let shapes: &[&[usize]] = &[&image, &[channels], &[channels]];
        for train in [true, false] {
            case.check("batch_norm", shapes, &|x| batch_norm(x)?.forward_t(&x[0], train));
        }
        case.check("running statistics", shapes, &|x| {
            let norm = batch_norm(x)?;
            norm.forward_t(&x[0], true)?;
            norm.forward_t(&x[0], false)
        });
        case.check("group_norm", shapes, &|x| {
            nn::GroupNorm::new(x[1].clone(), x[2].clone(), channels, groups, 1e-5)?.forward(&x[0])
        });
        let with_relu = |x: &[Tensor]| {
            Ok::<_, candle::Error>(nn::seq_t().add(batch_norm(x)?).add(Activation::Relu))
        };
        case.check("batch_norm and ReLU", shapes, &|x| with_relu(x)?.forward_t(&x[0], true));
        // In 16 bits the normalised values tie where the exact ones do not, as they do in PyTorch.
        case.types = &TYPES[..1];
        case.check("batch_norm, ReLU and pooling", shapes, &|x| {
            with_relu(x)?.add(nn::MaxPool2d::new(3).stride(2)).forward_t(&x[0], true)
        });
    });
}

#[test]
fn losses() {
    for_cases(|case| {
        let dims = [case.size(2..=9), case.choose(&[2, 10, 131, 1500])];
        let labels = case.indices(&dims[..1], dims[1]);
        let class_weights = (case.rng.rand(dims[1], CPU).unwrap() + 0.5).unwrap();
        let mut loss = CrossEntropy::new()
            .ignore_index(values(&labels)[0] as i64 + i64::from(dims[1] == 2) * 5)
            .label_smoothing(case.choose(&[0., 0.1]))
            .reduction(case.choose(&[Reduction::Mean, Reduction::Sum, Reduction::None]));
        if case.flag() {
            loss = loss.class_weights(&class_weights);
        }
        case.check("cross_entropy", &[&dims], &|x| loss.forward(&x[0], &beside(&labels, &x[0])?));
        case.check("nll", &[&dims], &|x| loss.nll(&x[0], &labels));
        case.check("mse", &[&dims, &dims], &|x| nn::loss::mse(&x[0], &x[1]));
        case.check("huber", &[&dims, &dims], &|x| nn::loss::huber(&x[0], &x[1], 0.8));
        case.check("binary", &[&dims, &dims], &|x| {
            nn::loss::binary_cross_entropy_with_logit(&x[0], &x[1])
        });
    });
}

#[test]
fn accuracy_counts_as_on_the_cpu() {
    for_cases(|case| {
        let dims = [case.size(1..=300), case.choose(&[2, 10, 1100])];
        let scores = (case.rng.randn(&dims, CPU).unwrap() * 2.).unwrap().round().unwrap();
        let labels = case.indices(&dims[..1], dims[1]);
        let k = case.size(1..=dims[1] / 2);
        let found = metrics::top_k_accuracy(&scores.to_device(&case.device).unwrap(), &labels, k);
        assert_eq!(found.unwrap(), metrics::top_k_accuracy(&scores, &labels, k).unwrap());
    });
}

#[test]
fn embeddings_and_rotations() {
    for_cases(|case| {
        let table = [case.size(1..=30), case.choose(&[1, 6, 64, 131])];
        let count = case.size(1..=50);
        let ids = case.indices(&[2, count], table[0]);
        case.check("embedding", &[&table], &|x| {
            nn::Embedding::new(x[0].clone(), table[1]).forward(&beside(&ids, &x[0])?)
        });
        case.check("embedding with padding and a tied head", &[&table], &|x| {
            let words = nn::Embedding::new(x[0].clone(), table[1]).padding_idx(Some(0));
            words.forward(&beside(&ids, &x[0])?)?.apply(&words.tied_head(None))
        });
        let dims = [2, case.size(1..=5), case.size(1..=5), 2 * case.choose(&[1, 5, 9, 16])];
        let angles_dims = [2, 6, dims[3] / 2];
        let first_axis = case.size(0..=1);
        let angles = case.rng.randn(&angles_dims[first_axis..], CPU).unwrap();
        let ropes = [rotary_emb::rope, rotary_emb::rope_i, rotary_emb::rope_thd];
        for rope in ropes {
            case.check("rope", &[&dims], &|x| {
                rope(&x[0], &beside(&angles.cos()?, &x[0])?, &beside(&angles.sin()?, &x[0])?)
            });
        }
    });
}

#[test]
fn attention() {
    for_cases(|case| {
        for depth in [case.size(1..=32), case.choose(&[40, 64]), case.choose(&[72, 128, 130])] {
            let longest = if depth <= 64 { 140 } else { 70 };
            let [batch, kv_heads, group] =
                [(); 3].map(|()| case.size(1..=if depth <= 32 { 2 } else { 1 }));
            let [queries, keys] = [(); 2].map(|()| case.size(1..=longest));
            let value_depth = if case.flag() { depth } else { case.size(1..=depth) };
            let plain = ops::Attention::new().causal(case.flag()).dropout(case.choose(&[0., 0.2]));
            let padding = case.indices(&[batch, keys], 3);
            let bias = case.rng.randn((queries, keys), CPU).unwrap();
            let masks = [case.flag(), case.flag()];
            let shapes: &[&[usize]] = &[
                &[batch, kv_heads * group, queries, depth],
                &[batch, kv_heads, keys, depth],
                &[batch, kv_heads, keys, value_depth],
            ];
            case.check("attention", shapes, &|x| {
                let mut attention = plain.clone();
                if masks[0] {
                    attention = attention.key_padding(&beside(&padding, &x[0])?);
                }
                if masks[1] {
                    attention = attention.mask(&beside(&bias, &x[0])?);
                }
                attention.forward(&x[0], &x[1], &x[2])
            });
        }
        let shapes: &[&[usize]] = &[&[1, 2, 5, 8], &[1, 2, 5, 8], &[2, 5, 5]];
        case.check("capped attention with a learned bias", shapes, &|x| {
            ops::Attention::new().softcap(3.).mask(&x[2]).forward(&x[0], &x[1], &x[1])
        });
    });
}

#[test]
fn attention_to_packed_samples_where_their_heads_lie() {
    for_cases(|case| {
        let [batch, kv_heads, group] = [(); 3].map(|()| case.size(1..=2));
        let (keys, depth) = (case.choose(&[5, 90, 300]), case.choose(&[3, 16]));
        let mut starts = vec![vec![0; keys]; batch];
        for (row, token) in (0..batch).flat_map(|row| (1..keys).map(move |token| (row, token))) {
            starts[row][token] =
                if case.size(0..=70) == 0 { token } else { starts[row][token - 1] };
        }
        let plain = ops::Attention::new().causal(case.flag()).window(case.choose(&[4, 70, 1000]));
        let plain = plain.dropout(case.choose(&[0., 0.2]));
        let packed = |x: &Tensor| {
            candle::Result::Ok(plain.clone().starts(&ops::Starts::new(&starts, x.device())?))
        };
        let (heads, queries) = (kv_heads * group, case.size(1..=keys));
        let shapes: &[&[usize]] = &[
            &[batch, queries, heads, depth],
            &[batch, keys, kv_heads * depth],
            &[batch, keys, kv_heads * 8],
        ];
        case.check("merged heads", shapes, &|x| {
            packed(&x[0])?.forward_merged(&x[0], &x[1], &x[2], heads)
        });
        let qkv: &[&[usize]] = &[&[batch, keys, 3 * kv_heads * depth]];
        case.check("one projection", qkv, &|x| packed(&x[0])?.forward_qkv(&x[0], kv_heads));
        case.check("a window", qkv, &|x| plain.forward_qkv(&x[0], kv_heads));
        case.check("a cap", &[&[batch, 4, 3 * kv_heads * depth]], &|x| {
            plain.clone().softcap(3.).forward_qkv(&x[0], kv_heads)
        });
    });
}

#[test]
fn an_output_layer_with_any_number_of_classes_and_its_loss() {
    for_cases(|case| {
        let (rows, width, classes) = (case.size(2..=20), case.choose(&[7, 16]), case.size(2..=40));
        let (labels, at_a_time) = (case.indices(&[rows], classes), case.choose(&[3, 99]));
        let is_transposed = case.flag();
        case.check(
            "linear_cross_entropy",
            &[&[rows, width], &[classes, width], &[classes]],
            &|x| {
                let (weight, bias) = ((&x[1] / 4.)?, Some(x[2].clone()));
                let head = match is_transposed {
                    true => nn::Linear::transposed(weight.t()?, bias),
                    false => nn::Linear::new(weight, bias),
                };
                nn::loss::linear_cross_entropy_by(
                    at_a_time,
                    &x[0],
                    &head,
                    &beside(&labels, &x[0])?,
                )?
                .to_dtype(x[0].dtype())
            },
        );
    });
}

/// The patches of each of the two pictures take 69 MB, which is more than half of what is unfolded at a time.
#[test]
fn a_convolution_in_several_slices() {
    let gpu = gpu();
    Case::in_f32(&gpu.device).check("conv2d", &[&[2, 4, 153, 153], &[2, 4, 15, 15]], &|x| {
        nn::Conv2d::new(x[1].clone(), None, Default::default()).forward(&x[0])
    });
}

#[test]
fn gradients_of_tensor_methods() {
    for_cases(|case| {
        case.types = &TYPES[..1];
        let dims = [case.size(2..=3), case.size(2..=5), 6, 6];
        let picked = case.indices(&[7], dims[0]);
        let methods: [(&str, Function); 9] = [
            ("narrow and cat", &|x| {
                Tensor::cat(&[x[0].narrow(2, 1, 3)?, x[0].narrow(2, 0, 2)?, x[0].sin()?], 2)
            }),
            ("index_select", &|x| x[0].index_select(&beside(&picked, &x[0])?, 0)),
            ("max with ties", &|x| (&x[0] - x[0].detach())?.max(D::Minus1)),
            ("ops::max with ties", &|x| ops::max(&(&x[0] - x[0].detach())?, 1)),
            ("matmul", &|x| x[0].matmul(&x[0].t()?)),
            ("broadcast", &|x| x[0].broadcast_mul(&x[0].mean_keepdim(1)?)),
            ("conv2d", &|x| {
                x[0].conv2d(&x[0].narrow(2, 0, 3)?.narrow(3, 0, 3)?.contiguous()?, 1, 2, 1, 1)
            }),
            ("max_pool2d", &|x| x[0].max_pool2d(2)),
            ("avg_pool2d", &|x| x[0].avg_pool2d(2)?.upsample_nearest2d(5, 7)),
        ];
        for (name, method) in methods {
            case.check(name, &[&dims], method);
        }
    });
}

#[test]
fn second_derivatives() {
    for_cases(|case| {
        case.types = &[(DType::F32, 1e-4)];
        let labels = case.indices(&[2], 3);
        case.check("gradient penalty", &[&[2, 2, 5, 5], &[4, 2, 3, 3], &[9], &[3, 9]], &|x| {
            let image = nn::Conv2d::new(x[1].clone(), None, Default::default()).forward(&x[0])?;
            let tokens =
                ops::rms_norm(&ops::flatten_from(&ops::dropout(&image, 0.1)?, 2)?, &x[2], 1e-5)?;
            let [heads] = ops::split_heads(&tokens, 3)?;
            let mixed = ops::merge_heads(&ops::Attention::new().forward(&heads, &heads, &heads)?)?;
            let head = nn::seq().add(nn::Linear::new(x[3].clone(), None)).add(Activation::Silu);
            let logits = head.forward(&ops::mean(&ops::add(&tokens, &ops::relu(&mixed)?)?, 1)?)?;
            let loss = nn::loss::cross_entropy(&logits, &labels)?;
            let [slope] = autograd::Grad::of(&loss).create_graph(true).wrt([&x[0]])?;
            Ok(slope)
        });
        case.check("penalty on pooled groups", &[&[2, 4, 4, 4], &[4], &[4]], &|x| {
            let normed =
                nn::GroupNorm::new(x[1].clone(), x[2].clone(), 4, 2, 1e-5)?.forward(&x[0])?;
            let pooled = ops::max_pool2d(&normed, 2)?;
            let [slope] = autograd::Grad::of(&pooled.sqr()?).create_graph(true).wrt([&x[0]])?;
            Ok(slope)
        });
    });
}

#[test]
fn choosing_scattering_and_summing_over_paths() {
    use ops::Combine::*;
    for_cases(|case| {
        let dims @ [rows, len, cols] = [case.size(1..=3), case.size(4..=40), case.size(3..=9)];
        let (ids, mask) = (case.indices(&[len], 3), case.indices(&[len, 1], 2));
        let (combine, include_self) = (case.choose(&[Sum, Mean, Max, Min]), case.flag());
        case.check("cumsum", &[&dims], &|x| ops::cumsum(&x[0], 1));
        case.check("index_select", &[&dims], &|x| ops::index_select(&x[0], &ids, 2));
        case.check("topk", &[&dims], &|x| Ok(ops::topk(&x[0], 3, 1)?.values));
        case.check("masked_fill", &[&dims], &|x| ops::masked_fill(&x[0], &mask, 0.5));
        case.check("einsum", &[&dims, &[len, len]], &|x| {
            ops::einsum("bij,ii->jb", &[&x[0], &x[1]])
        });
        case.check("scatter_reduce", &[&[rows, 4, cols], &dims], &|x| {
            ops::scatter_reduce(&x[0], &ids, &x[1], 1, combine, include_self)
        });
        case.check("segment_softmax", &[&[len, cols]], &|x| ops::segment_softmax(&x[0], &ids, 3));
        case.check("kl_div", &[&dims, &dims], &|x| nn::loss::kl_div_with_log_target(&x[0], &x[1]));
        let mode = case.choose(&[nn::BagMode::Sum, nn::BagMode::Mean, nn::BagMode::Max]);
        let offsets = Tensor::new(&[0u32, 3, 3], CPU).unwrap();
        let shapes: [&[usize]; 2] = [&[3, cols], &[len]];
        case.check("embedding_bag", &shapes[..1 + usize::from(mode == nn::BagMode::Sum)], &|x| {
            let layer = nn::EmbeddingBag::new(x[0].clone(), mode).padding_idx(Some(1));
            layer.forward_bags(&ids, Some(&offsets), x.get(1))
        });
        let (labels, frames, lengths) =
            (case.indices(&[rows, 3], 2), case.indices(&[rows], len), case.indices(&[rows], 4));
        let ctc = nn::loss::Ctc::new().blank(2).zero_infinity(true);
        case.check("ctc", &[&dims], &|x| ctc.forward(&x[0], &labels, &frames, &lengths));
    });
}

#[test]
fn multihead_attention_to_itself_and_to_other_tokens() {
    for_cases(|case| {
        let (queries, keys, is_self) = (case.size(1..=9), case.size(1..=9), case.flag());
        let shapes: [&[usize]; 6] =
            [&[2, queries, 8], &[2, keys, 8], &[24, 8], &[24], &[8, 8], &[8]];
        case.check("multihead attention", &shapes, &|x| {
            let names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"];
            let scaled = x[2..].iter().map(|weight| (weight * 0.25).unwrap());
            let vb = VarBuilder::from_tensors(
                names.map(String::from).into_iter().zip(scaled).collect(),
                x[0].dtype(),
                x[0].device(),
            );
            let (layer, masks) = (nn::multihead_attention(8, 2, 0.1, vb)?, ops::Attention::new());
            let query = layer.forward(&x[0], &x[1], &x[1], &masks, true)?;
            if is_self { layer.forward(&query, &query, &query, &masks, true) } else { Ok(query) }
        });
    });
}

#[test]
fn a_transformer_encoder_layer() {
    for_cases(|case| {
        let (tokens, norm_first) = (case.size(1..=9), case.flag());
        let config =
            nn::TransformerConfig::new(8, 2).dim_feedforward(12).activation(Activation::Gelu);
        let config = config.norm_first(norm_first);
        let store = nn::ParamStore::new(0);
        store.build(|vb| nn::transformer_encoder_layer(config, vb)).unwrap();
        case.check("encoder layer", &[&[2, tokens, 8]], &|x| {
            let named =
                store.named_tensors().into_iter().map(|(name, weight)| (name, weight.detach()));
            let vb = VarBuilder::from_tensors(named.collect(), x[0].dtype(), x[0].device());
            nn::transformer_encoder_layer(config, vb)?.forward_t(&x[0], true)
        });
    });
}

#[test]
fn empty_batches_give_zeros() {
    for_cases(|case| {
        case.check("linear", &[&[0, 3], &[2, 3], &[2]], &|x| {
            nn::Linear::new(x[1].clone(), Some(x[2].clone())).forward(&ops::gelu(&x[0])?)
        });
    });
}
