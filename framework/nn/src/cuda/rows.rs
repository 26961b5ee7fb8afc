//! Softmax and the norms over the last axis.

use candle_core::{DType, Result, Tensor};

use super::gpu::{empty, empty_like};
use super::launch::{Columns, rows_and_cols};
use super::work::{Grid, Source};
use crate::kernels::row_norm::RowNorm;

pub(crate) fn softmax(x: &Tensor, is_log: bool) -> Result<Tensor> {
    let (rows, cols) = rows_and_cols(x);
    let y = empty_like(x)?;
    Source::Rows.launch(
        "softmax",
        x,
        Grid::of_rows(rows, cols),
        &[x, &y, &is_log, &rows, &cols],
    )?;
    Ok(y)
}

pub(crate) fn softmax_backward(y: &Tensor, dy: &Tensor, is_log: bool) -> Result<Tensor> {
    let (rows, cols) = rows_and_cols(y);
    let dx = empty_like(y)?;
    let grid = Grid::of_rows(rows, cols);
    Source::Rows.launch("softmax_backward", y, grid, &[y, dy, &dx, &is_log, &rows, &cols])?;
    Ok(dx)
}

/// What the backward pass of a norm needs.
pub(crate) struct Normalised {
    x: Tensor,
    gain: Tensor,
    /// Each row's mean and inverse standard deviation.
    statistics: Tensor,
    removes_mean: bool,
}

/// The gain and the shift are f32.
pub(crate) fn normalise(
    norm: RowNorm,
    x: Tensor,
    gain: Tensor,
    shift: Option<&Tensor>,
) -> Result<(Tensor, Normalised)> {
    let (rows, cols) = rows_and_cols(&x);
    let y = empty_like(&x)?;
    let statistics = empty((rows, 2), DType::F32, x.device())?;
    Source::Rows.launch(
        "row_norm",
        &x,
        Grid::of_rows(rows, cols),
        &[&x, &gain, &shift, &y, &statistics, &norm.eps, &norm.remove_mean, &rows, &cols],
    )?;
    Ok((y, Normalised { x, gain, statistics, removes_mean: norm.remove_mean }))
}

impl Normalised {
    /// The input's gradient, plus any that is `carried` to it another way.
    pub fn input_gradient(&self, dy: &Tensor, carried: Option<&Tensor>) -> Result<Tensor> {
        let Self { x, gain, statistics, removes_mean } = self;
        let (rows, cols) = rows_and_cols(x);
        let dx = empty_like(x)?;
        Source::Rows.launch(
            "row_norm_backward",
            x,
            Grid::of_rows(rows, cols),
            &[x, gain, statistics, dy, &carried, &dx, removes_mean, &rows, &cols],
        )?;
        Ok(dx)
    }

    /// Those of the gain and of the shift.
    pub fn parameter_gradients(&self, dy: &Tensor) -> Result<[Tensor; 2]> {
        let (rows, cols) = rows_and_cols(&self.x);
        let columns = Columns::new(dy, [1, rows, cols])?;
        let d_gain = empty_like(&self.gain)?;
        let d_shift = empty_like(&self.gain)?;
        Source::Rows.launch(
            "row_norm_parameters",
            dy,
            columns.grid,
            &[&self.x, &self.statistics, dy, &d_gain, &d_shift, &columns],
        )?;
        Ok([d_gain, d_shift])
    }
}
