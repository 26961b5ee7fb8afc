//! The linear layer.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::linear(4, 2, vb))?;
//! let x = Tensor::ones((3, 5, 4), DType::F32, &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.dims(), [3, 5, 2]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::cuda::copy::{self, Write};
use crate::cuda::{self, channels, pointwise};
use crate::data::Data;
use crate::graph::{CudaBackward, CudaCall, Gradient, Operands, Recording};
use crate::init;
use crate::kernels::columns;
use crate::kernels::gemm::{Matrix, Start, gemm, product};
use crate::kernels::pointwise::Function;
use crate::kernels::simd::Real;
use crate::op::{self, Casting, Op};
use crate::ops;

/// `y = x · weightᵀ + bias` over the last axis of an input of any rank.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    is_transposed: bool,
}

impl Linear {
    /// A layer with a weight of (outputs, inputs) and a bias of (outputs).
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, is_transposed: false }
    }

    /// A layer with a weight of (inputs, outputs), as GPT-2 stores them.
    pub fn transposed(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias, is_transposed: true }
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// The numbers of inputs and of outputs.
    pub(crate) fn features(&self) -> Result<(usize, usize)> {
        let (rows, cols) = self.weight.dims2()?;
        Ok(if self.is_transposed { (rows, cols) } else { (cols, rows) })
    }

    /// The weight, as it is stored.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// This layer and then `function`, which on CUDA adds the bias in the same pass.
    pub(crate) fn activated(&self, x: &Tensor, function: Function) -> Result<Tensor> {
        let activated = Activated { affine: self.plan(x)?, function };
        op::run("linear", &activated, [x, &self.weight].into_iter().chain(self.bias()))
    }

    fn plan(&self, x: &Tensor) -> Result<Affine> {
        let (Some((&inputs, leading)), Ok((weight_inputs, outputs))) =
            (x.dims().split_last(), self.features())
        else {
            bail!("linear: cannot apply weight {:?} to input {:?}", self.weight.dims(), x.dims())
        };
        if inputs != weight_inputs {
            bail!(
                "linear: input {:?} has {inputs} features but weight {:?} takes {weight_inputs}",
                x.dims(),
                self.weight.dims()
            )
        }
        op::check_vector("linear", "bias", self.bias(), outputs, x.dims())?;
        let shape = [leading, &[outputs]].concat();
        crate::memory::check_result("linear", &shape, x)?;
        Ok(Affine {
            rows: leading.iter().product(),
            inputs,
            outputs,
            is_transposed: self.is_transposed,
            shape,
        })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op::run("linear", &self.plan(x)?, [x, &self.weight].into_iter().chain(self.bias()))
    }
}

#[derive(Clone)]
struct Affine {
    rows: usize,
    inputs: usize,
    outputs: usize,
    is_transposed: bool,
    shape: Vec<usize>,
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
    fn recording<'a>(
        &self,
        operands: &'a Operands,
        kept_x: Tensor,
        kept_weight: Tensor,
    ) -> Recording<'a> {
        let &Self { rows, inputs, outputs, is_transposed, .. } = self;
        Recording::of(operands).second_order(move |dy, again| {
            again.give(0, |again| {
                let weight = again.input(1, &kept_weight)?;
                Linear { weight, bias: None, is_transposed: !is_transposed }.forward(dy)
            })?;
            let dy = dy.reshape((rows, outputs))?;
            again.give(1, |again| {
                let x = again.input(0, &kept_x)?.reshape((rows, inputs))?;
                if is_transposed { ops::matmul(&x.t()?, &dy) } else { ops::matmul(&dy.t()?, &x) }
            })?;
            again.give(2, |_| ops::sum(&dy, 0))
        })
    }

    /// The weight as (inputs, outputs).
    fn right_factor(&self, weight: &Tensor) -> Result<Tensor> {
        if self.is_transposed { Ok(weight.clone()) } else { weight.t() }
    }

    /// Without the bias.
    fn product_on_cuda(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let x = x.reshape((self.rows, self.inputs))?;
        cuda::product::multiply(&x, &self.right_factor(weight)?, x.dtype())
    }

    fn backward_on_cuda(
        &self,
        x: &Tensor,
        weight: &Tensor,
        dy: &Tensor,
        back: &mut CudaBackward,
    ) -> Result<()> {
        use cuda::product::{multiply, multiply_into};
        let x = x.reshape((self.rows, self.inputs))?;
        let dy = dy.reshape((self.rows, self.outputs))?;
        back.give(2, || channels::bias_gradient(&dy, self.outputs))?;
        let dtype = back.product_dtype(1);
        back.give(1, || match self.is_transposed {
            true => multiply(&x.t()?, &dy, dtype),
            false => multiply(&dy.t()?, &x, dtype),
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
        multiply_into(&sum.peek().reshape(x.shape())?, &dy, &factor, Write::Add)?;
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
        let recording = self.recording(operands, x.tensor().clone(), weight.tensor().clone());
        recording.finish(y, &self.shape[..], move |dy, back| {
            back.give(2, || columns::sums(&dy, outputs));
            let dy = Matrix::dense(&dy, rows, outputs);
            back.write(1, |dw, accumulate| {
                let x = x.read();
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
        let recording = self.recording(call.operands, x.clone(), weight.clone());
        recording.finish_on_cuda(call, y, &self.shape[..], move |dy, back| {
            affine.backward_on_cuda(&x, &weight, dy.peek(), back)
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
struct Activated {
    affine: Affine,
    function: Function,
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
            affine.backward_on_cuda(&x, &weight, &dy, back)
        })
    }

    fn composed(&self, operands: &[&Tensor]) -> Result<Tensor> {
        self.function.composed(&[&self.affine.composed(operands)?])
    }
}

/// A linear layer with a bias.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// A linear layer without a bias.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// A linear layer, with a bias if `bias` is set.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let (weight, bias) = init::weight_and_bias(&vb, &[out_dim, in_dim], bias.then_some(out_dim))?;
    Ok(Linear::new(weight, bias))
}

/// A linear layer with a bias and a weight of (inputs, outputs): `Conv1D` in `transformers`.
pub fn linear_transposed(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    let init = init::fan_in_uniform(in_dim);
    let weight = vb.get_with_hints((in_dim, out_dim), "weight", init)?;
    Ok(Linear::transposed(weight, Some(vb.get_with_hints(out_dim, "bias", init)?)))
}
