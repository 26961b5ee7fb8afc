use super::{GAIN, RowNorm, SHIFT, X};
use crate::backend::cuda::Columns;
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
        if back.wants(GAIN) || back.wants(SHIFT) {
            let columns = Columns::new(dy, [1, rows, cols])?;
            let (d_gain, d_shift) = (empty_like(gain)?, empty_like(gain)?);
            let arguments: Arguments = &[x, statistics, dy, &d_gain, &d_shift, &columns];
            KERNELS.launch("row_norm_parameters", dy, columns.grid, arguments)?;
            back.give(SHIFT, || Ok(d_shift))?;
            back.give(GAIN, || Ok(d_gain))?;
        }
        if !back.wants(X) {
            return Ok(());
        }
        // What a residual connection has carried to the input is added in the same pass.
        let carried = back.take_sum(X)?;
        let carried = carried.as_ref().map(Gradient::peek);
        let dx = empty_like(x)?;
        let grid = Grid::of_rows(rows, cols);
        let arguments: Arguments =
            &[x, gain, statistics, dy, &carried, &dx, &self.remove_mean, &rows, &cols];
        KERNELS.launch("row_norm_backward", x, grid, arguments)?;
        back.give(X, || Ok(dx))
    }
}
