//! The activations on CUDA, where they can add a bias and a residual in the same pass.

use super::Pointwise;
use crate::backend::cuda::Columns;
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("activation");

impl Kernel<Cuda> for Pointwise {
    type Saved = ();

    /// For the other functions, Candle's kernels are as good.
    fn supports(&self, _: &Call<Cuda>) -> bool {
        kind_of(Some(*self)).is_some()
    }

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        if self.reads_result() {
            call.keep_output();
        }
        Ok((activate(call.tensor(0)?, None, *self)?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let values = if self.reads_result() { back.output() } else { back.tensor(0) };
        back.give(0, || Activated { values, bias: None, function: *self }.backward(dy.peek()))
    }
}

/// The number of an activation among the kernels' `FunctionKind`.
fn kind_of(function: Option<Pointwise>) -> Option<usize> {
    Some(match function {
        Some(Pointwise::Relu) => 0,
        Some(Pointwise::Relu2) => 1,
        Some(Pointwise::Relu6) => 2,
        Some(Pointwise::LeakyRelu(_)) => 3,
        Some(Pointwise::Elu { .. }) => 4,
        Some(Pointwise::Gelu) => 5,
        Some(Pointwise::GeluTanh) => 6,
        Some(Pointwise::Silu) => 7,
        Some(Pointwise::Sigmoid) => 8,
        Some(Pointwise::Tanh) => 9,
        Some(Pointwise::HardSigmoid) => 10,
        Some(Pointwise::HardSwish) => 11,
        Some(Pointwise::Mish) => 12,
        Some(Pointwise::Softplus) => 13,
        Some(Pointwise::Abs) => 14,
        Some(Pointwise::Huber(_)) => 15,
        None => 16,
        Some(_) => return None,
    })
}

/// `None` is the identity.
impl Argument for Option<Pointwise> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let kind = kind_of(*self).expect("only activations have a kernel");
        let [alpha, scale] = match *self {
            Some(Pointwise::LeakyRelu(alpha) | Pointwise::Huber(alpha)) => [alpha, 1.],
            Some(Pointwise::Elu { alpha, scale }) => [alpha, scale],
            _ => [0., 1.],
        };
        Struct(&[&kind, &alpha, &scale]).write(bytes);
    }
}

/// Without a bias a tensor is one long row, in which every pack is whole.
fn matrix(x: &Tensor, bias: Option<&Tensor>) -> (usize, usize) {
    if bias.is_some() { rows_and_cols(x) } else { (1, x.elem_count()) }
}

/// The bias is f32, and is along the last axis.
pub(crate) fn activate(x: &Tensor, bias: Option<&Tensor>, function: Pointwise) -> Result<Tensor> {
    let (y, (rows, cols)) = (empty_like(x)?, matrix(x, bias));
    let arguments: Arguments = &[x, &bias, &ABSENT, &y, &Some(function), &rows, &cols];
    KERNELS.launch("activate", x, Grid::of_cells(x, rows, cols), arguments)?;
    Ok(y)
}

/// Adds the `bias`, and any `residual` of its own size, to `x` in place.
pub(crate) fn add_bias(x: &Tensor, bias: &Tensor, residual: Option<&Tensor>) -> Result<()> {
    let (rows, cols) = rows_and_cols(x);
    let arguments: Arguments = &[x, bias, &residual, x, &None::<Pointwise>, &rows, &cols];
    KERNELS.launch("activate", x, Grid::of_cells(x, rows, cols), arguments)
}

/// What the slope of a function is computed from: its input before the bias, or its result if it
/// [reads](Pointwise::reads_result) that.
pub(crate) struct Activated<'a> {
    pub values: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub function: Pointwise,
}

impl Activated<'_> {
    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let (rows, cols) = matrix(self.values, self.bias);
        self.launch("activate_backward", Grid::of_cells(dy, rows, cols), dy, [&rows, &cols])
    }

    /// [`Self::backward`], and the sum of its rows in f32.
    pub fn backward_to_bias(&self, dy: &Tensor) -> Result<(Tensor, Tensor)> {
        let (rows, cols) = rows_and_cols(self.values);
        let columns = Columns::new(dy, [1, rows, cols])?;
        let d_bias = empty(cols, DType::F32, dy.device())?;
        let dx =
            self.launch("activate_and_bias_backward", columns.grid, dy, [&d_bias, &columns])?;
        Ok((dx, d_bias))
    }

    fn launch(
        &self,
        kernel: &'static str,
        grid: Grid,
        dy: &Tensor,
        rest: [&dyn Argument; 2],
    ) -> Result<Tensor> {
        let dx = empty_like(self.values)?;
        let backward = Struct(&[self.values, &self.bias, dy, &dx, &Some(self.function)]);
        KERNELS.launch(kernel, dy, grid, &[&backward, rest[0], rest[1]])?;
        Ok(dx)
    }
}
