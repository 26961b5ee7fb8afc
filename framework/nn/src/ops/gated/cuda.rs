use super::Gated;
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("gated");

impl Kernel<Cuda> for Gated {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        let (gate, x) = (call.tensor(0)?, call.tensor(1)?);
        let (y, len) = (empty_like(x)?, x.elem_count());
        KERNELS.launch(
            "gate",
            x,
            Grid::of_cells(x, 1, len),
            &[gate, x, &y, &Some(self.0), &len],
        )?;
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let (gate, x) = (back.tensor(0), back.tensor(1));
        let (d_gate, dx, len) = (empty_like(x)?, empty_like(x)?, x.elem_count());
        let arguments: Arguments = &[gate, x, dy.peek(), &d_gate, &dx, &Some(self.0), &len];
        KERNELS.launch("gate_backward", x, Grid::of_cells(x, 1, len), arguments)?;
        back.give(0, || Ok(d_gate))?;
        back.give(1, || Ok(dx))
    }
}
