//! Every layer over random shapes and strides: its gradients against finite differences, and its
//! composed form and every instruction set against those.

use std::sync::LazyLock;

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use proptest::prelude::*;
use rand::Rng as _;

use super::{assert_close, cases, values};
use crate::context::Isa;
use crate::loss::{CrossEntropy, Reduction};
use crate::parallel::{ThreadPool, with_threads};
use crate::{Rng, *};

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| ThreadPool::new(2).unwrap());

/// An input, and which of a few views it is of its storage.
struct Operand {
    storage: Tensor,
    view: usize,
}

impl Operand {
    fn new(dims: &[usize], rng: &mut Rng) -> Self {
        let view = rng.random_range(0..4);
        let mut stored = dims.to_vec();
        match view {
            1 => stored.reverse(),
            2 => stored[0] += 1,
            3 => *stored.last_mut().unwrap() += 1,
            _ => {}
        }
        Self {
            storage: rng.randn(stored, &Device::Cpu).unwrap().to_dtype(DType::F64).unwrap(),
            view,
        }
    }

    fn view_of(&self, storage: &Tensor) -> Result<Tensor> {
        let without_first = |axis: usize| storage.narrow(axis, 1, storage.dims()[axis] - 1);
        match self.view {
            1 => storage.permute((0..storage.rank()).rev().collect::<Vec<_>>()),
            2 => without_first(0),
            3 => without_first(storage.rank() - 1),
            _ => Ok(storage.clone()),
        }
    }
}

fn check(seed: u64, shapes: &[&[usize]], layer: impl Fn(&[Tensor]) -> Result<Tensor>) {
    let mut rng = Rng::new(seed);
    let operands: Vec<_> = shapes.iter().map(|dims| Operand::new(dims, &mut rng)).collect();
    let stored: Vec<_> = operands.iter().map(|operand| operand.storage.clone()).collect();
    let forward = |stored: &[Tensor]| {
        let inputs: Vec<_> = operands
            .iter()
            .zip(stored)
            .map(|(operand, storage)| operand.view_of(storage).unwrap())
            .collect();
        let output = context::with_rng(Rng::new(seed), || layer(&inputs)).unwrap();
        let weights = Rng::new(1)
            .randn(output.shape(), &Device::Cpu)
            .unwrap()
            .to_dtype(output.dtype())
            .unwrap();
        ((&output * weights).unwrap().sum_all().unwrap(), output)
    };
    let run = |dtype: DType| {
        let vars: Vec<_> = stored
            .iter()
            .map(|storage| {
                Var::from_tensor(&storage.to_dtype(dtype).unwrap()).unwrap().into_inner()
            })
            .collect();
        let (loss, output) = forward(&vars);
        assert!(output.is_contiguous());
        let gradients = crate::autograd::backward(&loss).unwrap();
        let by_candle = loss.backward().unwrap();
        for var in &vars {
            let [candles, ours] =
                [&by_candle, &gradients].map(|store| values(store.get(var).unwrap()));
            assert_close(
                "Tensor::backward",
                &candles,
                &ours,
                if dtype == DType::F64 { 1e-9 } else { 1e-4 },
            );
        }
        let gradients =
            vars.iter().map(|var| values(gradients.get(var).expect("every input gets a gradient")));
        (
            output.dims().to_vec(),
            std::iter::once(values(&output)).chain(gradients).collect::<Vec<_>>(),
        )
    };

    let expected = with_threads(1, || run(DType::F64));
    for (input, gradient) in expected.1[1..].iter().enumerate() {
        let direction =
            rng.randn(stored[input].shape(), &Device::Cpu).unwrap().to_dtype(DType::F64).unwrap();
        let loss_at = |step: f64| {
            let mut moved = stored.clone();
            moved[input] = (&stored[input] + (&direction * step).unwrap()).unwrap();
            values(&with_threads(1, || forward(&moved)).0)[0]
        };
        let claimed = gradient.iter().zip(values(&direction)).map(|(a, b)| a * b).sum();
        assert_close(
            &format!("slope of input {input}"),
            &[claimed],
            &[(loss_at(1e-7) - loss_at(-1e-7)) / 2e-7],
            1e-5,
        );
    }
    let compare = |what: String, found: (Vec<usize>, Vec<Vec<f64>>), tolerance| {
        assert_eq!(found.0, expected.0, "{what}");
        for (index, (found, expected)) in found.1.iter().zip(&expected.1).enumerate() {
            assert_close(&format!("{what}, result {index}"), found, expected, tolerance);
        }
    };
    compare("composed".into(), context::composed(|| run(DType::F64)), 1e-9);
    for (threads, isa) in (1..).zip(Isa::available().into_iter().rev()) {
        let found = POOL.enter(|| {
            with_threads(threads + seed as usize % 2, || context::with_isa(isa, || run(DType::F32)))
        });
        compare(format!("{isa:?}"), found, 1e-4);
    }
}

