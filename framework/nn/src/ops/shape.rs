//! Reshaping and adding. Candle's own are right, but between two of our layers each costs several
//! passes over memory on the way back, which these avoid.

use candle_core::shape::{Dim, ShapeWithOneHole};
use candle_core::{Device, Module, Result, Tensor, bail};

use crate::Embedding;
use crate::autograd::{self, record};
use crate::data::{Data, to_indices};
use crate::kernels::simd::Real;
use crate::kernels::transpose::transpose_each;
use crate::kernels::{columns, elementwise};
use crate::op::{self, Op};

/// `x.reshape(shape)`.
pub fn reshape(x: &Tensor, shape: impl ShapeWithOneHole) -> Result<Tensor> {
    let view = x.reshape(shape)?;
    autograd::alias(&view, x);
    Ok(view)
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
    op::run("transpose", &Transpose, [x])
}

struct Transpose;

impl Op for Transpose {
    const ONLY_MOVES: bool = true;

    fn tuned<T: Real>(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (mut dims, last) = (inputs[0].dims().to_vec(), inputs[0].rank() - 1);
        let (rows, cols) = (dims[last - 1], dims[last]);
        dims.swap(last - 1, last);
        let y = transpose_each(&Data::<T>::of(inputs[0])?.read(), rows, cols);
        record(inputs, y, dims, move |dy, back| back.give(0, || transpose_each(&dy, cols, rows)))
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].t()?.contiguous()
    }
}

/// `a + b` for a residual connection, a bias or a position embedding: `b` has the shape of `a` or
/// of its trailing axes.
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
    fn tuned<T: Real>(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let sum = elementwise::sum_of(
            &Data::<T>::of(inputs[0])?.read(),
            &Data::<T>::of(inputs[1])?.read(),
        );
        let b_len = inputs[1].elem_count();
        record(inputs, sum, inputs[0].shape(), move |dy, back| {
            if b_len == dy.len() {
                back.write(1, |db, accumulate| elementwise::add_or_assign(db, &dy, accumulate));
            } else {
                back.give(1, || columns::sums(&dy, b_len));
            }
            back.give(0, || dy);
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].broadcast_add(inputs[1])
    }
}
