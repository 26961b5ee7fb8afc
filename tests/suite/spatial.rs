//! Convolutions and pooling with settings for each axis, and the norms of instances and weights, against PyTorch's
//! values, gradients and names; see `fixtures/spatial_layers.py`.

use std::collections::HashMap;

use candle_lightning::candle::{ModuleT, Result, Tensor, Var};
use candle_lightning::nn::*;

use crate::support::{assert_close, fixture, values};

fn layer(case: &str, vb: VarBuilder) -> Result<SequentialT> {
    let plain = InstanceNormConfig::default();
    let one = seq_t();
    Ok(match case {
        "conv2d" => {
            let config = ConvConfig::new().stride((2, 1)).padding((0, 2)).dilation((1, 2));
            one.add(conv2d_per_axis(4, 6, (2, 3), config.groups(2), vb)?)
        }
        "conv_transpose2d" => {
            let config = ConvTransposeConfig::new().stride((2, 1)).padding((1, 0)).dilation((1, 2));
            one.add(conv_transpose2d_per_axis(
                4,
                2,
                (3, 2),
                config.output_padding((1, 0)).groups(2),
                vb,
            )?)
        }
        "conv3d" => {
            let config = ConvConfig::new().stride((2, 1, 3)).padding((1, 2, 0)).dilation((1, 2, 1));
            one.add(conv3d(4, 3, (2, 3, 2), config, vb)?)
        }
        "conv3d depthwise" => {
            let config = ConvConfig::new().stride((1, 2, 2)).padding(1).groups(4);
            one.add(conv3d_no_bias(4, 4, 3, config, vb)?)
        }
        "conv_transpose3d" => {
            let config = ConvTransposeConfig::new().stride((2, 1, 1)).padding((1, 0, 1)).groups(2);
            one.add(conv_transpose3d(4, 2, (2, 1, 3), config.output_padding((1, 0, 0)), vb)?)
        }
        "max_pool2d" => one.add(MaxPool2d::new((2, 3)).stride((1, 2)).padding(1).dilation((3, 2))),
        "max_pool3d" => one.add(
            MaxPool3d::new((2, 3, 2)).stride((1, 2, 2)).padding((1, 1, 0)).dilation((2, 1, 2)),
        ),
        "avg_pool3d" => one.add(AvgPool3d::new((2, 3, 2)).stride((1, 2, 3)).padding((1, 1, 0))),
        "avg_pool3d inside" => {
            one.add(AvgPool3d::new(3).stride(2).padding(1).count_include_pad(false))
        }
        "adaptive_max_pool3d" => one.add(AdaptiveMaxPool3d::new((2, 3, 2))),
        "adaptive_avg_pool3d" => one.add(AdaptiveAvgPool3d::new((2, 3, 2))),
        "adaptive_avg_pool3d global" => one.add(AdaptiveAvgPool3d::new(1)),
        "instance_norm1d" => one.add(instance_norm1d(
            4,
            InstanceNormConfig { track_running_stats: true, ..plain },
            vb,
        )?),
        "instance_norm2d" => {
            one.add(instance_norm2d(4, InstanceNormConfig { eps: 0.1, ..plain }, vb)?)
        }
        "instance_norm3d" => {
            one.add(instance_norm3d(4, InstanceNormConfig { affine: true, ..plain }, vb)?)
        }
        "sequence" => {
            let tracking = InstanceNormConfig {
                affine: true,
                track_running_stats: true,
                momentum: 0.3,
                ..plain
            };
            let first = |vb: VarBuilder| conv3d(4, 3, 2, Default::default(), vb);
            let last = |vb: VarBuilder| conv_transpose3d(3, 2, 1, Default::default(), vb);
            one.add(spectral_norm(Default::default(), vb.pp(0), first)?)
                .add(instance_norm3d(3, tracking, vb.pp(1))?)
                .add(MaxPool3d::new((1, 1, 2)))
                .add(weight_norm(0, vb.pp(3), last)?)
                .add(AdaptiveAvgPool3d::new(1))
        }
        "weight_norm linear" => one.add(weight_norm(0, vb, |vb| linear(5, 3, vb))?),
        "weight_norm conv1d" => {
            one.add(weight_norm(2, vb, |vb| conv1d(4, 2, 3, Default::default(), vb))?)
        }
        "spectral_norm linear" => {
            let twice = SpectralNormConfig { n_power_iterations: 2, ..Default::default() };
            one.add(spectral_norm(twice, vb, |vb| linear(5, 6, vb))?)
        }
        "spectral_norm conv_transpose1d" => {
            let build = |vb: VarBuilder| conv_transpose1d(4, 3, 2, Default::default(), vb);
            one.add(spectral_norm(Default::default(), vb, build)?)
        }
        _ => panic!("the fixture has a case {case}"),
    })
}