fn batch_norm_of(x: &[Tensor], remove_mean: bool) -> Result<BatchNorm> {
    let channels = x[1].elem_count();
    let dtype = x[1].dtype();
    let tensors = [("weight", x[1].clone()), ("bias", x[2].clone())];
    let statistics = [("running_mean", 0.3), ("running_var", 1.7)].map(|(name, value)| {
        (name, Tensor::full(value, channels, &Device::Cpu).unwrap().contiguous().unwrap())
    });
    let vb = VarBuilder::from_tensors(
        tensors.into_iter().chain(statistics).map(|(name, t)| (name.into(), t)).collect(),
        dtype,
        &Device::Cpu,
    );
    batch_norm(channels, BatchNormConfig { remove_mean, ..Default::default() }, vb)
}

pub(super) const ACTIVATIONS: [Activation; 13] = {
    use Activation::*;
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

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn linear_layers(seed: u64, batch in 1..4usize, rows in 1..9usize, inputs in 1..40usize, outputs in 1..70usize) {
        check(seed, &[&[batch, rows, inputs], &[outputs, inputs], &[outputs]], |x| Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0]));
        check(seed, &[&[rows, inputs], &[inputs, outputs], &[outputs]], |x| Linear::transposed(x[1].clone(), Some(x[2].clone())).forward(&x[0]));
        check(seed, &[&[inputs], &[outputs, inputs]], |x| Linear::new(x[1].clone(), None).forward(&x[0]));
        check(seed, &[&[batch, 1, rows, inputs], &[2, inputs, outputs]], |x| ops::matmul(&x[0], &x[1]));
        check(seed, &[&[batch, rows, inputs], &[inputs, outputs]], |x| ops::matmul(&x[0], &x[1]));
    }

    #[test]
    fn convolutions(
        seed: u64,
        (batch, groups, inputs, outputs) in (1..4usize, 1..4usize, 1..4usize, 1..7usize),
        (rows, cols, extra_height, extra_width) in (1..4usize, 1..4usize, 0..5usize, 0..5usize),
        (padding, stride, dilation) in (0..3usize, 1..4usize, 1..3usize),
    ) {
        let height = (rows - 1) * dilation + 1 + extra_height;
        let width = (cols - 1) * dilation + 1 + extra_width;
        let conv2d = |groups| move |x: &[Tensor]| {
            let config = Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
            Conv2d::new(x[1].clone(), x.get(2).cloned(), config).forward(&x[0])
        };
        let all_in = groups * inputs;
        let all_out = groups * outputs;
        check(seed, &[&[batch, all_in, height, width], &[all_out, inputs, rows, cols], &[all_out]], conv2d(groups));
        check(seed, &[&[batch, all_out, height, width], &[all_out, 1, rows, cols]], conv2d(all_out));
        check(seed, &[&[batch, all_in, width], &[all_out, inputs, cols], &[all_out]], |x| {
            let config = Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
            Conv1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        });
        let output_padding = seed as usize % stride.max(dilation);
        let height = height + 2 * padding;
        let width = width + 2 * padding;
        check(seed, &[&[batch, all_in, width], &[all_in, outputs, cols], &[all_out]], |x| {
            let config = ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups };
            ConvTranspose1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        });
        check(seed, &[&[batch, inputs, height, width], &[inputs, outputs, rows, cols]], |x| {
            ConvTranspose2d::new(x[1].clone(), None, ConvTranspose2dConfig { padding, output_padding, stride, dilation }).forward(&x[0])
        });
    }

    #[test]
    fn pooling_and_upsampling(
        seed: u64,
        dims in (1..4usize, 1..20usize, 4..9usize, 4..9usize),
        size in (1..5usize, 1..5usize),
        stride in (1..4usize, 1..4usize),
        target in (1..12usize, 1..12usize),
        flag: bool,
    ) {
        let shape = &[&<[usize; 4]>::from(dims)[..]];
        let padding = if flag { (size.0 / 2, size.1 / 2) } else { (0, 0) };
        check(seed, shape, |x| MaxPool2d::new(size).stride(stride).padding(padding).forward(&x[0]));
        check(seed, shape, |x| AvgPool2d::new(size).stride(stride).padding(padding).count_include_pad(seed % 2 == 0).forward(&x[0]));
        check(seed, shape, |x| AdaptiveMaxPool2d::new(target).forward(&x[0]));
        check(seed, shape, |x| AdaptiveAvgPool2d::new(target).forward(&x[0]));
        check(seed, shape, |x| ops::upsample_bilinear2d(&x[0], target.0, target.1, flag));
        check(seed, shape, |x| Upsample2d::by_factor(stride, Interpolation::Nearest).forward(&x[0]));
        check(seed, &[&[dims.0, dims.1, dims.2]], |x| ops::upsample_nearest1d(&x[0], target.0));
    }

    #[test]
    fn norms(seed: u64, batch in 2..5usize, groups in 1..4usize, size in 2..8usize, side in 3..7usize, train: bool, centre: bool) {
        let channels = groups * size;
        let (image, vector): (&[usize], &[usize]) = (&[batch, channels, side, side + 1], &[channels]);
        for dims in [image, &[batch + 3, channels], &[batch, channels, side]] {
            check(seed, &[dims, vector, vector], |x| batch_norm_of(x, centre)?.forward_t(&x[0], train));
        }
        check(seed, &[image, vector, vector], |x| GroupNorm::new(x[1].clone(), x[2].clone(), channels, groups, 1e-5)?.forward(&x[0]));
        let tokens: &[usize] = &[batch, side, channels + 2];
        check(seed, &[tokens, &tokens[2..], &tokens[2..]], |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5));
        check(seed, &[tokens, &tokens[2..]], |x| ops::rms_norm(&x[0], &x[1], 1e-5));
    }

    #[test]
    fn fused_runs_equal_their_layers(seed: u64, channels in 1..20usize, size in 1..4usize, train: bool, relu: bool, pool: bool) {
        let shapes: &[&[usize]] = &[&[3, 2, 7, 6], &[channels], &[channels], &[channels, 2, 2, 2]];
        let pooling = MaxPool2d::new(size).stride(2).padding(size / 2);
        let layers = |x: &[Tensor]| Ok::<_, candle_core::Error>((Conv2d::new(x[3].clone(), None, Default::default()), batch_norm_of(x, true)?));
        check(seed, shapes, |x| {
            let (conv, norm) = layers(x)?;
            let net = seq_t().add(conv).add(norm);
            let net = if relu { net.add(Activation::Relu) } else { net };
            let fused = if pool { net.add(pooling) } else { net }.forward_t(&x[0], train)?;
            let (conv, norm) = layers(x)?;
            let by_hand = x[0].apply(&conv)?.apply_t(&norm, train)?.apply(&relu.then_some(&Activation::Relu))?.apply(&pool.then_some(&pooling))?;
            assert_close("fused", &values(&fused), &values(&by_hand), 1e-6);
            fused + (by_hand * 0.5)?
        });
    }

    #[test]
    fn pointwise_layers(seed: u64, rows in 1..5usize, half in 1..20usize, which in 0..ACTIVATIONS.len()) {
        let dims: &[usize] = &[rows, 2 * half];
        for activation in [ACTIVATIONS[which], ACTIVATIONS[(which + 6) % ACTIVATIONS.len()]] {
            check(seed, &[dims], |x| activation.forward(&(&x[0] * 3.)?));
        }
        check(seed, &[dims], |x| (ops::tanh(&x[0])? + ops::softplus(&x[0])?)? + ops::abs(&x[0])?);
        check(seed, &[dims, &dims[1..]], |x| PReLU::new(x[1].clone(), false).forward(&x[0]));
        check(seed, &[dims], |x| ops::dropout(&x[0], 0.4));
        check(seed, &[dims, dims, &dims[1..]], |x| ops::add(&ops::add(&x[0], &x[1])?, &x[2]));
    }

    #[test]
    fn reductions(seed: u64, dims in (1..4usize, 1..20usize, 1..20usize), dim in 0..3usize) {
        let shape = &[&<[usize; 3]>::from(dims)[..]];
        check(seed, shape, |x| ops::softmax(&x[0], dim));
        check(seed, shape, |x| ops::log_softmax(&x[0], dim));
        check(seed, shape, |x| ops::sum(&x[0], dim)? + ops::mean(&x[0], dim)?);
        check(seed, shape, |x| ops::max(&x[0], dim)? - (ops::min(&x[0], dim)? * 0.5)?);
        check(seed, shape, |x| ops::norm(&x[0]));
        check(seed, shape, |x| ops::flatten_from(&ops::transpose(&x[0])?, 1));
    }

    #[test]
    fn attention(
        seed: u64,
        (batch, kv_heads, group, depth) in (1..3usize, 1..3usize, 1..3usize, 1..10usize),
        queries in prop_oneof![4 => 1..20usize, 1 => 97..110usize],
        keys in prop_oneof![4 => 1..20usize, 1 => 97..110usize],
        (causal, padded, masked, drops) in any::<(bool, bool, bool, bool)>(),
    ) {
        let coin = |dims: &[usize]| Rng::new(seed).rand(dims, &Device::Cpu).unwrap().lt(0.7).unwrap();
        let mut options = ops::Attention::new().causal(causal).dropout(if drops { 0.3 } else { 0. });
        options = if padded { options.key_padding(&coin(&[batch, keys])) } else { options };
        options = if masked { options.mask(&coin(&[kv_heads * group, queries, keys])) } else { options };
        let shapes: [&[usize]; 3] = [&[batch, kv_heads * group, queries, depth], &[batch, kv_heads, keys, depth], &[batch, kv_heads, keys, depth + 1]];
        check(seed, &shapes, |x| options.forward(&x[0], &x[1], &x[2]));
        check(seed, &[&[batch, keys % 20 + 1, 3 * kv_heads * depth], &[keys % 20 + 1]], |x| {
            let [q, k, v] = ops::split_heads(&x[0], kv_heads)?;
            ops::merge_heads(&ops::sdpa(&q, &k, &v, Some(&x[1]), causal, 0.5, 2.)?)
        });
    }

    #[test]
    fn positions_and_ids(seed: u64, batch in 1..4usize, heads in 1..4usize, tokens in 1..6usize, half in 1..11usize, per_sample: bool) {
        let table = |purpose, like: &Tensor| {
            let dims = &[batch, tokens + 1, half][usize::from(!per_sample)..];
            Rng::keyed(seed, purpose, [0, 0]).randn(dims, &Device::Cpu)?.to_dtype(like.dtype())
        };
        for rope in [rotary_emb::rope, rotary_emb::rope_i] {
            check(seed, &[&[batch, heads, tokens, 2 * half]], |x| rope(&x[0], &table("cos", &x[0])?, &table("sin", &x[0])?));
        }
        check(seed, &[&[batch, tokens, heads, 2 * half]], |x| rotary_emb::rope_thd(&x[0], &table("cos", &x[0])?, &table("sin", &x[0])?));
        let ids = (Rng::new(seed).rand((batch, 7), &Device::Cpu)? * tokens as f64)?.to_dtype(DType::I64)?.t()?;
        check(seed, &[&[tokens, half]], |x| Embedding::new(x[0].clone(), half).forward(&ids));
    }

    #[test]
    fn losses(seed: u64, samples in 2..9usize, classes in 1..40usize, smoothing in prop_oneof![Just(0.), 0.0..1.0], weighted: bool, reduction in 0..3usize) {
        let mut rng = Rng::new(seed);
        let labels: Vec<_> = (0..samples).map(|sample| if sample == 1 { -100 } else { rng.random_range(0..classes as i64) }).collect();
        let labels = Tensor::new(labels, &Device::Cpu)?;
        let options = CrossEntropy::new().label_smoothing(smoothing).reduction([Reduction::Mean, Reduction::Sum, Reduction::None][reduction]);
        let options = if weighted { options.class_weights(&(rng.rand(classes, &Device::Cpu)? + 0.5)?) } else { options };
        let dims: &[usize] = &[samples, classes];
        check(seed, &[dims], |x| options.forward(&x[0], &labels));
        check(seed, &[dims], |x| options.nll(&x[0], &labels));
        for loss in [loss::mse, loss::l1, loss::binary_cross_entropy_with_logit, |a: &Tensor, b: &Tensor| loss::huber(a, b, 0.8)] {
            check(seed, &[dims, dims], |x| loss(&x[0], &x[1]));
        }
    }
}
