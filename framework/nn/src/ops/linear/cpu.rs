use super::{LinearOp, WEIGHT};
use crate::ops::matmul::cpu::multiply;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for LinearOp {
    type Saved = ();

    fn supports(&self, _: &Call<Cpu<E>>) -> bool {
        self.activation.is_none() && self.low_rank.is_none() && !self.has_residual
    }

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        if self.narrow_weight.is_none() && call.inputs[WEIGHT].dtype() == T::DTYPE {
            // The product rounds it as it packs it, which spares a copy in bf16.
            call.wide_tensor(WEIGHT)?;
        }
        let bias = call.read_optional(self.bias())?;
        let mut y = unfilled(self.rows * self.outputs);
        multiply(self.factors(call, 0)?, &mut y, Start::bias(bias.as_deref()))?;
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        self.derivative(dy.contiguous()?.peek(), back)
    }

    fn footprint(&self, _: &()) -> Footprint {
        product_footprint::<T>([self.rows, self.inputs, self.outputs])
    }
}
