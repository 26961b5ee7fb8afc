use super::Softmax;
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("softmax");

impl Kernel<Cuda> for Softmax {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        call.keep_output();
        let x = call.tensor(0)?;
        let (rows, cols) = rows_and_cols(x);
        let y = empty_like(x)?;
        let grid = Grid::of_rows(rows, cols);
        KERNELS.launch("softmax", x, grid, &[x, &y, &self.log, &rows, &cols])?;
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let y = back.output();
        let (rows, cols) = rows_and_cols(y);
        let (dx, grid) = (empty_like(y)?, Grid::of_rows(rows, cols));
        let arguments: Arguments = &[y, dy.peek(), &dx, &self.log, &rows, &cols];
        KERNELS.launch("softmax_backward", y, grid, arguments)?;
        back.give(0, || Ok(dx))
    }
}
