use super::{Binary, Operator};
use crate::ops::prelude::cuda::*;

impl Kernel<Cuda> for Binary {
    type Saved = ();

    /// A residual connection, a bias or a position embedding.
    fn supports(&self, call: &Call<Cuda>) -> bool {
        self.operator == Operator::Add && call.inputs[0].dims().ends_with(call.inputs[1].dims())
    }

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        Ok((copy::add(call.tensor(0)?, call.tensor(1)?)?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let repeated = back.shape(1);
        if repeated == dy.shape() {
            back.pass_on(1, || Ok(dy.clone()))?;
        } else {
            // This sum stays in f32, as a parameter's gradient is.
            back.give(1, || bias_gradient(dy.peek(), repeated.elem_count()))?;
        }
        back.pass_on(0, || Ok(dy))
    }
}
