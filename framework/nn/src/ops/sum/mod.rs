//! Sums and means that stay accurate in half precision and over long axes.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use candle_core::shape::Dim;

use super::permute::reshape;
use crate::ops::prelude::*;
use crate::runtime::precision;

/// The sum along `dim`, which is removed.
pub fn sum(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Sum::along(x, dim.to_index(x.shape(), "sum")?, &[]).run("sum", x)
}

/// The mean along `dim`, which is removed.
pub fn mean(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Sum::along(x, dim.to_index(x.shape(), "mean")?, &[]).mean().run("mean", x)
}

/// [`sum`] that leaves an axis of length 1.
pub fn sum_keepdim(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Sum::along(x, dim.to_index(x.shape(), "sum")?, &[1]).run("sum", x)
}

/// [`mean`] that leaves an axis of length 1.
pub fn mean_keepdim(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Sum::along(x, dim.to_index(x.shape(), "mean")?, &[1]).mean().run("mean", x)
}

/// The sum of all elements.
pub fn sum_all(x: &Tensor) -> Result<Tensor> {
    sum(&reshape(x, x.elem_count())?, 0)
}

/// The mean of all elements.
pub fn mean_all(x: &Tensor) -> Result<Tensor> {
    mean(&reshape(x, x.elem_count())?, 0)
}

/// Sums `x` over the axes along which a tensor of `shape` broadcasts to it.
pub(crate) fn sum_to(x: &Tensor, shape: &Shape) -> Result<Tensor> {
    if x.shape() == shape {
        return Ok(x.clone());
    }
    let kept = [&vec![1; x.rank() - shape.rank()], shape.dims()].concat();
    let mut sums = widen(x)?;
    let mut axis = 0;
    while axis < kept.len() {
        // Neighbouring axes are summed in one pass.
        let run = kept[axis..].iter().take_while(|&&len| len == 1).count();
        let outer: usize = kept[..axis].iter().product();
        let terms: usize = x.dims()[axis..axis + run].iter().product();
        let inner: usize = x.dims()[axis + run..].iter().product();
        if terms != 1 {
            sums = sum(&sums.reshape((outer, terms, inner))?, 1)?;
        }
        axis += run.max(1);
    }
    sums.reshape(shape)?.to_dtype(x.dtype())
}

/// [`sum_to`] for the gradient of a tensor that was broadcast from `shape`.
pub(crate) fn sum_gradient_to(gradient: Gradient, shape: &Shape) -> Result<Gradient> {
    if gradient.shape().elem_count() == shape.elem_count() {
        return gradient.reshape(shape);
    }
    // The sum keeps nothing of its terms, so their memory can still be reused.
    precision::full(|| sum_to(gradient.contiguous()?.peek(), shape)).map(Gradient::fresh)
}

/// Over the axis `dim`, which is the middle one of the input taken as (`outer`, `len`, `inner`).
struct Sum {
    dim: usize,
    outer: usize,
    len: usize,
    inner: usize,
    divisor: f64,
    /// Of the result.
    shape: Shape,
}

impl Sum {
    /// Along `dim` of `x`, in whose place the result has the axes `kept`.
    fn along(x: &Tensor, dim: usize, kept: &[usize]) -> Self {
        let (before, after) = (&x.dims()[..dim], &x.dims()[dim + 1..]);
        let (outer, inner) = (before.iter().product(), after.iter().product());
        let shape = [before, kept, after].concat().into();
        Self { dim, outer, len: x.dims()[dim], inner, divisor: 1., shape }
    }

    fn mean(self) -> Self {
        Self { divisor: self.len as f64, ..self }
    }

    fn run(self, name: &'static str, x: &Tensor) -> Result<Tensor> {
        driver::run(name, self, [x])
    }
}

impl Op for Sum {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Candle sums other axes than the last one element at a time, which loses precision.
        let terms_last =
            inputs[0].reshape((self.outer, self.len, self.inner))?.t()?.contiguous()?;
        let sums = terms_last.sum(D::Minus1)?.reshape(&self.shape)?;
        if self.divisor == 1. { Ok(sums) } else { sums / self.divisor }
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.shape.clone()
    }

    fn casting(&self) -> Casting {
        if self.shape.rank() == 0 { Casting::Scalar } else { Casting::None }
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        let mut kept = back.shape(0).dims().to_vec();
        kept[self.dim] = 1;
        let each = if self.divisor == 1. { dy.clone() } else { (dy / self.divisor)? };
        back.give(0, |back| each.reshape(kept)?.broadcast_as(back.shape(0)))
    }
}
