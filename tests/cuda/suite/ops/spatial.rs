//! Convolutions and pooling with settings for each axis, and the norms of instances and weights, on CUDA against their
//! f64 forms on the CPU.

use candle_lightning::candle;
use candle_lightning::nn::{ConvConfig, ConvTransposeConfig, ops};
use candle_lightning::prelude::*;

use super::{Case, for_cases};
use crate::gpu::gpu;

fn triple(case: &mut Case, least: usize, most: usize) -> (usize, usize, usize) {
    [(); 3].map(|()| case.size(least..=most)).into()
}

#[test]
fn convolutions() {
    for_cases(|case| {
        let (groups, inputs, outputs) = (case.size(1..=2), case.size(1..=9), case.size(1..=3));
        let (size, stride) = (triple(case, 1, 3), triple(case, 1, 3));
        let (padding, dilation) = (triple(case, 0, 2), triple(case, 1, 2));
        let volume = [case.size(1..=2), groups * inputs, 5, 6, 5];
        let weight = [groups * outputs, inputs, size.0, size.1, size.2];
        let config =
            ConvConfig::new().stride(stride).padding(padding).dilation(dilation).groups(groups);
        case.check("conv3d", &[&volume, &weight, &weight[..1]], &|x| {
            ops::conv3d(&x[0], &x[1], Some(&x[2]), config)
        });
        case.check("pointwise conv3d", &[&volume, &[outputs, volume[1], 1, 1, 1]], &|x| {
            ops::conv3d(&x[0], &x[1], None, ConvConfig::new())
        });
        let config = ConvConfig::new().stride((stride.0, stride.1)).padding((padding.0, padding.1));
        case.check("conv2d", &[&volume[..4], &weight[..4]], &|x| {
            ops::conv2d(
                &x[0],
                &x[1],
                None,
                config.dilation((dilation.0, dilation.1)).groups(groups),
            )
        });
        let config = ConvTransposeConfig::new().stride(stride).padding(padding).dilation(dilation);
        let config = config.output_padding((stride.0 - 1, 0, stride.2 - 1)).groups(groups);
        case.check(
            "conv_transpose3d",
            &[&volume, &[volume[1], outputs, size.0, size.1, size.2]],
            &|x| ops::conv_transpose3d(&x[0], &x[1], None, config),
        );
    });
}

/// The patches of the one volume take 168 MB, which is more than is unfolded at a time.
#[test]
fn a_volume_in_several_slices() {
    let gpu = gpu();
    Case::in_f32(&gpu.device).check("conv3d", &[&[1, 4, 10, 44, 66], &[2, 4, 3, 15, 15]], &|x| {
        ops::conv3d(&x[0], &x[1], None, ConvConfig::new().padding((1, 0, 0)))
    });
}

#[test]
fn pooling() {
    for_cases(|case| {
        let volume = [case.size(1..=2), case.size(1..=10), 5, 6, 7];
        let (size, stride, dilation) = (triple(case, 1, 3), triple(case, 1, 3), triple(case, 1, 2));
        let padding = if case.flag() { (size.0 / 2, size.1 / 2, size.2 / 2) } else { (0, 0, 0) };
        let output = triple(case, 1, 6);
        let layers: [(&str, &dyn Module); 5] = [
            ("max", &nn::MaxPool3d::new(size).stride(stride).padding(padding).dilation(dilation)),
            ("adaptive max", &nn::AdaptiveMaxPool3d::new(output)),
            ("average", &nn::AvgPool3d::new(size).stride(stride).padding(padding)),
            ("adaptive average", &nn::AdaptiveAvgPool3d::new(output)),
            ("global average", &nn::AdaptiveAvgPool3d::new(1)),
        ];
        for (name, layer) in layers {
            case.check(name, &[&volume], &|x| layer.forward(&x[0]));
        }
        let dilated = nn::MaxPool2d::new(3).stride(1).padding(1).dilation((2, dilation.0));
        case.check("dilated max", &[&volume[..4]], &|x| dilated.forward(&x[0]));
    });
}

/// A store on the device of `like`, whose values are the same on every device.
fn store_for(like: &Tensor) -> nn::ParamStore {
    nn::ParamStore::new(0).with_dtype(like.dtype()).with_device(like.device().clone())
}

#[test]
fn norms() {
    for_cases(|case| {
        let (channels, dim) = (case.size(2..=10), case.size(0..=2));
        let volume = [case.size(1..=3), channels, 3, 4, 5];
        case.check("instance_norm", &[&volume[..4]], &|x| ops::instance_norm(&x[0], None, 1e-5));
        case.check("affine instance_norm", &[&volume, &[channels], &[channels]], &|x| {
            ops::instance_norm(&x[0], Some((&x[1], &x[2])), 1e-5)
        });
        case.check("running statistics", &[&volume], &|x| {
            let config = nn::InstanceNormConfig {
                track_running_stats: true,
                momentum: 0.8,
                ..Default::default()
            };
            let norm = store_for(&x[0]).build(|vb| nn::instance_norm3d(channels, config, vb))?;
            norm.forward_t(&x[0].affine(2., 1.)?, true)?;
            norm.forward_t(&x[0], false)
        });
        let mut magnitude = [1; 3];
        magnitude[dim] = volume[1 + dim];
        case.check("weight_norm", &[&volume[1..4], &magnitude], &|x| {
            ops::weight_norm(&x[0], &x[1], dim)
        });
        case.check("spectral_norm", &[&[channels, 3, 2]], &|x| spectrally_normed(&x[0]));
    });
}

/// The weight of a transposed convolution after one step of the power iteration.
fn spectrally_normed(weight: &Tensor) -> candle::Result<Tensor> {
    let (inputs, outputs, size) = weight.dims3()?;
    let ones = |len| Tensor::ones(len, weight.dtype(), weight.device());
    let tensors =
        [("original", weight.clone()), ("0._u", ones(outputs)?), ("0._v", ones(inputs * size)?)];
    let named = tensors.map(|(name, tensor)| (format!("parametrizations.weight.{name}"), tensor));
    let vb = VarBuilder::from_tensors(named.into(), weight.dtype(), weight.device());
    let build = |vb: VarBuilder| {
        nn::conv_transpose1d_no_bias(inputs, outputs, size, Default::default(), vb)
    };
    Ok(nn::spectral_norm(Default::default(), vb, build)?.layer(true)?.weight().clone())
}
