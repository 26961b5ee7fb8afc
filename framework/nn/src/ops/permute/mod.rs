//! Reshaping and transposing, and between (batch, tokens, width) and attention's (batch, heads, tokens, depth).

#[cfg(test)]
mod tests;

use candle_core::shape::{Dim, ShapeWithOneHole};

use super::driver::Cuda;
use crate::backend::cpu::strided;
use crate::backend::cuda::copy;
use crate::backend::host::with_strided;
use crate::graph::{Part, traced};
use crate::ops::prelude::cpu::*;

/// `x.reshape(shape)`.
pub fn reshape(x: &Tensor, shape: impl ShapeWithOneHole) -> Result<Tensor> {
    traced(operand(x).reshape(shape)?)
}

/// `x.flatten_from(dim)`.
pub fn flatten_from(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (kept, merged) = x.dims().split_at(dim.to_index(x.shape(), "flatten_from")?);
    reshape(x, [kept, &[merged.iter().product()]].concat())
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

/// Cuts (batch, tokens, `N` · width) into `N` tensors of (batch, heads, tokens, width / heads):
/// `let [q, k, v] = split_heads(&qkv, heads)?`.
pub fn split_heads<const N: usize>(x: &Tensor, heads: usize) -> Result<[Tensor; N]> {
    let parts = split_into(x, N, heads)?;
    Ok(std::array::from_fn(|part| parts[part].clone()))
}

/// Swaps the tokens and the heads.
const BY_HEAD: [usize; 4] = [0, 2, 1, 3];

fn split_into(x: &Tensor, parts: usize, heads: usize) -> Result<Vec<Tensor>> {
    let pieces = parts.saturating_mul(heads);
    match *x.dims() {
        [_, _, width] if width > 0 && width.is_multiple_of(pieces) => {}
        _ => bail!(
            "split_heads: input {:?} is not (batch, tokens, {parts} × {heads} heads × depth)",
            x.dims()
        ),
    }
    (0..parts).map(|index| part_by_head(x, index, parts, heads)).collect()
}

/// [`split_heads`] for one tensor, whose axes after the tokens are known to hold these `heads`.
pub(super) fn heads_of(x: &Tensor, heads: usize) -> Result<Tensor> {
    part_by_head(x, 0, 1, heads)
}

fn part_by_head(x: &Tensor, index: usize, parts: usize, heads: usize) -> Result<Tensor> {
    let (batch, tokens) = (x.dim(0)?, x.dim(1)?);
    let depth = x.dims()[2..].iter().product::<usize>() / (parts * heads);
    let dims = vec![batch, tokens, parts * heads, depth];
    let part = Part { dims, axis: 2, start: index * heads, len: heads };
    Permute { part, order: BY_HEAD.into(), shape: (batch, heads, tokens, depth).into() }
        .run("split_heads", x)
}

/// Joins (batch, heads, tokens, depth) into (batch, tokens, heads · depth).
pub fn merge_heads(x: &Tensor) -> Result<Tensor> {
    let &[batch, heads, tokens, depth] = x.dims() else {
        bail!("merge_heads: input {:?} is not (batch, heads, tokens, depth)", x.dims())
    };
    let shape = (batch, tokens, heads * depth).into();
    Permute { part: Part::whole(x), order: BY_HEAD.into(), shape }.run("merge_heads", x)
}

/// A contiguous tensor with the axes of `x` in this `order`, for `layer`.
pub(crate) fn permute(layer: &str, x: &Tensor, order: Vec<usize>) -> Result<Tensor> {
    driver::check_float(layer, x)?;
    let shape = x.layout().permute(&order)?.shape().clone();
    Permute { part: Part::whole(x), order, shape }.run("transpose", x)
}

/// Copies a `part` of its input with the axes in another `order`, and gives that a `shape`.
struct Permute {
    part: Part,
    order: Vec<usize>,
    shape: Shape,
}

impl Permute {
    fn run(self, name: &'static str, x: &Tensor) -> Result<Tensor> {
        if self.view(&x.detach())?.is_contiguous() {
            // Nothing moves in memory.
            return traced(self.composed(&[&operand(x)])?);
        }
        driver::run(name, self, [x])
    }

    fn view(&self, x: &Tensor) -> Result<Tensor> {
        self.part.of(x)?.permute(&self.order[..])
    }

    /// The backward pass of any order. The gradient stays a view, since the next rule may well want its layout.
    fn undo<B>(&self, dy: Gradient, back: &mut Backward<B>) -> Result<()> {
        let permuted: Vec<_> = self.order.iter().map(|&axis| self.part.size(axis)).collect();
        let of_part =
            dy.reshape(&permuted.into())?.view(|dy| dy.permute(strided::inverse(&self.order)))?;
        back.add_to_part(0, &self.part, of_part)
    }
}

impl Op for Permute {
    const ONLY_MOVES: bool = true;

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        self.view(inputs[0])?.reshape(&self.shape)
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.shape.clone()
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        self.undo(Gradient::shared(dy.clone()), back)
    }
}

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Permute {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        Ok((with_strided(&widen(&self.view(&call.inputs[0].detach())?)?, strided::to_vec)?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        self.undo(dy, back)
    }
}

impl Kernel<Cuda> for Permute {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        Ok((copy::scaled(&self.view(&call.inputs[0].detach())?, 1., call.dtype())?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        self.undo(dy, back)
    }
}