/// Those of the `tensors` whose names start with `prefix`, by the rest of their names.
fn under(prefix: &str, tensors: &HashMap<String, Tensor>) -> HashMap<String, Tensor> {
    let strip = |(name, tensor): (&String, &Tensor)| {
        Some((name.strip_prefix(prefix)?.into(), tensor.clone()))
    };
    tensors.iter().filter_map(strip).collect()
}

fn assert_matches(case: &str, expected: &HashMap<String, Tensor>) -> Result<()> {
    let compare = |name: &str, found: &Tensor| {
        let what = format!("{case}, {name}");
        assert_eq!(found.dims(), expected.get(name).expect(&what).dims(), "{what}");
        assert_close(&what, &values(found), &values(&expected[name]), 1e-5);
    };
    let store = ParamStore::new(0).with_pretrained(under("before/", expected));
    let layer = store.build(|vb| layer(case, vb))?;
    let x = Var::from_tensor(&expected["input"])?;
    let calls = [
        layer.forward_t(&x, true)?,
        layer.forward_t(&x.sqr()?, true)?,
        layer.forward_t(&x, false)?,
    ];
    let output = Tensor::stack(&calls, 0)?;
    compare("output", &output);
    let gradients = autograd::backward(&(output * &expected["weights"])?.sum_all()?)?;
    compare("gradient/input", gradients.get(&x).unwrap());
    for parameter in store.parameters() {
        compare(
            &format!("gradient/{}", parameter.name()),
            gradients.get(parameter.tensor()).unwrap(),
        );
    }
    assert_eq!(store.named_tensors().len(), under("after/", expected).len(), "{case}");
    for (name, tensor) in store.named_tensors() {
        compare(&format!("after/{name}"), &tensor);
    }
    Ok(())
}

fn assert_all_match() {
    let all = fixture("spatial");
    let cases: Vec<_> = all.keys().filter_map(|name| name.strip_suffix("/output")).collect();
    assert_eq!(cases.len(), 20);
    for case in cases {
        assert_matches(case, &under(&format!("{case}/"), &all)).expect(case);
    }
}

#[test]
fn tuned() {
    assert_all_match();
    context::portable(assert_all_match);
}

#[test]
fn composed() {
    context::composed(assert_all_match);
}

/// PyTorch takes the fan-in from the second axis of the weight and the kernel, even for a transpose.
#[test]
fn initial_weights_fill_pytorchs_range() -> Result<()> {
    let store = ParamStore::new(0);
    let plain = store.build(|vb| conv3d(8, 32, (1, 2, 4), Default::default(), vb.pp("plain")))?;
    let transposed =
        store.build(|vb| conv_transpose3d(8, 32, 2, Default::default(), vb.pp("transposed")))?;
    for (weight, bound) in [(plain.weight(), 1. / 8.), (transposed.weight(), 1. / 16.)] {
        let largest = values(&weight.abs()?.max_all()?)[0];
        assert!(0.99 * bound < largest && largest <= bound, "{largest} for {bound}");
    }
    Ok(())
}
