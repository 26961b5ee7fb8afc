use candle_lightning::candle;
use candle_lightning::nn::{
    Activation, BatchNorm, Block, BlockT, Conv2d, MaxPool2d, SequentialT, ops,
};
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
        let group = match fused {
            true => nn::seq_t().add(conv).add(norm).add(Activation::Relu).add(MaxPool2d::new(POOL)),
            false => nn::seq_t().add(ByHand { conv, norm }),
        };
        net = net.add(BlockT::new(format!("conv{number}"), group));
    }
    // Two poolings leave 2 × 2 pixels.
    let hidden = nn::seq()
        .add(nn::Flatten)
        .add(nn::linear(4 * channels, FEATURES, vb.pp("fc1"))?)
        .add(Activation::Relu);
    Ok(net.add(Block::new("fc1", hidden)))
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
