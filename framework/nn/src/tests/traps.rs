//! The inputs on which Candle and candle-nn go wrong, with PyTorch's results.

use candle_core::{DType, Device, Module, Result, Tensor, Var};

use super::{assert_close, on_both_paths, ones, values, var};
use crate::*;

const CPU: &Device = &Device::Cpu;

fn gradient(output: Result<Tensor>, of: &Tensor) -> Vec<f64> {
    values(ops::sum_all(&output.unwrap()).unwrap().backward().unwrap().get(of).unwrap())
}

fn value(output: Result<Tensor>) -> Vec<f64> {
    values(&output.unwrap())
}

fn counting() -> Tensor {
    Tensor::arange(1f32, 9., CPU).unwrap().reshape((2, 2, 2)).unwrap()
}

#[test]
fn transposed_batches_are_read_correctly() {
    on_both_paths(|| {
        let transposed = counting().t().unwrap();
        assert_eq!(
            value(Linear::new(var(&[1., 0.], &[1, 2]).into_inner(), None).forward(&transposed)),
            [1., 2., 5., 6.]
        );
        assert_eq!(value(ops::matmul(&transposed, &var(&[1., 0.], &[2, 1]))), [1., 2., 5., 6.]);
        let kernel = var(&[1., 0.], &[2, 1, 1]).into_inner();
        assert_eq!(
            value(ConvTranspose1d::new(kernel, None, Default::default()).forward(&counting())),
            [1., 2., 5., 6.]
        );
    });
}

#[test]
fn conv1d_has_right_gradients_over_a_batch_and_takes_a_transposed_kernel() {
    on_both_paths(|| {
        let x = var(&[1., 2.], &[2, 1, 1]);
        let filters = var(&[1., 2.], &[2, 1, 1]);
        let first_channel = || {
            Conv1d::new(filters.as_tensor().clone(), None, Default::default())
                .forward(&x)?
                .narrow(1, 0, 1)
        };
        assert_eq!(
            [gradient(first_channel(), &filters), gradient(first_channel(), &x)],
            [[3., 0.], [1., 1.]]
        );
        let transposed = Conv1d::new(counting().t().unwrap(), None, Default::default());
        assert_eq!(
            value(transposed.forward(&var(&[1., 10., 100., 1000.], &[1, 2, 2]))),
            [4231., 8675.]
        );
    });
}

#[test]
fn pooling_gives_each_window_its_whole_gradient_once() {
    on_both_paths(|| {
        let rising = var(&[1., 2., 3., 4.], &[1, 1, 2, 2]);
        let tied = var(&[1.; 4], &[1, 1, 2, 2]);
        assert_eq!(gradient(ops::max_pool2d(&rising, 2), &rising), [0., 0., 0., 1.]);
        assert_eq!(gradient(ops::max_pool2d(&tied, 2), &tied), [1., 0., 0., 0.]);
        let odd = var(&[0., 1., 5., 0., 0., 0., 0., 0., 0., 0.], &[1, 1, 2, 5]);
        assert_eq!(
            gradient(ops::max_pool2d(&odd, 2), &odd),
            [0., 1., 1., 0., 0., 0., 0., 0., 0., 0.]
        );
        let nine = var(&[1.; 9], &[1, 1, 3, 3]);
        assert_eq!(
            gradient(ops::avg_pool2d(&nine, 2), &nine),
            [0.25, 0.25, 0., 0.25, 0.25, 0., 0., 0., 0.]
        );
    });
}

#[test]
fn an_upsampled_input_keeps_its_other_gradient() {
    on_both_paths(|| {
        let x = var(&[1.], &[1, 1, 1, 1]);
        let twice = |upsampled: Result<Tensor>| upsampled?.sum_all()? + x.sum_all()?;
        assert_eq!(gradient(twice(ops::upsample_nearest2d(&x, 2, 2)), &x), [5.]);
        assert_eq!(gradient(twice(ops::upsample_nearest1d(&x.squeeze(0).unwrap(), 4)), &x), [5.]);
    });
}

#[test]
fn norms_survive_a_large_mean() {
    on_both_paths(|| {
        let x = var(&[10_000., 10_001., 10_002., 10_003.], &[1, 4]);
        let expected = [-1.341_635, -0.447_212, 0.447_212, 1.341_635];
        let one = ones(&[1]);
        let zeros = |len| Tensor::zeros(len, DType::F32, CPU).unwrap();
        assert_close(
            "layer",
            &value(ops::layer_norm(&x, &ones(&[4]), &zeros(4), 1e-5)),
            &expected,
            1e-5,
        );
        assert_close(
            "group of rank 2",
            &value(GroupNorm::new(ones(&[4]), zeros(4), 4, 1, 1e-5).unwrap().forward(&x)),
            &expected,
            1e-5,
        );
        let norm = BatchNorm::new_no_bias(1, zeros(1), one, 1e-5).unwrap();
        assert_close("batch", &value(norm.forward_train(&x.t().unwrap())), &expected, 1e-5);
        assert!(
            norm.forward_train(&ones(&[1, 1])).unwrap_err().to_string().contains("too few values")
        );
    });
}

