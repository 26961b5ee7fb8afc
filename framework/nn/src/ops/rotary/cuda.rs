use super::{COS, Rotation, SIN, has_fixed_angles};
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("rotary");

impl Kernel<Cuda> for Rotation {
    type Saved = ();

    fn supports(&self, call: &Call<Cuda>) -> bool {
        has_fixed_angles(&call.wanted)
    }

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        let table =
            |input| call.wide_tensor(input).map(|table| table.expect("there are two tables"));
        Ok((self.launch(call.tensor(0)?, [table(COS)?, table(SIN)?], 1)?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let tables = [back.tensor(COS), back.tensor(SIN)];
        back.give(0, || self.launch(dy.peek(), tables, -1))
    }
}

impl Rotation {
    /// A `direction` of -1 undoes one of 1.
    fn launch(&self, x: &Tensor, [cos, sin]: [&Tensor; 2], direction: i32) -> Result<Tensor> {
        let [batch, outer, inner, depth] = self.dims;
        let rows = batch * outer * inner;
        let rows_per_token = if self.token_axis == 1 { inner } else { 1 };
        let y = empty_like(x)?;
        let rotation: [&dyn Argument; _] = [
            &rows,
            &(depth / 2),
            &(outer * inner),
            &rows_per_token,
            &self.dims[self.token_axis],
            &cos.elem_count(),
            &self.interleaved,
            &direction,
        ];
        let grid = Grid::of_cells(x, rows, depth / 2);
        KERNELS.launch("rotate", x, grid, &[x, cos, sin, &y, &Struct(&rotation)])?;
        Ok(y)
    }
}
