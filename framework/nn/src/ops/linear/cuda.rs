use super::LinearOp;
use crate::ops::activation::cuda::{activate, activate_backward, with_bias};
use crate::ops::matmul::cuda::{add_product, multiply};
use crate::ops::prelude::cuda::*;

/// What an activation's slope is computed from, unless its result tells that.
pub(crate) struct BeforeActivation {
    product: Tensor,
    bias: Option<Tensor>,
}

impl Kernel<Cuda> for LinearOp {
    type Saved = Option<BeforeActivation>;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Self::Saved)> {
        let product = multiply(self.factors(call, 0)?, call.dtype())?;
        if let Some(second) = &self.low_rank {
            add_product(&product, second.factors(call, self.own_factors())?)?;
        }
        let bias = call.wide_tensor(self.bias())?;
        let Some(function) = self.activation else { return Ok((with_bias(product, bias)?, None)) };
        let y = activate(&product, bias, function)?;
        if function.reads_result() {
            call.keep_output();
            return Ok((y, None));
        }
        Ok((y, Some(BeforeActivation { product, bias: bias.cloned() })))
    }

    fn backward(&self, saved: &Self::Saved, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let dy = match (self.activation, saved) {
            (None, _) => dy.peek(),
            (Some(function), None) => &activate_backward(back.output(), None, function, dy.peek())?,
            (Some(function), Some(BeforeActivation { product, bias })) => {
                &activate_backward(product, bias.as_ref(), function, dy.peek())?
            }
        };
        self.derivative(dy, back)
    }
}