#[test]
fn kinks_and_ties_follow_pytorch() {
    on_both_paths(|| {
        let zero = var(&[0.], &[1]);
        let tied = var(&[2., 2., 1.], &[3]);
        for function in [ops::relu, ops::abs, ops::norm] {
            assert_eq!(gradient(function(&zero), &zero), [0.]);
        }
        assert_eq!(gradient(ops::max(&tied, 0), &tied), [1., 0., 0.]);
        assert_eq!(gradient(ops::min(&tied.neg().unwrap(), 0), &tied), [-1., 0., 0.]);
    });
}

#[test]
fn a_nan_is_never_hidden() {
    on_both_paths(|| {
        for pair in [[1., f32::NAN], [f32::NAN, 1.]] {
            let x = var(&pair, &[1, 1, 1, 2]);
            let outputs = [
                ops::max(&x, 3),
                ops::max_pool2d(&x, (1, 2)),
                ops::softmax_last_dim(&x),
                ops::relu(&x),
                ops::gelu_erf(&x),
                ops::tanh(&x),
            ];
            for (index, output) in outputs.into_iter().enumerate() {
                assert!(
                    value(output).iter().any(|value| value.is_nan()),
                    "output {index} of {pair:?}"
                );
            }
        }
    });
}

#[test]
fn every_integer_type_is_a_plain_index() {
    on_both_paths(|| {
        let logits = Tensor::zeros((2, 2), DType::F32, CPU).unwrap();
        let ignoring = [
            Tensor::new(&[0, u32::MAX], CPU),
            Tensor::new(&[0i64, -100], CPU),
            Tensor::new(&[0i32, -100], CPU),
        ];
        let sliced =
            Tensor::new(&[[0u32, 9], [1, 9]], CPU).unwrap().narrow(1, 0, 1).unwrap().squeeze(1);
        for labels in ignoring.into_iter().chain([sliced]) {
            assert_close(
                "loss",
                &value(loss::cross_entropy(&logits, &labels.unwrap())),
                &[2f64.ln()],
                1e-6,
            );
        }
        let last = Tensor::new(&[255u8], CPU).unwrap();
        assert_close(
            "loss",
            &value(loss::cross_entropy(&ones(&[1, 256]), &last)),
            &[256f64.ln()],
            1e-6,
        );
        let table = Tensor::arange(0f32, 256., CPU).unwrap().unsqueeze(1).unwrap();
        assert_eq!(value(Embedding::new(table, 1).forward(&last)), [255.]);
    });
}

#[test]
fn half_precision_accumulates_in_f32() {
    on_both_paths(|| {
        for dtype in [DType::F16, DType::BF16] {
            let half = |dims: &[usize]| Var::ones(dims, dtype, CPU).unwrap();
            let column = half(&[4096, 1]);
            let bias = half(&[1]);
            let logits = half(&[1, 4096]);
            assert_eq!(
                [value(ops::sum_all(&column)), value(ops::mean(&column, 0))],
                [[4096.], [1.]]
            );
            let layer = Linear::new(half(&[1, 1]).into_inner(), Some(bias.as_tensor().clone()));
            assert_eq!(gradient(layer.forward(&column), &bias), [4096.]);
            let loss = || loss::cross_entropy(&logits, &Tensor::new(&[0u32], CPU)?);
            assert_close("loss", &value(loss()), &[8.318], 4e-3);
            assert_eq!(gradient(loss(), &logits)[1], 1. / 4096.);
            let conv = Conv2d::new(half(&[1, 1, 64, 64]).into_inner(), None, Default::default());
            assert_eq!(value(conv.forward(&half(&[1, 1, 64, 64]))), [4096.]);
            let norm =
                ParamStore::new(0).with_dtype(dtype).build(|vb| batch_norm(1, 1e-5, vb)).unwrap();
            assert_eq!(norm.forward_train(&column).unwrap().dtype(), dtype);
            assert_close("running mean", &values(norm.running_mean()), &[0.1], 1e-7);
        }
    });
}

#[test]
fn a_long_sum_keeps_its_precision() {
    let tenths = (ones(&[1_000_000, 2]) * 0.1).unwrap();
    assert_close("columns", &value(ops::sum(&tenths, 0)), &[1e5, 1e5], 1e-6);
    assert_close("all", &value(ops::sum_all(&tenths)), &[2e5], 1e-6);
}

