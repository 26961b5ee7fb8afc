//! A selective state-space layer, as in Mamba.

use super::*;

const INNER: usize = 128;
const STATE: usize = 16;

pub struct Ssm {
    f: Calls,
    emb: nn::Embedding,
    norm: nn::RmsNorm,
    in_proj: nn::Linear,
    conv: nn::Conv1d,
    x_proj: nn::Linear,
    dt_proj: nn::Linear,
    a_log: Tensor,
    d: Tensor,
    out_proj: nn::Linear,
    head: nn::Linear,
}

impl Ssm {
    pub fn new(f: Calls, vb: VarBuilder) -> R<Self> {
        Ok(Self {
            f,
            emb: nn::embedding(64, 64, vb.pp("emb"))?,
            norm: nn::rms_norm(64, 1e-5, vb.pp("norm"))?,
            in_proj: nn::linear_no_bias(64, 2 * INNER, vb.pp("in_proj"))?,
            conv: nn::conv1d(INNER, INNER, 4, padded1d(3, 1, INNER), vb.pp("conv"))?,
            x_proj: nn::linear_no_bias(INNER, 4 + 2 * STATE, vb.pp("x_proj"))?,
            dt_proj: nn::linear(4, INNER, vb.pp("dt_proj"))?,
            a_log: vb.get_with_hints(
                (INNER, STATE),
                "a_log",
                nn::Init::Uniform { lo: -2., up: 1. },
            )?,
            d: vb.get_with_hints(INNER, "d", nn::init::ONE)?,
            out_proj: nn::linear_no_bias(INNER, 64, vb.pp("out_proj"))?,
            head: nn::linear(64, 64, vb.pp("head"))?,
        })
    }

    fn scan(&self, u: &Tensor) -> R<Tensor> {
        let (f, (batch, steps, _)) = (self.f, u.dims3()?);
        let selected = u.apply(&self.x_proj)?;
        let delta = f.softplus(&selected.narrow(2, 0, 4)?.apply(&self.dt_proj)?)?;
        let (b, c) = (selected.narrow(2, 4, STATE)?, selected.narrow(2, 4 + STATE, STATE)?);
        let (a, driven) = (self.a_log.exp()?.neg()?, f.mul(&delta, u)?);
        let mut state = Tensor::zeros((batch, INNER, STATE), u.dtype(), CPU)?;
        let mut outputs = Vec::with_capacity(steps);
        for t in 0..steps {
            let decay = f.exp(&f.mul(&delta.i((.., t))?.unsqueeze(2)?, &a)?)?;
            let input = f.mul(&driven.i((.., t))?.unsqueeze(2)?, &b.i((.., t))?.unsqueeze(1)?)?;
            state = f.add(&f.mul(&decay, &state)?, &input)?;
            outputs.push(f.sum(&f.mul(&state, &c.i((.., t))?.unsqueeze(1)?)?, 2)?);
        }
        f.add(&Tensor::stack(&outputs, 1)?, &f.mul(u, &self.d)?)
    }

    pub fn loss(&self, x: &Tensor, y: &Tensor) -> R<Tensor> {
        let (f, h) = (self.f, x.apply(&self.emb)?);
        let halves = h.apply(&self.norm)?.apply(&self.in_proj)?.chunk(2, D::Minus1)?;
        let u = halves[0]
            .transpose(1, 2)?
            .apply(&self.conv)?
            .narrow(2, 0, x.dim(1)?)?
            .transpose(1, 2)?;
        let mixed =
            f.mul(&self.scan(&f.silu(&u)?)?, &f.silu(&halves[1])?)?.apply(&self.out_proj)?;
        nn::loss::cross_entropy(
            &f.add(&h, &mixed)?.apply(&self.head)?.flatten_to(1)?,
            &y.flatten_all()?,
        )
    }
}
