use super::Sum;
use crate::backend::cuda::column_sums;
use crate::ops::prelude::cuda::*;

impl Kernel<Cuda> for Sum {
    /// The type of the input.
    type Saved = DType;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, DType)> {
        let Self { outer, len, inner, divisor, .. } = *self;
        Ok((column_sums(call.tensor(0)?, [outer, len, inner], 1. / divisor)?, call.dtype()))
    }

    fn backward(&self, dtype: &DType, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let Self { outer, len, inner, divisor, .. } = *self;
        let spread = dy.peek().reshape((outer, 1, inner))?.broadcast_as((outer, len, inner))?;
        back.give(0, || copy::scaled(&spread, 1. / divisor, *dtype))
    }
}
