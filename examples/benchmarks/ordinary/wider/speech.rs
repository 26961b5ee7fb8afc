//! A Conformer block with CTC.

use super::*;

/// `F.ctc_loss` with blank 0, for (batch, time, classes) and sequences of one length.
/// `never` stands for log 0, and must be finite: `log_sum_exp` of -inf alone is NaN.
fn ctc_loss(f: Calls, log_probs: &Tensor, labels: &Tensor, never: f32) -> R<Tensor> {
    let ((b, frames, _), length) = (log_probs.dims3()?, labels.dim(1)?);
    let states = 2 * length + 1;
    let (mut symbols, mut skips) = (vec![0; b * states], vec![never; b * states]);
    for (row, labels) in labels.to_vec2::<u32>()?.iter().enumerate() {
        for (i, &label) in labels.iter().enumerate() {
            symbols[row * states + 2 * i + 1] = label;
            if i > 0 && labels[i - 1] != label {
                skips[row * states + 2 * i + 1] = 0.;
            }
        }
    }
    let symbols = Tensor::from_vec(symbols, (b, 1, states), CPU)?.expand((b, frames, states))?;
    let emitted = log_probs.gather(&symbols.contiguous()?, 2)?;
    let skips = Tensor::from_vec(skips, (b, states), CPU)?.to_dtype(emitted.dtype())?;
    let wall = |width: usize| Tensor::full(never, (b, width), CPU)?.to_dtype(emitted.dtype());
    let edge = wall(2)?;
    let mut alpha = Tensor::cat(&[emitted.i((.., 0, ..2))?, wall(states - 2)?], 1)?;
    for t in 1..frames {
        let wide = Tensor::cat(&[&edge, &alpha], 1)?;
        let ways = [alpha, wide.narrow(1, 1, states)?, (wide.narrow(1, 0, states)? + &skips)?];
        alpha = (f.log_sum_exp(&Tensor::stack(&ways, 0)?, 0)? + emitted.i((.., t))?)?;
    }
    alpha.i((.., states - 2..))?.log_sum_exp(1)?.mean_all()? / -(length as f64)
}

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
        ctc_loss(f, &ops::log_softmax(&logits, D::Minus1)?, labels, -1e30)
    }
}
