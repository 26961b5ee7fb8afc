//! ResNet-18, under the tensor names of timm and torchvision.

use candle_lightning::nn::init::{FanInOut, NonLinearity, NormalOrUniform};
use candle_lightning::nn::{
    Activation::Relu, AdaptiveAvgPool2d, BlockT, Conv2d, Conv2dConfig, Init, MaxPool2d, Residual,
    SequentialT,
};
use candle_lightning::prelude::*;

const HE: Init = Init::Kaiming {
    dist: NormalOrUniform::Normal,
    fan: FanInOut::FanOut,
    non_linearity: NonLinearity::ReLU,
};

/// A convolution and its batch norm, with the `names` of the two.
fn normed_conv(
    [inputs, outputs, size, stride]: [usize; 4],
    names: [&str; 2],
    vb: &VarBuilder,
) -> Result<SequentialT> {
    let weight = vb.pp(names[0]).get_with_hints((outputs, inputs, size, size), "weight", HE)?;
    let conv =
        Conv2d::new(weight, None, Conv2dConfig { stride, padding: size / 2, ..Default::default() });
    Ok(nn::seq_t().add(conv).add(nn::batch_norm(outputs, 1e-5, vb.pp(names[1]))?))
}

fn basic_block(inputs: usize, outputs: usize, vb: &VarBuilder) -> Result<SequentialT> {
    let stride = outputs / inputs;
    let body = normed_conv([inputs, outputs, 3, stride], ["conv1", "bn1"], vb)?.add(Relu);
    let body = body.add(normed_conv([outputs, outputs, 3, 1], ["conv2", "bn2"], vb)?);
    let shortcut = if stride == 1 {
        nn::seq_t()
    } else {
        normed_conv([inputs, outputs, 1, stride], ["0", "1"], &vb.pp("downsample"))?
    };
    Ok(nn::seq_t().add(Residual::new(body, shortcut)).add(Relu))
}

/// From normalised RGB images to logits. `width` is 64 in the published model.
pub(super) fn resnet18(width: usize, classes: usize, vb: &VarBuilder) -> Result<SequentialT> {
    let stem = normed_conv([3, width, 7, 2], ["conv1", "bn1"], vb)?
        .add(Relu)
        .add(MaxPool2d::new(3).stride(2).padding(1));
    let (mut net, mut inputs) = (nn::seq_t().add(BlockT::new("conv1", stem)), width);
    for block in 0..8 {
        let (vb, outputs) =
            (vb.pp(format!("layer{}.{}", block / 2 + 1, block % 2)), width << (block / 2));
        net = net.add(BlockT::new(vb.prefix(), basic_block(inputs, outputs, &vb)?));
        inputs = outputs;
    }
    Ok(net.add(AdaptiveAvgPool2d::new(1)).add(nn::Flatten).add(nn::linear(
        inputs,
        classes,
        vb.pp("fc"),
    )?))
}
