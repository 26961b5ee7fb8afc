//! Times convolutions and pooling with settings for each axis, and the norms of instances and weights, forward and
//! backward, for `spatial.py`.
//!
//! It prints the least seconds of each as JSON.

use std::time::{Duration, Instant};

use candle_lightning::candle::{self, Var};
use candle_lightning::nn::{
    ConvConfig, ConvTransposeConfig, InstanceNormConfig, Rng, autograd, ops,
};
use candle_lightning::prelude::*;

/// A name, an input and the layer for it.
type Case = (&'static str, Tensor, Box<dyn ModuleT>);

fn least_seconds(layer: &dyn ModuleT, x: &Tensor) -> Result<f64> {
    let (started, mut least) = (Instant::now(), Duration::MAX);
    while started.elapsed() < Duration::from_millis(300) {
        let start = Instant::now();
        autograd::backward(&ops::sum_all(&layer.forward_t(x, true)?)?)?;
        least = start.elapsed().min(least);
    }
    Ok(least.as_secs_f64())
}

/// For volumes with this `side`, and images and rows that are larger in proportion.
fn cases([batch, channels, side]: [usize; 3], vb: VarBuilder) -> candle::Result<Vec<Case>> {
    let mut rng = Rng::new(0);
    let mut input = |dims: &[usize]| Var::from_tensor(&rng.randn(dims, &Device::Cpu)?);
    let volume = input(&[batch, channels, side, side, side])?;
    let grey = input(&[batch, 1, side, side, side])?;
    let image = input(&[batch, channels, 3 * side, 3 * side])?;
    let features = 32 * channels;
    let rows = input(&[8 * batch, features])?;
    let mut all: Vec<Case> = Vec::new();
    macro_rules! case {
        ($name:literal, $x:ident, |$vb:pat_param| $layer:expr) => {
            let $vb = vb.pp($name);
            all.push(($name, $x.as_tensor().clone(), Box::new($layer)));
        };
    }
    let (c, same) = (channels, ConvConfig::<3>::new().padding(1));
    let wide = ConvConfig::new().padding((0, 3));
    let uneven = ConvConfig::new().stride((2, 1)).padding((1, 2)).dilation((1, 2));
    let doubling = ConvTransposeConfig::<3>::new().stride(2);
    let taller = ConvTransposeConfig::new().stride((2, 1)).padding(1);
    case!("conv2d, 1 × 7", image, |vb| nn::conv2d_per_axis(c, c, (1, 7), wide, vb)?);
    case!("conv2d, uneven", image, |vb| nn::conv2d_per_axis(c, c, 3, uneven, vb)?);
    case!("conv_transpose2d", image, |vb| nn::conv_transpose2d_per_axis(c, c, (4, 3), taller, vb)?);
    case!("conv3d", volume, |vb| nn::conv3d(c, c, 3, same, vb)?);
    case!("conv3d, one channel", grey, |vb| nn::conv3d(1, c, 3, same, vb)?);
    case!("conv3d, stride 2", volume, |vb| nn::conv3d(c, 2 * c, 3, same.stride(2), vb)?);
    case!("conv3d, depthwise", volume, |vb| nn::conv3d(c, c, 3, same.groups(c), vb)?);
    case!("conv_transpose3d", volume, |vb| nn::conv_transpose3d(c, c / 2, 2, doubling, vb)?);
    case!("max_pool2d, dilated", image, |_| nn::MaxPool2d::new(3).stride((2, 1)).dilation(2));
    case!("max_pool3d", volume, |_| nn::MaxPool3d::new(2));
    case!("max_pool3d, overlapping", volume, |_| nn::MaxPool3d::new(3).stride(2).padding(1));
    case!("avg_pool3d", volume, |_| nn::AvgPool3d::new(2));
    case!("adaptive_max_pool3d", volume, |_| nn::AdaptiveMaxPool3d::new(3));
    case!("adaptive_avg_pool3d", volume, |_| nn::AdaptiveAvgPool3d::new(3));
    case!("adaptive_avg_pool3d, global", volume, |_| nn::AdaptiveAvgPool3d::new(1));
    let affine = InstanceNormConfig { affine: true, ..Default::default() };
    let tracking = InstanceNormConfig { track_running_stats: true, ..affine };
    case!("instance_norm2d", image, |vb| nn::instance_norm2d(c, Default::default(), vb)?);
    case!("instance_norm3d, affine", volume, |vb| nn::instance_norm3d(c, affine, vb)?);
    case!("instance_norm3d, tracking", volume, |vb| nn::instance_norm3d(c, tracking, vb)?);
    let linear = |vb: VarBuilder| nn::linear(features, features, vb);
    let conv = |vb: VarBuilder| nn::conv2d(c, c, 3, Default::default(), vb);
    case!("weight_norm, linear", rows, |vb| nn::weight_norm(0, vb, linear)?);
    case!("weight_norm, conv2d", image, |vb| nn::weight_norm(0, vb, conv)?);
    case!("spectral_norm, linear", rows, |vb| nn::spectral_norm(Default::default(), vb, linear)?);
    case!("spectral_norm, conv2d", image, |vb| nn::spectral_norm(Default::default(), vb, conv)?);
    Ok(all)
}

fn times(size: [usize; 3]) -> Result<serde_json::Value> {
    let cases = nn::ParamStore::new(0).build(|vb| cases(size, vb))?;
    cases.iter().map(|(name, x, layer)| Ok((*name, least_seconds(layer.as_ref(), x)?))).collect()
}

fn main() -> Result<()> {
    nn::tune_process();
    let [small, large] = [[2, 4, 6], [4, 32, 24]].map(times);
    println!("{}", serde_json::json!([small?, large?]));
    Ok(())
}
