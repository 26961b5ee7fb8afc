//! A mixture of experts, of which each token takes two.

use super::*;

const EXPERTS: usize = 8;

pub struct Moe {
    f: Calls,
    embed: nn::Linear,
    gate: nn::Linear,
    experts: Vec<[nn::Linear; 3]>,
}

impl Moe {
    pub fn new(f: Calls, vb: VarBuilder) -> R<Self> {
        let expert = |i| -> R<_> {
            let fc = |inputs, outputs, name| {
                nn::linear_no_bias(inputs, outputs, vb.pp("experts").pp(i).pp(name))
            };
            Ok([fc(128, 256, "w1")?, fc(256, 128, "w2")?, fc(128, 256, "w3")?])
        };
        Ok(Self {
            f,
            embed: nn::linear(128, 128, vb.pp("embed"))?,
            gate: nn::linear_no_bias(128, EXPERTS, vb.pp("gate"))?,
            experts: (0..EXPERTS).map(expert).collect::<R<_>>()?,
        })
    }

    pub fn loss(&self, x: &Tensor, y: &Tensor) -> R<Tensor> {
        let (f, x, tokens) = (self.f, x.apply(&self.embed)?, x.dim(0)?);
        let probs = ops::softmax(&x.apply(&self.gate)?, D::Minus1)?;
        let ops::TopK { values: top, indices: chosen, .. } = ops::topk(&probs, 2, 1)?;
        let weights = top.broadcast_div(&top.sum_keepdim(1)?)?.flatten_all()?;
        let mut slots = vec![Vec::new(); EXPERTS];
        for (slot, expert) in (0u32..).zip(chosen.flatten_all()?.to_vec1::<u32>()?) {
            slots[expert as usize].push(slot);
        }
        let mut out = x.zeros_like()?;
        for ([w1, w2, w3], slots) in
            self.experts.iter().zip(&slots).filter(|(_, slots)| !slots.is_empty())
        {
            let rows = Tensor::from_iter(slots.iter().map(|slot| slot / 2), CPU)?;
            let weights = weights.index_select(&Tensor::new(&slots[..], CPU)?, 0)?.unsqueeze(1)?;
            let h = f.rows(&x, &rows)?;
            let h = f.mul(&f.silu(&h.apply(w1)?)?, &h.apply(w3)?)?.apply(w2)?;
            out = f.add_rows(&out, &rows, &f.mul(&h, &weights)?)?;
        }
        let shares =
            Tensor::from_iter(slots.iter().map(|slots| slots.len() as f32 / tokens as f32), CPU)?;
        let balance = (f.mean(&probs, 0)? * shares.to_dtype(probs.dtype())?)?.sum_all()?;
        nn::loss::mse(&f.add(&x, &out)?, y)? + (balance * 0.08)?
    }
}
