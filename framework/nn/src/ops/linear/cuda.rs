use super::LinearOp;
use crate::ops::activation::cuda::{Activated, activate, add_bias};
use crate::ops::matmul::cuda::{add_product, multiply, multiply_onto_bias};
use crate::ops::prelude::cuda::*;

/// What an activation's slope is computed from, unless its result tells that.
pub(crate) struct BeforeActivation {
    product: Tensor,
    bias: Option<Tensor>,
}

impl Kernel<Cuda> for LinearOp {
    type Saved = Option<BeforeActivation>;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Self::Saved)> {
        let (factors, bias) = (self.factors(call, 0)?, call.wide_tensor(self.bias())?);
        // A pass after the product takes the bias along.
        let has_later_pass = self.activation.is_some() || self.has_residual;
        let product = match bias {
            Some(bias) if !has_later_pass => multiply_onto_bias(factors, bias, call.dtype())?,
            _ => multiply(factors, call.dtype())?,
        };
        if let Some(second) = &self.low_rank {
            add_product(&product, second.factors(call, self.own_factors())?)?;
        }
        if let Some(residual) = self.residual() {
            let bias = bias.expect("a residual comes with a bias");
            add_bias(&product, bias, Some(call.tensor(residual)?))?;
        }
        let Some(function) = self.activation else { return Ok((product, None)) };
        let y = activate(&product, bias, function)?;
        if function.reads_result() {
            call.keep_output();
            return Ok((y, None));
        }
        Ok((y, Some(BeforeActivation { product, bias: bias.cloned() })))
    }

    fn backward(&self, saved: &Self::Saved, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let Some(function) = self.activation else {
            self.derivative(dy.peek(), back)?;
            return self.residual().map_or(Ok(()), |residual| back.pass_on(residual, || Ok(dy)));
        };
        let (values, bias) = match saved {
            Some(BeforeActivation { product, bias }) => (product, bias.as_ref()),
            None => (back.output(), None),
        };
        let activated = Activated { values, bias, function };
        if !back.wants(self.bias()) {
            return self.give_factors(&activated.backward(dy.peek())?, back);
        }
        let (d_product, d_bias) = activated.backward_to_bias(dy.peek())?;
        back.give(self.bias(), || Ok(d_bias))?;
        self.give_factors(&d_product, back)
    }
}
