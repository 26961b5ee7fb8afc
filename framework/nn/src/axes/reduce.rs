//! Reductions that stay accurate in half precision and over long axes, and count a tie once.

use candle_core::shape::Dim;
use candle_core::{D, Result, Shape, Tensor};

use crate::cuda::{channels, copy};
use crate::data::Data;
use crate::graph::{CudaCall, Gradient, Operands, Recording, operand};
use crate::kernels::elementwise::{for_row_runs, sum_row};
use crate::kernels::simd::{Real, simd};
use crate::kernels::{columns, unfilled};
use crate::op::{self, Op};
use crate::precision;

/// The sum along `dim`, which is removed.
pub fn sum(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Sum { dim: dim.to_index(x.shape(), "sum")?, is_mean: false }.of("sum", x)
}

/// The mean along `dim`, which is removed.
pub fn mean(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Sum { dim: dim.to_index(x.shape(), "mean")?, is_mean: true }.of("mean", x)
}

/// The sum of all elements.
pub fn sum_all(x: &Tensor) -> Result<Tensor> {
    sum(&super::reshape(x, x.elem_count())?, 0)
}

/// The mean of all elements.
pub fn mean_all(x: &Tensor) -> Result<Tensor> {
    mean(&super::reshape(x, x.elem_count())?, 0)
}

/// Sums `x` over the axes along which a tensor of `shape` broadcasts to it.
pub(crate) fn sum_to(x: &Tensor, shape: &Shape) -> Result<Tensor> {
    let kept = [&vec![1; x.rank() - shape.rank()], shape.dims()].concat();
    let mut sums = op::widen(x)?;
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

/// The maximum along `dim`, which is removed. The first of equals gets the gradient; a NaN wins.
pub fn max(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "max")?;
    let x = operand(x).contiguous()?;
    let values = x.detach();
    let is_nan = values.ne(&values)?;
    let has_nan = is_nan.max_keepdim(dim)?;
    let winners =
        has_nan.where_cond(&first_maximum(&is_nan, dim)?, &first_maximum(&values, dim)?)?;
    x.gather(&winners, dim)?.squeeze(dim)
}

fn first_maximum(x: &Tensor, dim: usize) -> Result<Tensor> {
    if x.device().is_cpu() {
        x.argmax_keepdim(dim)
    } else {
        first_equal(x, &x.max_keepdim(dim)?, dim)
    }
}

/// The first position along `dim` at which `x` is `wanted`, or the last if there is none. On a GPU,
/// `argmax` gives any of several equals.
pub(crate) fn first_equal(x: &Tensor, wanted: &Tensor, dim: usize) -> Result<Tensor> {
    let len = x.dims()[dim] as u32;
    let mut along = vec![1; x.rank()];
    along[dim] = x.dims()[dim];
    let numbers = Tensor::arange(0, len, x.device())?.reshape(along)?.broadcast_as(x.shape())?;
    let last = Tensor::new(len - 1, x.device())?.broadcast_as(x.shape())?;
    x.detach().broadcast_eq(&wanted.detach())?.where_cond(&numbers, &last)?.min_keepdim(dim)
}

/// The minimum along `dim`, with the rules of [`max`].
pub fn min(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    max(&operand(x).neg()?, dim)?.neg()
}

/// The Euclidean norm along the last axis, which is kept. Its gradient at zero is zero.
pub fn norm(x: &Tensor) -> Result<Tensor> {
    let squares = sum(&op::widen(&operand(x))?.sqr()?, D::Minus1)?.unsqueeze(D::Minus1)?;
    let is_zero = squares.eq(0.)?;
    let roots = is_zero.where_cond(&squares.ones_like()?, &squares)?.sqrt()?;
    is_zero.where_cond(&roots.zeros_like()?, &roots)?.to_dtype(x.dtype())
}

struct Sum {
    dim: usize,
    is_mean: bool,
}

impl Sum {
    fn of(&self, name: &'static str, x: &Tensor) -> Result<Tensor> {
        op::run(name, self, [x])
    }

    fn divisor(&self, x: &Tensor) -> f64 {
        if self.is_mean { x.dims()[self.dim] as f64 } else { 1. }
    }

    fn recording<'a>(&self, inputs: &'a Operands) -> Recording<'a> {
        let dim = self.dim;
        let divisor = self.divisor(inputs[0]);
        let shape = inputs[0].shape().clone();
        Recording::of(inputs).second_order(move |dy, again| {
            again.give(0, |_| (dy / divisor)?.unsqueeze(dim)?.broadcast_as(&shape))
        })
    }
}

impl Op for Sum {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let mut dims = inputs[0].dims().to_vec();
        let len = dims.remove(self.dim);
        let inner: usize = dims[self.dim..].iter().product();
        let divisor = T::from_f64(self.divisor(inputs[0]));
        let x = Data::<T>::of(inputs[0])?;
        let mut y = unfilled(dims.iter().product());
        let x = &*x.read();
        for_row_runs(&mut y, (inner, len), |first, run| {
            for (outer, y) in (first..).zip(run.chunks_exact_mut(inner)) {
                let x = &x[outer * len * inner..][..len * inner];
                match y {
                    [y] => *y = simd!(T, |s| sum_row(s, x)) / divisor,
                    _ => {
                        for (y, sum) in y.iter_mut().zip(columns::sums(x, inner)) {
                            *y = sum / divisor;
                        }
                    }
                }
            }
        });
        self.recording(inputs).finish(y, dims, move |mut dy, back| {
            for dy in &mut dy {
                *dy /= divisor;
            }
            let mut dx = unfilled(dy.len() * len);
            for_row_runs(&mut dx, (len * inner, 1), |first, run| {
                for (dx, dy) in
                    run.chunks_exact_mut(len * inner).zip(dy[first * inner..].chunks_exact(inner))
                {
                    match *dy {
                        [dy] => dx.fill(dy),
                        _ => {
                            for dx in dx.chunks_exact_mut(inner) {
                                dx.copy_from_slice(dy);
                            }
                        }
                    }
                }
            });
            back.give(0, || dx);
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let x = call.input(0)?;
        let mut dims = x.dims().to_vec();
        let len = dims.remove(self.dim);
        let outer = dims[..self.dim].iter().product();
        let inner = dims[self.dim..].iter().product();
        let factor = 1. / self.divisor(&x);
        let y = channels::column_sums(&x, [outer, len, inner], factor)?;
        let dtype = x.dtype();
        let call = call.giving(if dims.is_empty() { precision::scalar_dtype(&x) } else { dtype });
        self.recording(call.operands).finish_on_cuda(&call, y, dims, move |dy, back| {
            let spread = dy.peek().reshape((outer, 1, inner))?.broadcast_as((outer, len, inner))?;
            back.give(0, || copy::scaled(&spread, factor, dtype))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Candle sums other axes than the last one element at a time, which loses precision.
        let sums = inputs[0]
            .unsqueeze(D::Minus1)?
            .transpose(self.dim, D::Minus1)?
            .contiguous()?
            .sum(D::Minus1)?;
        let sums = sums.squeeze(self.dim)?;
        if self.is_mean { sums / inputs[0].dim(self.dim)? as f64 } else { Ok(sums) }
    }
}
