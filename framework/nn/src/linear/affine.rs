//! The product with a weight in the type of its input, and the bias.

use candle_core::{Result, Tensor};

use crate::cuda::copy::{self, Write};
use crate::cuda::{self, channels, pointwise};
use crate::data::Data;
use crate::graph::{CudaBackward, CudaCall, Gradient, Operands, Recording, needs_gradient};
use crate::kernels::columns;
use crate::kernels::gemm::{Matrix, Start, gemm, product};
use crate::kernels::pointwise::Function;
use crate::kernels::simd::Real;
use crate::op::{self, Casting, Op};
use crate::ops;

/// Only the weight's gradient needs the input, which a frozen layer therefore does not keep.
const KEPT: &str = "the input is kept if the weight takes a gradient";

#[derive(Clone)]
pub(super) struct Affine {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub is_transposed: bool,
    /// Of the result.
    pub shape: Vec<usize>,
}

/// The weight as (outputs, inputs).
fn oriented<T: Real>(
    weight: &[T],
    (outputs, inputs): (usize, usize),
    is_transposed: bool,
) -> Matrix<'_, T> {
    if is_transposed {
        Matrix::dense(weight, inputs, outputs).t()
    } else {
        Matrix::dense(weight, outputs, inputs)
    }
}

impl Affine {
    /// The product that turns the result's gradient into that of the input `x`.
    pub fn backward(&self, x: &Tensor) -> Self {
        Self {
            rows: self.rows,
            inputs: self.outputs,
            outputs: self.inputs,
            is_transposed: !self.is_transposed,
            shape: x.dims().to_vec(),
        }
    }

    fn recording<'a>(
        &self,
        operands: &'a Operands,
        kept_x: Option<Tensor>,
        kept_weight: Tensor,
    ) -> Recording<'a> {
        let &Self { rows, inputs, outputs, is_transposed, .. } = self;
        let backward = self.backward(operands[0]);
        Recording::of(operands).second_order(move |dy, again| {
            again.give(0, |again| {
                op::run("linear", &backward, [dy, &again.input(1, &kept_weight)?])
            })?;
            let dy = dy.reshape((rows, outputs))?;
            again.give(1, |again| {
                let x = again.input(0, kept_x.as_ref().expect(KEPT))?.reshape((rows, inputs))?;
                if is_transposed { ops::matmul(&x.t()?, &dy) } else { ops::matmul(&dy.t()?, &x) }
            })?;
            again.give(2, |_| ops::sum(&dy, 0))
        })
    }

    /// The weight as (inputs, outputs).
    pub fn right_factor(&self, weight: &Tensor) -> Result<Tensor> {
        if self.is_transposed { Ok(weight.clone()) } else { weight.t() }
    }

    /// Without the bias.
    pub fn product_on_cuda(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let x = x.reshape((self.rows, self.inputs))?;
        cuda::product::multiply(&x, &self.right_factor(weight)?, x.dtype())
    }

    fn backward_on_cuda(
        &self,
        x: Option<&Tensor>,
        weight: &Tensor,
        dy: &Tensor,
        back: &mut CudaBackward,
    ) -> Result<()> {
        use cuda::product::{multiply, multiply_into};
        let x_shape = (self.rows, self.inputs);
        let dy = dy.reshape((self.rows, self.outputs))?;
        back.give(2, || channels::bias_gradient(&dy, self.outputs))?;
        let dtype = back.product_dtype(1);
        back.give(1, || {
            let x = x.expect(KEPT).reshape(x_shape)?;
            match self.is_transposed {
                true => multiply(&x.t()?, &dy, dtype),
                false => multiply(&dy.t()?, &x, dtype),
            }
        })?;
        if !back.wants(0) {
            return Ok(());
        }
        let factor = self.right_factor(weight)?.t()?;
        let Some(mut sum) = back.take_sum(0)? else {
            let dtype = back.product_dtype(0);
            return back.give(0, || multiply(&dy, &factor, dtype));
        };
        if !sum.is_exclusive() {
            sum = Gradient::fresh(copy::scaled(sum.peek(), 1., dy.dtype())?);
        }
        multiply_into(&sum.peek().reshape(x_shape)?, &dy, &factor, Write::Add)?;
        back.pass_on(0, sum)
    }
}

impl Op for Affine {
    const CASTING: Casting = Casting::Product;

