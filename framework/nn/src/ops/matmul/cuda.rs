use super::{Factor, Product, Products};
use crate::backend::cuda::copy::Write;
use crate::backend::cuda::product;
use crate::ops::prelude::cuda::*;

impl Kernel<Cuda> for Product {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        Ok((multiply(self.factors(call)?, call.dtype())?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        self.derivative(dy.peek(), back)
    }
}

impl Products for Cuda {
    fn give_product(
        back: &mut Backward<Self>,
        input: usize,
        [left, right]: [Factor; 2],
        dy: &Tensor,
    ) -> Result<()> {
        let (left, right) = (left.view(dy.dtype())?, right.view(dy.dtype())?);
        // An f32 weight gets an f32 gradient straight from a product in 16 bits.
        let dtype = if back.has_storage_type(input) { dy.dtype() } else { DType::F32 };
        let Some(sum) = back.take_sum(input, dtype)? else {
            return back.give(input, || product::multiply(&left, &right, dtype));
        };
        let sum = sum.into_writable()?;
        let matrices = sum.peek().reshape((left.dim(0)?, left.dim(1)?, right.dim(2)?))?;
        product::multiply_into(&matrices, &left, &right, Write::Add)?;
        back.pass_on(input, || Ok(sum))
    }

    fn give_row_sum(back: &mut Backward<Self>, input: usize, dy: &Tensor) -> Result<()> {
        let len = back.shape(input).elem_count();
        back.give(input, || bias_gradient(dy, len))
    }
}

/// `left · right`, with operands and a result of `dtype`.
pub(in crate::ops) fn multiply([left, right]: [Factor; 2], dtype: DType) -> Result<Tensor> {
    product::multiply(&left.view(dtype)?, &right.view(dtype)?, dtype)
}

/// [`multiply`] with a `bias` added to each row. The product starts from it, which spares a pass that reads the result.
pub(in crate::ops) fn multiply_onto_bias(
    [left, right]: [Factor; 2],
    bias: &Tensor,
    dtype: DType,
) -> Result<Tensor> {
    let (left, right) = (left.view(dtype)?, right.view(dtype)?);
    let sum = copy::scaled(&bias.broadcast_as((1, left.dim(1)?, right.dim(2)?))?, 1., dtype)?;
    product::multiply_into(&sum, &left, &right, Write::Add)?;
    Ok(sum)
}

/// Adds `left · right` in place to what [`multiply`] has given.
pub(in crate::ops) fn add_product(sum: &Tensor, [left, right]: [Factor; 2]) -> Result<()> {
    product::multiply_into(sum, &left.view(sum.dtype())?, &right.view(sum.dtype())?, Write::Add)
}
