use super::{GAIN, RowNorm, SHIFT, X};
use crate::backend::cuda::{WARP, column_sums};
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("row_norm");

impl Kernel<Cuda> for RowNorm {
    /// Each row's mean and inverse standard deviation.
    type Saved = Tensor;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Tensor)> {
        let (x, gain, shift) = (call.tensor(X)?, call.wide_tensor(GAIN)?, call.wide_tensor(SHIFT)?);
        let (rows, cols) = rows_and_cols(x);
        let y = empty_like(x)?;
        let statistics = empty((rows, 2), DType::F32, x.device())?;
        let grid = Grid::of_rows(rows, cols);
        let arguments: Arguments =
            &[x, &gain, &shift, &y, &statistics, &self.eps, &self.remove_mean, &rows, &cols];
        KERNELS.launch("row_norm", x, grid, arguments)?;
        Ok((y, statistics))
    }

    fn backward(&self, statistics: &Tensor, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let (x, gain, dy) = (back.tensor(X), back.tensor(GAIN), dy.peek());
        let (rows, cols) = rows_and_cols(x);
        let trains = back.wants(GAIN) || back.wants(SHIFT);
        let grid = if trains { in_bands(rows, cols) } else { Grid::of_rows(rows, cols) };
        let bands = [2, grid.blocks[0], cols];
        let of_bands = trains.then(|| empty(&bands, DType::F32, x.device())).transpose()?;
        let dx = back.wants(X).then(|| empty_like(x)).transpose()?;
        // What a residual connection has carried to the input is added in the same pass.
        let carried = if back.wants(X) { back.take_sum(X, x.dtype())? } else { None };
        let arguments: Arguments = &[
            x,
            gain,
            statistics,
            dy,
            &carried.as_ref().map(Gradient::peek),
            &dx.as_ref(),
            &of_bands.as_ref(),
            &self.remove_mean,
            &rows,
            &cols,
        ];
        KERNELS.launch("row_norm_backward", x, grid, arguments)?;
        back.give(X, || Ok(dx.expect("it is wanted")))?;
        let Some(of_bands) = of_bands else { return Ok(()) };
        let sums = column_sums(&of_bands, bands, 1.)?;
        back.give(GAIN, || sums.get(0))?;
        back.give(SHIFT, || sums.get(1))
    }
}

/// Blocks of as many rows as leave enough of them, since each writes sums of its own for the gain and the shift.
fn in_bands(rows: usize, cols: usize) -> Grid {
    const ENOUGH_BLOCKS: usize = 256;
    match (rows / ENOUGH_BLOCKS).min(WARP) {
        band @ 4.. => Grid::new(rows.div_ceil(band), [WARP, band]),
        _ => Grid::of_rows(rows, cols),
    }
}
