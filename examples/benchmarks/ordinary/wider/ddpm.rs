//! A U-Net that predicts the noise in an image.

use super::*;

struct ResBlock {
    n1: nn::GroupNorm,
    c1: nn::Conv2d,
    time: nn::Linear,
    n2: nn::GroupNorm,
    c2: nn::Conv2d,
    skip: Option<nn::Conv2d>,
}

impl ResBlock {
    fn new(i: usize, o: usize, vb: VarBuilder) -> R<Self> {
        Ok(Self {
            n1: nn::group_norm(8, i, 1e-5, vb.pp("n1"))?,
            c1: nn::conv2d(i, o, 3, padded(1, 1, 1), vb.pp("c1"))?,
            time: nn::linear(128, o, vb.pp("time"))?,
            n2: nn::group_norm(8, o, 1e-5, vb.pp("n2"))?,
            c2: nn::conv2d(o, o, 3, padded(1, 1, 1), vb.pp("c2"))?,
            skip: (i != o)
                .then(|| nn::conv2d(i, o, 1, Default::default(), vb.pp("skip")))
                .transpose()?,
        })
    }

    fn forward(&self, f: Calls, x: &Tensor, time: &Tensor) -> R<Tensor> {
        let h = f.silu(&x.apply(&self.n1)?)?.apply(&self.c1)?;
        let h = f.add(&h, &f.silu(time)?.apply(&self.time)?.unsqueeze(2)?.unsqueeze(3)?)?;
        let h = f.silu(&h.apply(&self.n2)?)?.apply(&self.c2)?;
        f.add(&h, &x.apply(&self.skip.as_ref())?)
    }
}

pub struct Ddpm {
    f: Calls,
    t1: nn::Linear,
    t2: nn::Linear,
    stem: nn::Conv2d,
    d1: ResBlock,
    down: nn::Conv2d,
    d2: ResBlock,
    attn_norm: nn::GroupNorm,
    qkv: nn::Linear,
    proj: nn::Linear,
    mid: ResBlock,
    up: nn::Conv2d,
    u1: ResBlock,
    norm: nn::GroupNorm,
    head: nn::Conv2d,
}

impl Ddpm {
    pub fn new(f: Calls, vb: VarBuilder) -> R<Self> {
        Ok(Self {
            f,
            t1: nn::linear(32, 128, vb.pp("t1"))?,
            t2: nn::linear(128, 128, vb.pp("t2"))?,
            stem: nn::conv2d(3, 32, 3, padded(1, 1, 1), vb.pp("stem"))?,
            d1: ResBlock::new(32, 32, vb.pp("d1"))?,
            down: nn::conv2d(32, 32, 3, padded(1, 2, 1), vb.pp("down"))?,
            d2: ResBlock::new(32, 64, vb.pp("d2"))?,
            attn_norm: nn::group_norm(8, 64, 1e-5, vb.pp("attn_norm"))?,
            qkv: nn::linear(64, 192, vb.pp("qkv"))?,
            proj: nn::linear(64, 64, vb.pp("proj"))?,
            mid: ResBlock::new(64, 64, vb.pp("mid"))?,
            up: nn::conv2d(64, 32, 3, padded(1, 1, 1), vb.pp("up"))?,
            u1: ResBlock::new(64, 32, vb.pp("u1"))?,
            norm: nn::group_norm(8, 32, 1e-5, vb.pp("norm"))?,
            head: nn::conv2d(32, 3, 3, padded(1, 1, 1), vb.pp("head"))?,
        })
    }

    pub fn loss(&self, images: &Tensor, noise: &Tensor) -> R<Tensor> {
        let (f, b) = (self.f, images.dim(0)?);
        let range = |n: usize| Tensor::arange(0, n as u32, CPU)?.to_dtype(images.dtype());
        let t = ((range(b)? + 0.5)? / b as f64)?;
        let angle = (&t * std::f64::consts::FRAC_PI_2)?.reshape((b, 1, 1, 1))?;
        let x = (images.broadcast_mul(&angle.cos()?)? + noise.broadcast_mul(&angle.sin()?)?)?;
        let phases = (t * 100.)?.unsqueeze(1)?.broadcast_mul(&(range(16)? * -0.5)?.exp()?)?;
        let time = Tensor::cat(&[phases.sin()?, phases.cos()?], 1)?;
        let time = f.silu(&time.apply(&self.t1)?)?.apply(&self.t2)?;

        let skip = self.d1.forward(f, &x.apply(&self.stem)?, &time)?;
        let h = self.d2.forward(f, &skip.apply(&self.down)?, &time)?;
        let tokens = h.apply(&self.attn_norm)?.flatten_from(2)?.transpose(1, 2)?;
        let attended = f.attend(&tokens.apply(&self.qkv)?)?.apply(&self.proj)?;
        let h = f.add(&h, &attended.transpose(1, 2)?.reshape(h.shape())?)?;
        let h = f.upsample(&self.mid.forward(f, &h, &time)?, 32)?.apply(&self.up)?;
        let h = self.u1.forward(f, &Tensor::cat(&[h, skip], 1)?, &time)?;
        nn::loss::mse(&f.silu(&h.apply(&self.norm)?)?.apply(&self.head)?, noise)
    }
}
