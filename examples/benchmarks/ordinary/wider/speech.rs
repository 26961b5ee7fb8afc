//! A Conformer block with CTC.

use super::*;

struct FeedForward(nn::LayerNorm, nn::Linear, nn::Linear);

impl FeedForward {
    fn new(vb: VarBuilder) -> R<Self> {
        let norm = nn::layer_norm(144, 1e-5, vb.pp("norm"))?;
        Ok(Self(norm, nn::linear(144, 576, vb.pp("fc1"))?, nn::linear(576, 144, vb.pp("fc2"))?))
    }

    fn forward(&self, f: Calls, x: &Tensor) -> R<Tensor> {
        f.add(x, &f.scale(&f.silu(&x.apply(&self.0)?.apply(&self.1)?)?.apply(&self.2)?, 0.5)?)
    }
}

pub struct Speech {
    f: Calls,
    sub1: nn::Conv1d,
    sub2: nn::Conv1d,
    ff1: FeedForward,
    attn_norm: nn::LayerNorm,
    qkv: nn::Linear,
    proj: nn::Linear,
    conv_norm: nn::LayerNorm,
    pw1: nn::Conv1d,
    dw: nn::Conv1d,
    bn: nn::BatchNorm,
    pw2: nn::Conv1d,
    ff2: FeedForward,
    norm: nn::LayerNorm,
    head: nn::Linear,
}

impl Speech {
    pub fn new(f: Calls, vb: VarBuilder) -> R<Self> {
        Ok(Self {
            f,
            sub1: nn::conv1d(80, 144, 3, padded1d(1, 2, 1), vb.pp("sub1"))?,
            sub2: nn::conv1d(144, 144, 3, padded1d(1, 2, 1), vb.pp("sub2"))?,
            ff1: FeedForward::new(vb.pp("ff1"))?,
            attn_norm: nn::layer_norm(144, 1e-5, vb.pp("attn_norm"))?,
            qkv: nn::linear(144, 432, vb.pp("qkv"))?,
            proj: nn::linear(144, 144, vb.pp("proj"))?,
            conv_norm: nn::layer_norm(144, 1e-5, vb.pp("conv_norm"))?,
            pw1: nn::conv1d(144, 288, 1, Default::default(), vb.pp("pw1"))?,
            dw: nn::conv1d_no_bias(144, 144, 15, padded1d(7, 1, 144), vb.pp("dw"))?,
            bn: nn::batch_norm(144, 1e-5, vb.pp("bn"))?,
            pw2: nn::conv1d(144, 144, 1, Default::default(), vb.pp("pw2"))?,
            ff2: FeedForward::new(vb.pp("ff2"))?,
            norm: nn::layer_norm(144, 1e-5, vb.pp("norm"))?,
            head: nn::linear(144, 32, vb.pp("head"))?,
        })
    }

    pub fn loss(&self, mels: &Tensor, labels: &Tensor) -> R<Tensor> {
        let f = self.f;
        let x = f.relu(&f.relu(&mels.apply(&self.sub1)?)?.apply(&self.sub2)?)?.transpose(1, 2)?;
        let x = self.ff1.forward(f, &x)?;
        let x =
            f.add(&x, &f.attend(&x.apply(&self.attn_norm)?.apply(&self.qkv)?)?.apply(&self.proj)?)?;
        let halves = x.apply(&self.conv_norm)?.transpose(1, 2)?.apply(&self.pw1)?.chunk(2, 1)?;
        let h = f
            .mul(&halves[0], &ops::sigmoid(&halves[1])?)?
            .apply(&self.dw)?
            .apply_t(&self.bn, true)?;
        let x = f.add(&x, &f.silu(&h)?.apply(&self.pw2)?.transpose(1, 2)?)?;
        let logits = self.ff2.forward(f, &x)?.apply(&self.norm)?.apply(&self.head)?;
        let (batch, frames, _) = logits.dims3()?;
        let [frames, lengths] =
            [frames, labels.dim(1)?].map(|len| Tensor::full(len as u32, batch, CPU));
        nn::loss::Ctc::new().forward(
            &ops::log_softmax(&logits, D::Minus1)?,
            labels,
            &frames?,
            &lengths?,
        )
    }
}
