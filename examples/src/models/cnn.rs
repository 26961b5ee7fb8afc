use candle_lightning::candle;
use candle_lightning::nn::{Activation, BatchNorm, Conv2d, MaxPool2d, SequentialT, ops};
use candle_lightning::prelude::*;

pub(super) const FEATURES: usize = 256;
const POOL: usize = 3;

/// From images to [`FEATURES`].
pub(super) fn body(channels: usize, fused: bool, vb: &VarBuilder) -> Result<SequentialT> {
    let mut net = nn::seq_t();
    for (number, inputs) in [(1, 1), (2, channels)] {
        let conv =
            nn::conv2d(inputs, channels, 3, Default::default(), vb.pp(format!("conv{number}")))?;
        let norm = nn::batch_norm(channels, 1e-5, vb.pp(format!("bn{number}")))?;
        net = match fused {
            true => net.add(conv).add(norm).add(Activation::Relu).add(MaxPool2d::new(POOL)),
            false => net.add(ByHand { conv, norm }),
        };
    }
    // Two poolings leave 2 × 2 pixels.
    Ok(net
        .add(nn::Flatten)
        .add(nn::linear(4 * channels, FEATURES, vb.pp("fc1"))?)
        .add(Activation::Relu))
}

/// The same layers as a hand-written `forward`, to measure what fusing gains.
struct ByHand {
    conv: Conv2d,
    norm: BatchNorm,
}

impl ModuleT for ByHand {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle::Result<Tensor> {
        ops::max_pool2d(&ops::relu(&x.apply(&self.conv)?.apply_t(&self.norm, train)?)?, POOL)
    }
}
