//! Reductions that stay accurate in half precision and over long axes, and count a tie once.

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use crate::autograd::record;
use crate::data::Data;
use crate::kernels::elementwise::{for_row_runs, sum_row};
use crate::kernels::simd::{Real, simd};
use crate::kernels::{columns, unfilled};
use crate::op::{self, Op};

/// The sum along `dim`, which is removed.
pub fn sum(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    op::run("sum", &Sum { dim: dim.to_index(x.shape(), "sum")?, is_mean: false }, [x])
}

/// The mean along `dim`, which is removed.
pub fn mean(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    op::run("mean", &Sum { dim: dim.to_index(x.shape(), "mean")?, is_mean: true }, [x])
}

/// The sum of all elements.
pub fn sum_all(x: &Tensor) -> Result<Tensor> {
    sum(&super::reshape(x, x.elem_count())?, 0)
}

/// The mean of all elements.
pub fn mean_all(x: &Tensor) -> Result<Tensor> {
    mean(&super::reshape(x, x.elem_count())?, 0)
}

/// The maximum along `dim`, which is removed. The first of equals gets the gradient; a NaN wins.
pub fn max(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let (dim, x) = (dim.to_index(x.shape(), "max")?, x.contiguous()?);
    let values = x.detach();
    let is_nan = values.ne(&values)?;
    let has_nan = is_nan.max_keepdim(dim)?;
    let winners = has_nan.where_cond(&is_nan.argmax_keepdim(dim)?, &values.argmax_keepdim(dim)?)?;
    x.gather(&winners, dim)?.squeeze(dim)
}

/// The minimum along `dim`, with the rules of [`max`].
pub fn min(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    max(&x.neg()?, dim)?.neg()
}

/// The Euclidean norm along the last axis, which is kept. Its gradient at zero is zero.
pub fn norm(x: &Tensor) -> Result<Tensor> {
    let squares =
        sum(&x.to_dtype(op::widened(x.dtype()))?.sqr()?, D::Minus1)?.unsqueeze(D::Minus1)?;
    let is_zero = squares.eq(0.)?;
    let roots = is_zero.where_cond(&squares.ones_like()?, &squares)?.sqrt()?;
    is_zero.where_cond(&roots.zeros_like()?, &roots)?.to_dtype(x.dtype())
}

struct Sum {
    dim: usize,
    is_mean: bool,
}

impl Op for Sum {
    fn tuned<T: Real>(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let mut dims = inputs[0].dims().to_vec();
        let len = dims.remove(self.dim);
        let inner: usize = dims[self.dim..].iter().product();
        let divisor = T::from_f64(if self.is_mean { len as f64 } else { 1. });
        let (x, mut y) = (Data::<T>::of(inputs[0])?, unfilled(dims.iter().product()));
        let x = &*x.read();
        for_row_runs(&mut y, (inner, len), |first, run| {
            for (outer, y) in (first..).zip(run.chunks_exact_mut(inner)) {
                let x = &x[outer * len * inner..][..len * inner];
                match y {
                    [y] => *y = simd!(T, |s| sum_row(s, x)) / divisor,
                    _ => y
                        .iter_mut()
                        .zip(columns::sums(x, inner))
                        .for_each(|(y, sum)| *y = sum / divisor),
                }
            }
        });
        record(inputs, y, dims, move |mut dy, back| {
            dy.iter_mut().for_each(|dy| *dy /= divisor);
            let mut dx = unfilled(dy.len() * len);
            for_row_runs(&mut dx, (len * inner, 1), |first, run| {
                for (dx, dy) in
                    run.chunks_exact_mut(len * inner).zip(dy[first * inner..].chunks_exact(inner))
                {
                    match *dy {
                        [dy] => dx.fill(dy),
                        _ => dx.chunks_exact_mut(inner).for_each(|dx| dx.copy_from_slice(dy)),
                    }
                }
            });
            back.give(0, || dx);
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
