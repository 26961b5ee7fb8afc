//! Reshaping, transposing and adding.

use candle_core::shape::{Dim, ShapeWithOneHole};
use candle_core::{Device, Module, Result, Tensor, bail};

use crate::data::{Data, to_indices, with_strided};
use crate::embedding::Embedding;
use crate::graph::{Operands, operand, record_rule};
use crate::kernels::simd::Real;
use crate::kernels::{elementwise, strided};
use crate::op::{self, Op};

/// `x.reshape(shape)`.
pub fn reshape(x: &Tensor, shape: impl ShapeWithOneHole) -> Result<Tensor> {
    operand(x).reshape(shape)
}

/// `x.flatten_from(dim)`.
pub fn flatten_from(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (kept, merged) = x.dims().split_at(dim.to_index(x.shape(), "flatten_from")?);
    reshape(x, [kept, &[merged.iter().product()]].concat())
}

/// From (batch, tokens, width), the tokens that (batch, count) `indices` name for each sample.
pub fn pick_tokens(x: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let (&[batch, tokens, width], &[samples, count]) = (x.dims(), indices.dims()) else {
        bail!(
            "pick_tokens: input {:?} and indices {:?} are not (batch, tokens, width) and (batch, count)",
            x.dims(),
            indices.dims()
        )
    };
    let chosen = to_indices("pick_tokens", indices)?;
    if samples != batch || chosen.iter().any(|&token| !(0..tokens as i64).contains(&token)) {
        bail!("pick_tokens: indices {:?} lie outside input {:?}", indices.dims(), x.dims())
    }
    let rows = chosen.iter().enumerate().map(|(at, token)| (at / count * tokens) as i64 + token);
    let rows = Tensor::from_iter(rows, &Device::Cpu)?.reshape((batch, count))?;
    Embedding::new(reshape(x, (batch * tokens, width))?, width).forward(&rows)
}

/// Swaps the last two axes, and makes the result contiguous.
pub fn transpose(x: &Tensor) -> Result<Tensor> {
    if x.rank() < 2 {
        bail!("transpose: input {:?} has fewer than two dimensions", x.dims())
    }
    let mut order: Vec<_> = (0..x.rank()).collect();
    order.swap(x.rank() - 2, x.rank() - 1);
    permute("transpose", x, order)
}

/// A contiguous tensor with the axes of `x` in this `order`, for `layer`.
pub(crate) fn permute(layer: &str, x: &Tensor, order: Vec<usize>) -> Result<Tensor> {
    op::check_float(layer, x)?;
    op::run("transpose", &Permute(order), [x])
}

struct Permute(Vec<usize>);

impl Op for Permute {
    const ONLY_MOVES: bool = true;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let view = inputs[0].detach().permute(&self.0[..])?;
        if view.is_contiguous() {
            // The reshape gives axes of length 1 their usual strides.
            return operand(inputs[0]).permute(&self.0[..])?.reshape(view.shape());
        }
        let y = with_strided(&view, strided::to_vec::<T>)?;
        let back = strided::inverse(&self.0);
        // The gradient stays a view, since the next rule may well want its layout.
        record_rule(inputs, y, view.shape(), move |dy, inputs| {
            let dx = dy.view(|dy| dy.permute(&back[..]))?;
            drop(dy);
            inputs.give(0, || Ok(dx))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].permute(&self.0[..])?.contiguous()
    }
}

/// `a + b` for a residual connection, a bias or a position embedding: `b` has the shape of `a` or
/// of its trailing axes. Unlike `+`, it keeps neither for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if !a.dims().ends_with(b.dims()) {
        bail!(
            "add: {:?} is neither the shape {:?} nor its end; use broadcast_add",
            b.dims(),
            a.dims()
        )
    }
    op::run("add", &Add, [a, b])
}

struct Add;

impl Op for Add {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let sum = elementwise::sum_of(
            &Data::<T>::of(inputs[0])?.read(),
            &Data::<T>::of(inputs[1])?.read(),
        );
        let a_shape = inputs[0].shape();
        let repeated = Some(inputs[1].shape()).filter(|&b_shape| b_shape != a_shape).cloned();
        record_rule(inputs, sum, a_shape, move |dy, inputs| {
            inputs.give(1, || match &repeated {
                Some(shape) => super::sum_gradient_to(dy.clone(), shape),
                None => Ok(dy.clone()),
            })?;
            inputs.give(0, || Ok(dy))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].broadcast_add(inputs[1])
    }
}