    fn tuned<T: Real>(&self, operands: &Operands) -> Result<Tensor> {
        let &Self { rows, inputs, outputs, is_transposed, .. } = self;
        let x = Data::<T>::of(operands[0])?;
        let weight = Data::<T>::of(operands[1])?;
        let bias = Data::optional(operands.get(2))?;
        let y = product(
            Matrix::dense(&x.read(), rows, inputs),
            oriented(&weight.read(), (outputs, inputs), is_transposed).t(),
            Start::bias(bias.as_ref().map(Data::read).as_deref()),
        );
        let x = Some(x).filter(|_| needs_gradient(operands[1]));
        let kept_x = x.as_ref().map(|x| x.tensor().clone());
        let recording = self.recording(operands, kept_x, weight.tensor().clone());
        recording.finish(y, &self.shape[..], move |dy, back| {
            back.give(2, || columns::sums(&dy, outputs));
            let dy = Matrix::dense(&dy, rows, outputs);
            back.write(1, |dw, accumulate| {
                let x = x.as_ref().expect(KEPT).read();
                let start = Start::accumulating(accumulate);
                match Matrix::dense(&x, rows, inputs) {
                    x if is_transposed => gemm(x.t(), dy, (dw, outputs), start),
                    x => gemm(dy.t(), x, (dw, inputs), start),
                }
            });
            back.write(0, |dx, accumulate| {
                let start = Start::accumulating(accumulate);
                gemm(
                    dy,
                    oriented(&weight.read(), (outputs, inputs), is_transposed),
                    (dx, inputs),
                    start,
                );
            });
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let x = call.kept(0)?;
        let weight = call.kept(1)?;
        let y =
            pointwise::with_bias(self.product_on_cuda(&x, &weight)?, call.parameter(2)?.as_ref())?;
        let affine = self.clone();
        let x = Some(x).filter(|_| call.needs_gradient(1));
        let recording = self.recording(call.operands, x.clone(), weight.clone());
        recording.finish_on_cuda(call, y, &self.shape[..], move |dy, back| {
            affine.backward_on_cuda(x.as_ref(), &weight, dy.peek(), back)
        })
    }

    fn composed(&self, operands: &[&Tensor]) -> Result<Tensor> {
        // Candle's matmul misreads some strided batches, so it gets one contiguous matrix.
        let x = operands[0].reshape((self.rows, self.inputs))?;
        let weight = operands[1].contiguous()?;
        let y = x.matmul(&if self.is_transposed { weight } else { weight.t()? })?;
        let y = match operands.get(2) {
            Some(bias) => y.broadcast_add(bias)?,
            None => y,
        };
        y.reshape(&self.shape[..])
    }
}

/// A linear layer and the activation after it.
#[derive(Clone)]
pub(super) struct Activated {
    pub affine: Affine,
    pub function: Function,
}

impl Op for Activated {
    const CASTING: Casting = Casting::Product;

    fn tuned<T: Real>(&self, operands: &Operands) -> Result<Tensor> {
        op::run("linear", &self.function, [&self.affine.tuned::<T>(operands)?])
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let Self { affine, function } = self.clone();
        let x = call.kept(0)?;
        let weight = call.kept(1)?;
        let bias = call.parameter(2)?;
        let product = affine.product_on_cuda(&x, &weight)?;
        let y = pointwise::activate(&product, bias.as_ref(), function)?;
        let kept = [&x, &weight].into_iter().chain(&bias).cloned().collect();
        let whole = self.clone();
        let mut recording =
            Recording::of(call.operands).second_order_through(kept, move |x| whole.composed(x));
        // The result of a ReLU tells its slope as well as its input does, which can then be freed.
        let product = Some(product).filter(|_| function != Function::Relu);
        if product.is_none() {
            recording = recording.keep_output();
        }
        recording.finish_on_cuda(call, y, &self.affine.shape[..], move |dy, back| {
            let dy = match &product {
                Some(product) => {
                    pointwise::activate_backward(product, bias.as_ref(), function, dy.peek())?
                }
                None => pointwise::activate_backward(&back.output()?, None, function, dy.peek())?,
            };
            affine.backward_on_cuda(Some(&x), &weight, &dy, back)
        })
    }

    fn composed(&self, operands: &[&Tensor]) -> Result<Tensor> {
        self.function.composed(&[&self.affine.composed(operands)?])
    }
}
