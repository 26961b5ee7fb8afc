use super::DropMask;
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("dropout");

impl Kernel<Cuda> for DropMask {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        Ok((drop_out(call.tensor(0)?, *self)?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        back.give(0, || drop_out(dy.peek(), *self))
    }
}

fn drop_out(x: &Tensor, mask: DropMask) -> Result<Tensor> {
    let len = x.elem_count();
    let y = empty_like(x)?;
    KERNELS.launch("drop_out", x, Grid::of_cells(x, 1, len), &[x, &y, &mask, &len])?;
    Ok(y)
}

impl Argument for DropMask {
    fn write(&self, bytes: &mut Vec<u8>) {
        Struct(&[&&self.key[..], &self.threshold, &self.scale]).write(bytes);
    }
}
