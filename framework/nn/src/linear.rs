//! The linear layer.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::autograd::record;
use crate::data::Data;
use crate::init;
use crate::kernels::columns;
use crate::kernels::gemm::{Matrix, Start, gemm, product};
use crate::kernels::simd::Real;
use crate::op::{self, Op};

/// `y = x · weightᵀ + bias` over the last axis of an input of any rank.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// A layer with a weight of (outputs, inputs) and a bias of (outputs).
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias }
    }

    /// The weight, (outputs, inputs).
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (Some((&inputs, leading)), &[outputs, weight_inputs]) =
            (x.dims().split_last(), self.weight.dims())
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
        op::check_vector("linear", ("bias", self.bias()), outputs, x.dims())?;
        let shape = [leading, &[outputs]].concat();
        let affine = Affine { rows: leading.iter().product(), inputs, outputs, shape };
        op::run("linear", &affine, [x, &self.weight].into_iter().chain(self.bias()))
    }
}

struct Affine {
    rows: usize,
    inputs: usize,
    outputs: usize,
    shape: Vec<usize>,
}

impl Op for Affine {
    fn tuned<T: Real>(&self, operands: &[&Tensor]) -> Result<Tensor> {
        let &Self { rows, inputs, outputs, .. } = self;
        let (x, weight) = (Data::<T>::of(operands[0])?, Data::<T>::of(operands[1])?);
        let bias = Data::optional(operands.get(2))?;
        let y = product(
            Matrix::dense(&x.read(), rows, inputs),
            Matrix::dense(&weight.read(), outputs, inputs).t(),
            Start::bias(bias.as_ref().map(Data::read).as_deref()),
        );
        record(operands, y, &self.shape[..], move |dy, back| {
            back.give(2, || columns::sums(&dy, outputs));
            let dy = Matrix::dense(&dy, rows, outputs);
            back.write(1, |dw, accumulate| {
                let start = Start::accumulating(accumulate);
                gemm(dy.t(), Matrix::dense(&x.read(), rows, inputs), (dw, inputs), start);
            });
            back.write(0, |dx, accumulate| {
                let start = Start::accumulating(accumulate);
                gemm(dy, Matrix::dense(&weight.read(), outputs, inputs), (dx, inputs), start);
            });
        })
    }

    fn composed(&self, operands: &[&Tensor]) -> Result<Tensor> {
        // Candle's matmul misreads some strided batches, so it gets one contiguous matrix.
        let x = operands[0].reshape((self.rows, self.inputs))?;
        let y = x.matmul(&operands[1].contiguous()?.t()?)?;
        let y = match operands.get(2) {
            Some(bias) => y.broadcast_add(bias)?,
            None => y,
        };
        y.reshape(&self.shape[..])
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
