//! ResNets, under the tensor names of `transformers` or of timm and torchvision.

use candle_lightning::nn::init::{FanInOut, NonLinearity, NormalOrUniform};
use candle_lightning::nn::{
    Activation, AdaptiveAvgPool2d, BlockT, Conv2d, Conv2dConfig, Init, MaxPool2d, Residual,
    SequentialT,
};
use candle_lightning::prelude::*;
use candle_lightning::{check_count, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{self, Keys};

const HE: Init = Init::Kaiming {
    dist: NormalOrUniform::Normal,
    fan: FanInOut::FanOut,
    non_linearity: NonLinearity::ReLU,
};
/// How much wider a bottleneck's ends are than its middle.
const EXPANSION: usize = 4;

/// The keys of a ResNet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "model_type", rename = "resnet")]
pub struct ResNetConfig {
    num_channels: usize,
    embedding_size: usize,
    hidden_sizes: Vec<usize>,
    depths: Vec<usize>,
    layer_type: LayerType,
    hidden_act: Activation,
    downsample_in_first_stage: bool,
    downsample_in_bottleneck: bool,
    pub(super) has_torchvision_names: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    Basic,
    Bottleneck,
}

impl ResNetConfig {
    pub(super) fn from_keys(keys: Keys) -> Result<Self> {
        let defaults = json!({
            "num_channels": 3,
            "embedding_size": 64,
            "hidden_sizes": [256, 512, 1024, 2048],
            "depths": [3, 4, 6, 3],
            "layer_type": "bottleneck",
            "hidden_act": "relu",
            "downsample_in_first_stage": false,
            "downsample_in_bottleneck": false,
            "has_torchvision_names": false,
        });
        let config: Self = config::parse(keys, defaults)?;
        ensure_config!(
            config.hidden_sizes.len() == config.depths.len(),
            "hidden_sizes and depths must have an entry for each stage"
        );
        for &depth in &config.depths {
            check_count("a stage's depth", depth, 1024)?;
        }
        Ok(config)
    }

    pub(super) fn torchvision(layers: usize, width: usize) -> Result<Self> {
        let (layer_type, depths) = match layers {
            18 => (LayerType::Basic, [2, 2, 2, 2]),
            34 => (LayerType::Basic, [3, 4, 6, 3]),
            50 => (LayerType::Bottleneck, [3, 4, 6, 3]),
            101 => (LayerType::Bottleneck, [3, 4, 23, 3]),
            152 => (LayerType::Bottleneck, [3, 8, 36, 3]),
            _ => {
                let known = "18, 34, 50, 101 or 152";
                return Err(Error::Config(format!("a ResNet has {known} layers, not {layers}")));
            }
        };
        let first = if layer_type == LayerType::Bottleneck { EXPANSION * width } else { width };
        Ok(Self {
            embedding_size: width,
            hidden_sizes: (0..depths.len()).map(|stage| first << stage).collect(),
            depths: depths.into(),
            layer_type,
            has_torchvision_names: true,
            ..Self::from_keys(Keys::new())?
        })
    }
}

#[derive(Clone, Copy)]
struct Convolution {
    inputs: usize,
    outputs: usize,
    size: usize,
    stride: usize,
}

/// Which of a model's convolutions one is.
#[derive(Clone, Copy)]
enum Part {
    Stem,
    /// The one with this number in a block.
    Body(usize),
    Shortcut,
}

/// A convolution and its batch norm.
fn normed(
    config: &ResNetConfig,
    shape: Convolution,
    part: Part,
    vb: &VarBuilder,
) -> Result<SequentialT> {
    let in_layer = |layer: &str| [format!("{layer}.convolution"), format!("{layer}.normalization")];
    let [conv_name, norm_name] = match (config.has_torchvision_names, part) {
        (true, Part::Stem) => ["conv1", "bn1"].map(String::from),
        (true, Part::Body(index)) => [format!("conv{}", index + 1), format!("bn{}", index + 1)],
        (true, Part::Shortcut) => ["downsample.0", "downsample.1"].map(String::from),
        (false, Part::Stem) => in_layer("resnet.embedder.embedder"),
        (false, Part::Body(index)) => in_layer(&format!("layer.{index}")),
        (false, Part::Shortcut) => in_layer("shortcut"),
    };
    let Convolution { inputs, outputs, size, stride } = shape;
    let weight = vb.pp(conv_name).get_with_hints((outputs, inputs, size, size), "weight", HE)?;
    let options = Conv2dConfig { stride, padding: size / 2, ..Default::default() };
    let norm = nn::batch_norm(outputs, 1e-5, vb.pp(norm_name))?;
    Ok(nn::seq_t().add(Conv2d::new(weight, None, options)).add(norm))
}

/// `shortcut` is the convolution that the block's input needs if its shape changes.
fn block(config: &ResNetConfig, shortcut: Convolution, vb: &VarBuilder) -> Result<SequentialT> {
    let Convolution { inputs, outputs, stride, .. } = shortcut;
    let middle = outputs / EXPANSION;
    let [early, late] = if config.downsample_in_bottleneck { [stride, 1] } else { [1, stride] };
    let convolutions = match config.layer_type {
        LayerType::Basic => vec![
            Convolution { inputs, outputs, size: 3, stride },
            Convolution { inputs: outputs, outputs, size: 3, stride: 1 },
        ],
        LayerType::Bottleneck => vec![
            Convolution { inputs, outputs: middle, size: 1, stride: early },
            Convolution { inputs: middle, outputs: middle, size: 3, stride: late },
            Convolution { inputs: middle, outputs, size: 1, stride: 1 },
        ],
    };
    let mut body = nn::seq_t();
    for (index, shape) in convolutions.into_iter().enumerate() {
        if index > 0 {
            body = body.add(Activation::Relu);
        }
        body = body.add(normed(config, shape, Part::Body(index), vb)?);
    }
    let keeps_shape = inputs == outputs && stride == 1;
    let shortcut =
        if keeps_shape { nn::seq_t() } else { normed(config, shortcut, Part::Shortcut, vb)? };
    Ok(nn::seq_t().add(Residual::new(body, shortcut)).add(config.hidden_act))
}

pub(super) fn classifier(
    config: &ResNetConfig,
    classes: usize,
    vb: &VarBuilder,
) -> Result<SequentialT> {
    let mut inputs = config.embedding_size;
    let first = Convolution { inputs: config.num_channels, outputs: inputs, size: 7, stride: 2 };
    let stem = normed(config, first, Part::Stem, vb)?
        .add(config.hidden_act)
        .add(MaxPool2d::new(3).stride(2).padding(1));
    let mut net = nn::seq_t().add(BlockT::new("conv1", stem));
    for (stage, (&outputs, &depth)) in config.hidden_sizes.iter().zip(&config.depths).enumerate() {
        for index in 0..depth {
            let name = format!("layer{}.{index}", stage + 1);
            let vb = match config.has_torchvision_names {
                true => vb.pp(&name),
                false => vb.pp(format!("resnet.encoder.stages.{stage}.layers.{index}")),
            };
            let halves = index == 0 && (stage > 0 || config.downsample_in_first_stage);
            let shortcut =
                Convolution { inputs, outputs, size: 1, stride: if halves { 2 } else { 1 } };
            net = net.add(BlockT::new(name, block(config, shortcut, &vb)?));
            inputs = outputs;
        }
    }
    let head = if config.has_torchvision_names { "fc" } else { "classifier.1" };
    let head = nn::linear(inputs, classes, vb.pp(head))?;
    Ok(net.add(AdaptiveAvgPool2d::new(1)).add(nn::Flatten).add(head))
}
