use super::{Add, pass_to_both};
use crate::ops::prelude::cuda::*;

impl Kernel<Cuda> for Add {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        Ok((copy::add(call.tensor(0)?, call.tensor(1)?)?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let repeated = back.shape(1);
        if repeated == dy.shape() {
            return pass_to_both(dy, back);
        }
        // This sum stays in f32, as a parameter's gradient is.
        back.give(1, || bias_gradient(dy.peek(), repeated.elem_count()))?;
        back.pass_on(0, || Ok(dy))
    }
}
