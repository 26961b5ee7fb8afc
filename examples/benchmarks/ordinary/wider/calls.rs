//! The two ways to write a model.

use super::*;

/// Whose call a model makes, where both `Tensor` and `nn::ops` have one.
#[derive(Clone, Copy)]
pub struct Calls {
    pub tuned: bool,
}

impl Calls {
    pub fn silu(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { ops::silu(x) } else { x.silu() }
    }

    pub fn gelu(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { ops::gelu_erf(x) } else { x.gelu_erf() }
    }

    pub fn tanh(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { ops::tanh(x) } else { x.tanh() }
    }

    pub fn relu(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { ops::relu(x) } else { x.relu() }
    }

    pub fn relu6(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { x.apply(&nn::Activation::Relu6) } else { x.clamp(0f32, 6f32) }
    }

    pub fn elu(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { ops::elu(x, 1.) } else { x.elu(1.) }
    }

    pub fn softplus(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { ops::softplus(x) } else { (x.exp()? + 1.)?.log() }
    }

    pub fn add(self, a: &Tensor, b: &Tensor) -> R<Tensor> {
        if self.tuned { ops::add(a, b) } else { a.broadcast_add(b) }
    }

    pub fn mul(self, a: &Tensor, b: &Tensor) -> R<Tensor> {
        if self.tuned { ops::mul(a, b) } else { a.broadcast_mul(b) }
    }

    pub fn scale(self, x: &Tensor, factor: f64) -> R<Tensor> {
        if self.tuned { ops::affine(x, factor, 0.) } else { x * factor }
    }

    pub fn exp(self, x: &Tensor) -> R<Tensor> {
        if self.tuned { ops::exp(x) } else { x.exp() }
    }

    pub fn rows(self, x: &Tensor, ids: &Tensor) -> R<Tensor> {
        if self.tuned { ops::index_select(x, ids, 0) } else { x.index_select(ids, 0) }
    }

    pub fn add_rows(self, base: &Tensor, ids: &Tensor, rows: &Tensor) -> R<Tensor> {
        if self.tuned {
            ops::scatter_reduce(base, ids, rows, 0, ops::Combine::Sum, true)
        } else {
            base.index_add(ids, rows, 0)
        }
    }

    pub fn sum(self, x: &Tensor, dim: usize) -> R<Tensor> {
        if self.tuned { ops::sum(x, dim) } else { x.sum(dim) }
    }

    pub fn mean(self, x: &Tensor, dim: usize) -> R<Tensor> {
        if self.tuned { ops::mean(x, dim) } else { x.mean(dim) }
    }

    pub fn matmul(self, a: &Tensor, b: &Tensor) -> R<Tensor> {
        if self.tuned { ops::matmul(a, b) } else { a.matmul(b) }
    }

    pub fn upsample(self, x: &Tensor, side: usize) -> R<Tensor> {
        if self.tuned {
            ops::upsample_nearest2d(x, side, side)
        } else {
            x.upsample_nearest2d(side, side)
        }
    }

    /// Self-attention of four heads, from (batch, tokens, 3 × width).
    pub fn attend(self, qkv: &Tensor) -> R<Tensor> {
        if self.tuned {
            let [q, k, v] = ops::split_heads(qkv, 4)?;
            return ops::merge_heads(&ops::Attention::new().forward(&q, &k, &v)?);
        }
        let (b, t, c) = (qkv.dim(0)?, qkv.dim(1)?, qkv.dim(2)? / 3);
        let heads =
            |i| qkv.narrow(2, i * c, c)?.reshape((b, t, 4, c / 4))?.transpose(1, 2)?.contiguous();
        let scores = (heads(0)?.matmul(&heads(1)?.t()?)? / ((c / 4) as f64).sqrt())?;
        ops::softmax(&scores, D::Minus1)?.matmul(&heads(2)?)?.transpose(1, 2)?.reshape((b, t, c))
    }
}
