//! Activations, sums, dropout and rotary embeddings.

use candle_core::{Result, Tensor};

use super::gpu::empty_like;
use super::launch::{Argument, Struct, rows_and_cols};
use super::work::{Grid, Source};
use crate::kernels::dropout::DropMask;
use crate::kernels::pointwise::Function;

/// `None` is the identity.
impl Argument for Option<Function> {
    fn write(&self, bytes: &mut Vec<u8>) {
        // In the order of the kernels' `FunctionKind`.
        let kind: usize = match *self {
            Some(Function::Relu) => 0,
            Some(Function::Relu2) => 1,
            Some(Function::Relu6) => 2,
            Some(Function::LeakyRelu(_)) => 3,
            Some(Function::Elu { .. }) => 4,
            Some(Function::Gelu) => 5,
            Some(Function::GeluTanh) => 6,
            Some(Function::Silu) => 7,
            Some(Function::Sigmoid) => 8,
            Some(Function::Tanh) => 9,
            Some(Function::HardSigmoid) => 10,
            Some(Function::HardSwish) => 11,
            Some(Function::Mish) => 12,
            Some(Function::Softplus) => 13,
            Some(Function::Abs) => 14,
            Some(Function::Huber(_)) => 15,
            None => 16,
        };
        let [alpha, scale] = match *self {
            Some(Function::LeakyRelu(alpha) | Function::Huber(alpha)) => [alpha, 1.],
            Some(Function::Elu { alpha, scale }) => [alpha, scale],
            _ => [0., 1.],
        };
        Struct(&[&kind, &alpha, &scale]).write(bytes);
    }
}

/// Without a bias a tensor is one long row, in which every quad is whole.
fn matrix(x: &Tensor, bias: Option<&Tensor>) -> (usize, usize) {
    if bias.is_some() { rows_and_cols(x) } else { (1, x.elem_count()) }
}

/// Writes `function(x + bias)` to `y`, which may be `x`. The bias is f32, and is along the last axis.
pub(crate) fn activate_into(
    y: &Tensor,
    x: &Tensor,
    bias: Option<&Tensor>,
    function: Option<Function>,
) -> Result<()> {
    let (rows, cols) = matrix(x, bias);
    let grid = Grid::of_cells(rows, cols);
    Source::Pointwise.launch("activate", x, grid, &[x, &bias, y, &function, &rows, &cols])
}

pub(crate) fn activate(x: &Tensor, bias: Option<&Tensor>, function: Function) -> Result<Tensor> {
    let y = empty_like(x)?;
    activate_into(&y, x, bias, Some(function))?;
    Ok(y)
}

/// Adds any `bias` in place.
pub(crate) fn with_bias(x: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    if bias.is_some() {
        activate_into(&x, &x, bias, None)?;
    }
    Ok(x)
}

pub(crate) fn activate_backward(
    x: &Tensor,
    bias: Option<&Tensor>,
    function: Function,
    dy: &Tensor,
) -> Result<Tensor> {
    let (rows, cols) = matrix(x, bias);
    let dx = empty_like(x)?;
    Source::Pointwise.launch(
        "activate_backward",
        x,
        Grid::of_cells(rows, cols),
        &[x, &bias, dy, &dx, &Some(function), &rows, &cols],
    )?;
    Ok(dx)
}

/// `b` has the shape of `a` or of its trailing axes.
pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let cols = b.elem_count();
    let rows = a.elem_count().checked_div(cols).unwrap_or(0);
    let y = empty_like(a)?;
    Source::Pointwise.launch("add", a, Grid::of_cells(rows, cols), &[a, b, &y, &rows, &cols])?;
    Ok(y)
}

pub(crate) fn drop_out(x: &Tensor, mask: DropMask) -> Result<Tensor> {
    let len = x.elem_count();
    let y = empty_like(x)?;
    Source::Pointwise.launch("drop_out", x, Grid::of_cells(1, len), &[x, &y, &mask, &len])?;
    Ok(y)
}

/// A rotary embedding, with f32 tables.
pub(crate) struct Angles {
    pub cos: Tensor,
    pub sin: Tensor,
    /// 1 or 2, of an input with four axes.
    pub token_axis: usize,
    pub is_interleaved: bool,
}

impl Angles {
    /// A `direction` of -1 undoes one of 1.
    pub fn rotate(&self, x: &Tensor, direction: i32) -> Result<Tensor> {
        let (_, outer, inner, depth) = x.dims4()?;
        let pairs = x.elem_count() / 2;
        let rows_per_token = if self.token_axis == 1 { inner } else { 1 };
        let y = empty_like(x)?;
        let rotation: [&dyn Argument; _] = [
            &pairs,
            &(depth / 2),
            &(outer * inner),
            &rows_per_token,
            &x.dims()[self.token_axis],
            &self.cos.elem_count(),
            &self.is_interleaved,
            &direction,
        ];
        let grid = Grid::of_threads(pairs);
        Source::Pointwise.launch(
            "rotate",
            x,
            grid,
            &[x, &self.cos, &self.sin, &y, &Struct(&rotation)],
        )?;
        Ok(y)
    }
}
