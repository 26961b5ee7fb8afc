use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use crate::axes::{permute, sum};
use crate::cuda;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::kernels::elementwise::{copy, for_row_runs};
use crate::kernels::simd::{Real, simd};
use crate::kernels::softmax as rows;
use crate::kernels::strided;
use crate::op::{self, Op};

/// eˣ divided by its sum along `dim`.
pub fn softmax<I: Dim>(x: &Tensor, dim: I) -> Result<Tensor> {
    Softmax { log: false }.along("softmax", x, dim.to_index(x.shape(), "softmax")?)
}

/// [`softmax`] along the last axis.
pub fn softmax_last_dim(x: &Tensor) -> Result<Tensor> {
    softmax(x, D::Minus1)
}

/// The logarithm of [`softmax`], without overflow or underflow.
pub fn log_softmax<I: Dim>(x: &Tensor, dim: I) -> Result<Tensor> {
    Softmax { log: true }.along("log_softmax", x, dim.to_index(x.shape(), "log_softmax")?)
}

/// Along the last axis.
struct Softmax {
    log: bool,
}

impl Softmax {
    fn recording<'a>(&self, inputs: &'a Operands) -> Recording<'a> {
        let log = self.log;
        Recording::of(inputs).keep_output().second_order(move |dy, again| {
            let y = again.output()?;
            let row_sums = |x: &Tensor| sum(x, D::Minus1)?.unsqueeze(D::Minus1);
            again.give(0, |_| match log {
                true => dy - y.exp()?.broadcast_mul(&row_sums(dy)?)?,
                false => &y * dy.broadcast_sub(&row_sums(&(dy * &y)?)?)?,
            })
        })
    }

    fn along(&self, name: &'static str, x: &Tensor, dim: usize) -> Result<Tensor> {
        if dim + 1 == x.rank() {
            return op::run(name, self, [x]);
        }
        let mut order: Vec<_> = (0..x.rank()).collect();
        order[dim..].rotate_left(1);
        let back = strided::inverse(&order);
        permute(name, &op::run(name, self, [&permute(name, x, order)?])?, back)
    }
}

impl Op for Softmax {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let log = self.log;
        let cols = inputs[0].dim(D::Minus1)?;
        let mut y = copy(&Data::<T>::of(inputs[0])?.read());
        for_row_runs(&mut y, (cols, 4), |_, run| {
            simd!(T, |s| for row in run.chunks_exact_mut(cols) {
                if log { rows::log_softmax(s, row) } else { rows::softmax(s, row, T::nan()) }
            });
        });
        self.recording(inputs).finish(y, inputs[0].shape(), move |mut dy, back| {
            let y = back.outputs()[0].read();
            let y = &*y;
            for_row_runs(&mut dy, (cols, 2), |first, run| {
                simd!(T, |s| for (y, dy) in
                    y[first * cols..].chunks_exact(cols).zip(run.chunks_exact_mut(cols))
                {
                    if log {
                        rows::log_softmax_backward(s, y, dy)
                    } else {
                        rows::softmax_backward(s, y, dy, T::one())
                    }
                });
            });
            back.give(0, || dy);
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let log = self.log;
        let y = cuda::rows::softmax(&call.input(0)?, log)?;
        self.recording(call.operands).finish_on_cuda(
            call,
            y,
            call.operands[0].shape(),
            move |dy, back| {
                let y = back.output()?;
                back.give(0, || cuda::rows::softmax_backward(&y, dy.peek(), log))
            },
        )
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let shifted = inputs[0].broadcast_sub(&inputs[0].detach().max_keepdim(D::Minus1)?)?;
        let exponentials = shifted.exp()?;
        let sums = exponentials.sum_keepdim(D::Minus1)?;
        if self.log {
            shifted.broadcast_sub(&sums.log()?)
        } else {
            exponentials.broadcast_div(&sums)
        }
    }
}
