//! Blocks of MobileNet and of ConvNeXt.

use super::*;

struct ConvBn(nn::Conv2d, nn::BatchNorm);

impl ConvBn {
    fn new(
        i: usize,
        o: usize,
        kernel: usize,
        stride: usize,
        groups: usize,
        vb: VarBuilder,
    ) -> R<Self> {
        let conv =
            nn::conv2d_no_bias(i, o, kernel, padded(kernel / 2, stride, groups), vb.pp("conv"))?;
        Ok(Self(conv, nn::batch_norm(o, 1e-5, vb.pp("bn"))?))
    }

    fn forward(&self, x: &Tensor) -> R<Tensor> {
        x.apply(&self.0)?.apply_t(&self.1, true)
    }
}

struct InvertedResidual {
    expand: ConvBn,
    depthwise: ConvBn,
    se: [nn::Linear; 2],
    project: ConvBn,
}

impl InvertedResidual {
    fn new(i: usize, o: usize, stride: usize, vb: VarBuilder) -> R<Self> {
        let wide = 4 * i;
        Ok(Self {
            expand: ConvBn::new(i, wide, 1, 1, 1, vb.pp("expand"))?,
            depthwise: ConvBn::new(wide, wide, 3, stride, wide, vb.pp("depthwise"))?,
            se: [nn::linear(wide, i, vb.pp("se1"))?, nn::linear(i, wide, vb.pp("se2"))?],
            project: ConvBn::new(wide, o, 1, 1, 1, vb.pp("project"))?,
        })
    }

    fn forward(&self, f: Calls, x: &Tensor) -> R<Tensor> {
        let h = f.relu6(&self.depthwise.forward(&f.relu6(&self.expand.forward(x)?)?)?)?;
        let pooled = f.mean(&h.flatten_from(2)?, 2)?;
        let gates = ops::sigmoid(&f.relu(&pooled.apply(&self.se[0])?)?.apply(&self.se[1])?)?;
        let h = self.project.forward(&f.mul(&h, &gates.unsqueeze(2)?.unsqueeze(3)?)?)?;
        if h.dims() == x.dims() { f.add(&h, x) } else { Ok(h) }
    }
}

struct ConvNext {
    dw: nn::Conv2d,
    norm: nn::LayerNorm,
    fc1: nn::Linear,
    fc2: nn::Linear,
    gamma: Tensor,
}

impl ConvNext {
    fn new(c: usize, vb: VarBuilder) -> R<Self> {
        Ok(Self {
            dw: nn::conv2d(c, c, 7, padded(3, 1, c), vb.pp("dw"))?,
            norm: nn::layer_norm(c, 1e-6, vb.pp("norm"))?,
            fc1: nn::linear(c, 4 * c, vb.pp("fc1"))?,
            fc2: nn::linear(4 * c, c, vb.pp("fc2"))?,
            gamma: vb.get_with_hints(c, "gamma", nn::Init::Const(0.5))?,
        })
    }

    fn forward(&self, f: Calls, x: &Tensor) -> R<Tensor> {
        let h = x.apply(&self.dw)?.permute((0, 2, 3, 1))?.apply(&self.norm)?;
        let h = f.mul(&f.gelu(&h.apply(&self.fc1)?)?.apply(&self.fc2)?, &self.gamma)?;
        f.add(x, &h.permute((0, 3, 1, 2))?)
    }
}

pub struct Mobile {
    f: Calls,
    stem: ConvBn,
    inverted: [InvertedResidual; 3],
    next: [ConvNext; 2],
    head: nn::Linear,
}

impl Mobile {
    pub fn new(f: Calls, vb: VarBuilder) -> R<Self> {
        let inverted =
            |n, i, o, stride| InvertedResidual::new(i, o, stride, vb.pp("inverted").pp(n));
        let next = |n| ConvNext::new(64, vb.pp("next").pp(n));
        Ok(Self {
            f,
            stem: ConvBn::new(3, 16, 3, 2, 1, vb.pp("stem"))?,
            inverted: [inverted(0, 16, 16, 1)?, inverted(1, 16, 32, 2)?, inverted(2, 32, 64, 1)?],
            next: [next(0)?, next(1)?],
            head: nn::linear(64, 10, vb.pp("head"))?,
        })
    }

    pub fn loss(&self, x: &Tensor, y: &Tensor) -> R<Tensor> {
        let f = self.f;
        let h = f.relu6(&self.stem.forward(x)?)?;
        let h = self.inverted.iter().try_fold(h, |h, block| block.forward(f, &h))?;
        let h = self.next.iter().try_fold(h, |h, block| block.forward(f, &h))?;
        nn::loss::cross_entropy(&f.mean(&h.flatten_from(2)?, 2)?.apply(&self.head)?, y)
    }
}