#[test]
fn extreme_inputs_have_finite_results() {
    on_both_paths(|| {
        for (logit, target, expected, slope) in
            [(17., 1., 0., 0.), (17., 0., 17., 1.), (-89., 0., 0., 0.), (-89., 1., 89., -1.)]
        {
            let logit = var(&[logit], &[1]);
            let loss = || loss::binary_cross_entropy_with_logit(&logit, &var(&[target], &[1]));
            assert_close(
                "bce",
                &[value(loss())[0], gradient(loss(), &logit)[0]],
                &[expected, slope],
                1e-6,
            );
        }
        let hundred = var(&[100.], &[1]);
        assert_close("mish", &gradient(ops::mish(&hundred), &hundred), &[1.], 1e-6);
        assert_close(
            "selu",
            &gradient(ops::selu(&hundred, 1.6733, 1.0507), &hundred),
            &[1.0507],
            1e-6,
        );
        let large =
            Var::from_tensor(&Tensor::new(&[41f32], CPU).unwrap().to_dtype(DType::F16).unwrap())
                .unwrap();
        assert_eq!(
            [gradient(ops::gelu(&large), &large), gradient(ops::gelu_erf(&large), &large)],
            [[1.], [1.]]
        );
        assert_eq!(value(ops::dropout(&hundred, 1.)), [0.]);
    });
}

#[test]
fn an_oversized_kernel_is_an_error() {
    let result =
        Conv2d::new(ones(&[1, 1, 5, 5]), None, Default::default()).forward(&ones(&[1, 1, 2, 2]));
    assert!(result.unwrap_err().to_string().contains("the kernel is larger than the padded input"));
}

#[test]
fn initialisers_are_pytorchs_and_parameters_keep_their_order() -> Result<()> {
    let store = ParamStore::new(0);
    let layer = store.build(|vb| {
        conv2d(16, 500, 3, Default::default(), vb.pp("z")).and(linear(100, 500, vb.pp("a")))
    })?;
    let weights = values(layer.weight());
    assert_close(
        "deviation",
        &[(weights.iter().map(|w| w * w).sum::<f64>() / 50_000.).sqrt()],
        &[0.0577],
        1e-3,
    );
    let parameters = store.parameters();
    let largest: Vec<_> = parameters
        .iter()
        .map(|p| values(p.tensor()).iter().fold(0., |max, value| value.abs().max(max)))
        .collect();
    assert_close("bounds", &largest, &[1. / 12., 1. / 12., 0.1, 0.1], 1e-3);
    assert_eq!(
        parameters.iter().map(Parameter::name).collect::<Vec<_>>(),
        ["z.weight", "z.bias", "a.weight", "a.bias"]
    );
    Ok(())
}

#[test]
fn data_gets_no_gradient() -> Result<()> {
    let x = ones(&[2, 2]);
    let weight = var(&[1., 2.], &[1, 2]);
    let gradients = Linear::new(weight.as_tensor().clone(), None).forward(&x)?.backward()?;
    assert!(gradients.get(&x).is_none());
    assert!(!gradients.get(&weight).unwrap().is_variable());
    Ok(())
}

#[test]
fn a_long_chain_fits_the_stack_of_a_pool() -> Result<()> {
    let x = var(&[1.], &[1]);
    let found = parallel::ThreadPool::new(1)?
        .enter(|| gradient((0..50_000).try_fold(x.as_tensor().clone(), |sum, _| sum + &*x), &x));
    assert_eq!(found, [50_001.]);
    Ok(())
}

#[test]
fn an_optimizer_takes_its_step_by_our_backward_pass() -> Result<()> {
    let x = var(&[1., 9., 2., 3.], &[1, 1, 2, 2]);
    SGD::new(vec![x.clone()], 1.)?.backward_step(&x.max_pool2d(2)?)?;
    assert_eq!(values(&x), [1., 8., 2., 3.]);
    Ok(())
}

#[test]
fn infinite_terms_make_no_nan() -> Result<()> {
    let never = f32::NEG_INFINITY;
    let slopes = |y: &Tensor, x: &Tensor| autograd::grad(y, [x]).map(|[slopes]| values(&slopes));
    let x = var(&[0., 0., never], &[3]);
    let products = ops::cumsum(&x, 0)?.exp()?;
    assert_eq!([values(&products), slopes(&products, &x)?], [[1., 1., 0.], [2., 1., 0.]]);
    let rows = Tensor::arange(1f32, 11., CPU)?.reshape((2, 5))?;
    assert_eq!(value(ops::cumsum(&rows, 1)), [1., 3., 6., 10., 15., 6., 13., 21., 30., 40.]);
    assert_eq!(value(ops::cumsum(&rows, 0)), [1., 2., 3., 4., 5., 7., 9., 11., 13., 15.]);

    let x = var(&[never, never, 1000., never, 1., 1.], &[3, 2]);
    let sums = ops::log_sum_exp(&x, 1)?;
    assert_eq!(values(&sums)[..2], [f64::NEG_INFINITY, 1000.]);
    assert_close("sum", &values(&sums)[2..], &[1. + 2f64.ln()], 1e-6);
    assert_eq!(slopes(&sums, &x)?, [0., 0., 1., 0., 0.5, 0.5]);
    Ok(())
}
