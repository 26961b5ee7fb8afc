//! The activations on CUDA, where they can add a bias in the same pass.

use super::Pointwise;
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
        back.give(0, || activate_backward(values, None, *self, dy.peek()))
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

/// Without a bias a tensor is one long row, in which every quad is whole.
fn matrix(x: &Tensor, bias: Option<&Tensor>) -> (usize, usize) {
    if bias.is_some() { rows_and_cols(x) } else { (1, x.elem_count()) }
}

/// Writes `f(x + bias)` to `y`, which may be `x`. The bias is f32, and is along the last axis.
fn write(y: &Tensor, f: Option<Pointwise>, x: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    let (rows, cols) = matrix(x, bias);
    KERNELS.launch("activate", x, Grid::of_cells(rows, cols), &[x, &bias, y, &f, &rows, &cols])
}

pub(crate) fn activate(x: &Tensor, bias: Option<&Tensor>, function: Pointwise) -> Result<Tensor> {
    let y = empty_like(x)?;
    write(&y, Some(function), x, bias)?;
    Ok(y)
}

/// Adds any `bias` in place.
pub(crate) fn with_bias(x: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    if bias.is_some() {
        write(&x, None, &x, bias)?;
    }
    Ok(x)
}

pub(crate) fn activate_backward(
    x: &Tensor,
    bias: Option<&Tensor>,
    function: Pointwise,
    dy: &Tensor,
) -> Result<Tensor> {
    let (rows, cols) = matrix(x, bias);
    let dx = empty_like(x)?;
    let grid = Grid::of_cells(rows, cols);
    let arguments: Arguments = &[x, &bias, dy, &dx, &Some(function), &rows, &cols];
    KERNELS.launch("activate_backward", x, grid, arguments)?;
    Ok(dx)
}
